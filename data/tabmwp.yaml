# TabMWP problems about tables (Lu et al., 2023; CC BY-NC-SA 4.0). As in the EXPLORA paper, options
# are not shown, and a reply is right if it contains the answer.
name: tabmwp
data:
  train: problems_train.json
  test: problems_test.json
task:
  instruction: Solve the maths problem with the help of the table.
  inputs: [table_title, table, question]
  answer: answer
  rationale: solution
  metric: contains
model: # the sampling settings are the EXPLORA paper's
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  temperature: 0.3
  frequency_penalty: 0.8
  presence_penalty: 0.6
  max_tokens: 900
