# SNIPS slots (Coucke et al., 2018), for the intent AddToPlaylist. A request comes in pieces, and
# those with an `entity` become the fields of the answer.
name: snips
data:
  train: train_AddToPlaylist_full.json
  test: validate_AddToPlaylist.json
  query: |
    SELECT string_agg(piece.text, '' ORDER BY place) AS request,
           to_json(map_from_entries(list((piece.entity, trim(piece.text))) FILTER (is_first))) AS slots
    FROM (SELECT *, piece.entity IS NOT NULL
                    AND place = min(place) OVER (PARTITION BY number, piece.entity) AS is_first
          FROM (SELECT number, unnest(pieces) AS piece, generate_subscripts(pieces, 1) AS place
                FROM (SELECT row_number() OVER () AS number,
                             from_json(data.data, '[{"text": "TEXT", "entity": "TEXT"}]') AS pieces
                      FROM data)))
    GROUP BY number ORDER BY number
task:
  instruction: Copy the slots that the request fills.
  inputs: [request]
  answer: slots
  metric: json
  schema:
    type: object
    properties:
      artist: {type: string}
      entity_name: {type: string}
      music_item: {type: string}
      playlist: {type: string}
      playlist_owner: {type: string}
    additionalProperties: false
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 64
