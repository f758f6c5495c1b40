# AdvHotpot (Ye and Durrett, 2022). Its 30 training rows are the candidates, and the other splits are
# cut from the dev file. The rationale is the supporting sentences.
name: advhotpot
data:
  candidates: sim_train.json
  train: sim_dev.json
  query: |
    SELECT paragraphs->>'$[*].context' AS context, question, answer,
           array_to_string(rationale->>'$[*].sentence', ' ') AS explanation
    FROM data
task:
  instruction: Answer the question from the context, in a few words.
  inputs: [context, question]
  answer: answer
  rationale: explanation
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 200
search:
  shots: 4
