# ECQA (Aggarwal et al., 2021; CDLA-Sharing-1.0), as converted for FLAN: no header, three fields split
# by tabs, and line breaks written as \n. All splits are cut from this one file.
name: ecqa
data:
  train: ecqa_train.tsv
  format: lines
  query: |
    SELECT cells[1] AS question, cells[2] AS answer, cells[3] AS explanation
    FROM (SELECT string_split(replace(line, '\n', chr(10)), chr(9)) AS cells FROM data)
task:
  instruction: Answer the question with one of its options.
  inputs: [question]
  answer: answer
  rationale: explanation
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 160
