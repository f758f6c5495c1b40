# xSID intents in Chinese (van der Goot et al., 2021), with a prompt that is all in Chinese. Each
# block of the files has a line "# text = ...", and then a line "# intent = ...".
name: xsid
data:
  train: zh.valid.conll
  test: zh.test.conll
  query: |
    SELECT before[10:] AS 请求, line[12:] AS 意图
    FROM (SELECT line, lag(line) OVER () AS before FROM data)
    WHERE starts_with(line, '# intent = ') AND starts_with(before, '# text = ')
task:
  instruction: 判断用户请求的意图。
  inputs: [请求]
  answer: 意图
  phrases:
    labels: "答案是下列之一：{}。"
    answer_only: 只回复答案。
    answer: 答案：
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  max_tokens: 12
