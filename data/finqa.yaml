# FinQA questions on company reports (Chen et al., 2021; MIT licence). The context is the table and
# the sentences marked as supporting the answer; the rationale is the program. Yes/no questions are
# left out, since the metric is numeric.
name: finqa
data:
  train: train.json
  test: test.json
  query: |
    SELECT list_transform("table"::VARCHAR[][], lambda cells: array_to_string(cells, ' | ')) AS "table",
           [qa.gold_inds->>key FOR key IN json_keys(qa.gold_inds) IF key LIKE 'text%'] AS text,
           qa->>'question' AS question, qa->>'program' AS program, qa->>'exe_ans' AS answer
    FROM data
    WHERE try_cast(qa->>'exe_ans' AS DOUBLE) IS NOT NULL
task:
  instruction: Answer the question with the help of the table and the text.
  inputs: [table, text, question]
  answer: answer
  rationale: program
  metric: numeric
  rounding: true
  percent: true
model: # the sampling settings are the EXPLORA paper's
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  temperature: 0.3
  frequency_penalty: 0.8
  presence_penalty: 0.6
  max_tokens: 900
