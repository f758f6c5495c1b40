# Synth (Ye and Durrett, 2022). `explora data synth` generates the file; the authors' own files have
# the same layout, in which a record's title is its explanation.
name: synth
data:
  train: synth.json
  query: |
    SELECT paragraphs->>'$[0].context' AS context, paragraphs->>'$[0].qas[0].question' AS question,
           paragraphs->>'$[0].qas[0].answers[0].text' AS answer, title AS explanation
    FROM data
task:
  instruction: Answer the question from the context, with a name.
  inputs: [context, question]
  answer: answer
  rationale: explanation
  labels: none
  consistency: explora.dataset.synth:entails
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 48
