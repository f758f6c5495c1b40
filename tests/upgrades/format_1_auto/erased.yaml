data:
  caps:
    gate: 12
    test: 12
  train: train.csv
model:
  base_url: http://127.0.0.1:18572/v1
  engine: openai
  name: copying
search:
  budget: 60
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
