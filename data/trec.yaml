# TREC question types (Li and Roth, 2002).
name: trec
data:
  train: TREC.train
  test: TREC.test
  encoding: latin-1
  query: |
    SELECT regexp_replace(line, '^\S+ ', '') AS question,
           MAP {'ABBR': 'abbreviation', 'DESC': 'description', 'ENTY': 'entity', 'HUM': 'person',
                'LOC': 'location', 'NUM': 'number'}[split_part(line, ':', 1)] AS type
    FROM data
task:
  instruction: Say what kind of answer the question asks for.
  inputs: [question]
  answer: type
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 8
