# AQuA-RAT algebra problems (Ling et al., 2017; Apache-2.0), with five options each.
name: aqua
data:
  train: train.json
  test: test.json
task:
  instruction: Solve the maths problem, and give the letter of the right option.
  inputs: [question, options]
  answer: correct
  rationale: rationale
  metric: choice
model: # the sampling settings are the EXPLORA paper's
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  temperature: 0.3
  frequency_penalty: 0.8
  presence_penalty: 0.6
  max_tokens: 900
