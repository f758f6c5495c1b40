data:
  caps:
    gate: 12
    test: 12
  train: train.csv
model:
  base_url: http://127.0.0.1:18571/v1
  engine: openai
  name: scripted
search:
  budget: 30
  method: halving
  shots: 3
task:
  answer: label
  inputs:
  - text
  instruction: Name the colour.
workspace: workspace
