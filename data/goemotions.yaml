# GoEmotions (Demszky et al., 2020). A line holds a comment, its labels' numbers and an id.
name: goemotions
data:
  train: dev.tsv
  test: test.tsv
  format: lines
  query: |
    SELECT split_part(line, chr(9), 1) AS comment,
           [['admiration', 'amusement', 'anger', 'annoyance', 'approval', 'caring', 'confusion',
             'curiosity', 'desire', 'disappointment', 'disapproval', 'disgust', 'embarrassment',
             'excitement', 'fear', 'gratitude', 'grief', 'joy', 'love', 'nervousness', 'optimism',
             'pride', 'realization', 'relief', 'remorse', 'sadness', 'surprise',
             'neutral'][number::INT + 1]
            FOR number IN split(split_part(line, chr(9), 2), ',')] AS emotions
    FROM data
task:
  instruction: Name the emotions that the comment shows.
  inputs: [comment]
  answer: emotions
  metric: set
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 16
