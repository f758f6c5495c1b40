# StrategyQA (Geva et al., 2021; MIT licence). As in the EXPLORA paper, the facts are given and the
# sub-questions are the rationale. The official test set has no answers, so the authors' dev split is
# the test split.
name: strategyqa
data:
  train: train.json
  test: dev.json
  query: |
    SELECT array_to_string(facts::VARCHAR[], ' ') AS facts, question,
           list_transform(decomposition::VARCHAR[], lambda step, i: 'Sub-question ' || i || ': ' || step) AS steps,
           if(answer = 'true', 'Yes', 'No') AS answer
    FROM data
task:
  instruction: Use the facts to answer the question. Break it into sub-questions first.
  inputs: [facts, question]
  answer: answer
  rationale: steps
  metric: contains
model: # the sampling settings are the EXPLORA paper's
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  temperature: 0.3
  frequency_penalty: 0.8
  presence_penalty: 0.6
  max_tokens: 900
