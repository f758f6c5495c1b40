# e-SNLI (Camburu et al., 2018), in the subset and format of Ye and Durrett (2022). A row's first
# explanation is its rationale.
name: esnli
data:
  train: train.json
  test: dev.json
task:
  instruction: Say whether the hypothesis follows from the premise.
  inputs: [premise, hypothesis]
  answer: label
  rationale: explanations.0.text_explanation
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 96
