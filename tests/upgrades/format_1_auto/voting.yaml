data:
  caps:
    gate: 12
    test: 12
  train: train.csv
model:
  base_url: http://127.0.0.1:18572/v1
  engine: openai
  name: instructed
search:
  method: random+sc
  samples: 3
  shots: 2
task:
  answer: label
  inputs:
  - text
  instruction: Name the colour.
teacher:
  base_url: http://127.0.0.1:18572/v1
  engine: openai
  name: teacher
workspace: workspace
