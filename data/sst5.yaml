# SST-5 sentiment (Socher et al., 2013), one `label sentence` on each line.
name: sst5
data:
  train: stsa.fine.train
  test: stsa.fine.test
  query: |
    SELECT line[3:] AS review,
           ['terrible', 'bad', 'okay', 'good', 'great'][line[1]::INT + 1] AS rating
    FROM data
task:
  instruction: Rate the film as the review does.
  inputs: [review]
  answer: rating
  labels: [terrible, bad, okay, good, great]
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 8
