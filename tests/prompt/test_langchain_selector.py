"""A per-query prompt as a LangChain example selector."""

import asyncio
import re

import pytest
from langchain_core.prompts import FewShotPromptTemplate, PromptTemplate

import explora

from conftest import REPOSITORY_ROOT

PROMPT_DIRECTORY = REPOSITORY_ROOT / "tests" / "upgrades" / "format_1" / "workspace" / "nearest"


@pytest.mark.parametrize("text", ["comet item 7001", " a {river} {{ x }}\r\n"])
def test_documented_template_renders_evaluated_messages(text):
    documentation = (REPOSITORY_ROOT / "docs" / "using-a-prompt.md").read_text()
    (code,) = re.findall(r"```python\n(from langchain_core.*?)```", documentation, re.DOTALL)
    prompt = explora.load(PROMPT_DIRECTORY)
    namespace = {"prompt": prompt}
    exec(code, namespace)
    chat_template = namespace["chat"]
    variables = {"text": text, "history": "unrelated"}
    expected = [message["content"] for message in prompt.messages(text=text)]
    for result in (chat_template.invoke(variables), asyncio.run(chat_template.ainvoke(variables))):
        assert [message.content for message in result.to_messages()[1:-1]] == expected[1:-1]


def test_custom_template_receives_inputs_and_answer():
    prompt = explora.load(PROMPT_DIRECTORY)
    template = FewShotPromptTemplate(
        example_selector=prompt.example_selector(),
        example_prompt=PromptTemplate.from_template("{text} = {answer}"),
        suffix="{text} =",
        input_variables=["text"],
    )
    exemplars = prompt.exemplars(text="a comet")
    expected_lines = [f"{exemplar.text} = {exemplar.answer}" for exemplar in exemplars]
    assert template.format(text="a comet").split("\n\n") == [*expected_lines, "a comet ="]
    assert all("comet" in line for line in expected_lines)


def test_missing_input_and_added_example_are_rejected():
    selector = explora.load(PROMPT_DIRECTORY).example_selector()
    with pytest.raises(explora.InputError, match=r"takes \['text'\]"):
        selector.select_examples({"question": "a comet"})
    with pytest.raises(explora.InputError, match="does not change"):
        selector.add_example({"text": "a comet", "answer": "red"})
