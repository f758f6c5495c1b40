# GSM8K maths problems (Cobbe et al., 2021; MIT licence), with the worked solutions as rationales.
name: gsm8k
data:
  train: train.jsonl
  test: test.jsonl
  query: |
    SELECT question,
           regexp_replace(split_part(answer, '####', 1), '<<[^>]*>>', '', 'g') AS solution,
           split_part(answer, '####', 2) AS answer
    FROM data
task:
  instruction: Solve the maths problem.
  inputs: [question]
  answer: answer
  rationale: solution
  metric: numeric
model: # the sampling settings are the EXPLORA paper's
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  temperature: 0.3
  frequency_penalty: 0.8
  presence_penalty: 0.6
  max_tokens: 900
