"""Rendering and parsing with `PromptTemplate`."""

import pickle

import pytest

from explora.core.example import Example
from explora.parsing.answer_extraction import strip_final_answer
from explora.prompt.template import PromptTemplate

EXEMPLAR = Example.create({"text": "{a} {{ b }} <i>"}, "yes", "Because.")
QUERY = {"text": "%s {0}"}


def test_chat_messages_contain_inputs_verbatim():
    template = PromptTemplate("Decide.", ["text"], labels=["no", "yes"])
    assert template.render([EXEMPLAR], QUERY, "chat") == [
        {
            "role": "system",
            "content": "Decide.\nThe answer is one of: no, yes.\nReply with the answer only.",
        },
        {"role": "user", "content": "Text: {a} {{ b }} <i>"},
        {"role": "assistant", "content": "yes"},
        {"role": "user", "content": "Text: %s {0}"},
    ]
    first_message, *_ = template.render([EXEMPLAR], QUERY, "chat-without-system")
    expected_content = f"{template.preamble}\n\nText: {EXEMPLAR.text}"
    assert first_message == {"role": "user", "content": expected_content}


def test_plain_text_contains_rationales():
    template = PromptTemplate("", ["text"], explanation="before")
    assert template.render([EXEMPLAR], QUERY, "text") == (
        f"{template.preamble}\n\nText: {EXEMPLAR.text}\nExplanation: Because.\nAnswer: yes"
        "\n\nText: %s {0}\nExplanation:"
    )
    assert template.parse(template.render_solution(EXEMPLAR)) == "yes"


@pytest.mark.parametrize(
    ("position", "solution", "prefix", "expected_explanation"),
    [
        ("none", "yes", "Answer:", ""),
        ("before", "Because.\nAnswer: yes", "Explanation:", "Because."),
        ("after", "yes\nExplanation: Because.", "Answer:", "Because."),
    ],
)
def test_explanation_position_is_rendered_and_parsed(
    position, solution, prefix, expected_explanation
):
    template = PromptTemplate("", ["text"], explanation=position)
    assert template.render_messages([EXEMPLAR], QUERY)[2]["content"] == solution
    expected_suffix = f"{prefix} {solution}\n\nText: %s {{0}}\n{prefix}"
    assert template.render_text([EXEMPLAR], QUERY).endswith(expected_suffix)
    assert template.parse(solution) == "yes"
    assert template.extract_explanation(solution) == expected_explanation


@pytest.mark.parametrize(
    ("response", "truncated", "expected_answer", "expected_explanation"),
    [
        ("7\nExplanation: 3 + 4, and not 9 or", True, "7", "3 + 4, and not 9 or"),
        ("**Answer:** 7 **Explanation:** The answer is not 9.", False, "7", "The answer is not 9."),
        ("7\nIt is not 9.", False, "7", "It is not 9."),
        ("Explanation: 3 + 4.\nAnswer: 7", False, "7", "3 + 4."),
        ("7, because 3 + 4 = 2 + 5", False, "7", "3 + 4 = 2 + 5"),
        ("7", True, None, ""),
    ],
)
def test_trailing_explanation_does_not_change_answer(
    response, truncated, expected_answer, expected_explanation
):
    template = PromptTemplate("", ["text"], explanation="after", metric="numeric")
    assert template.parse(response, truncated) == expected_answer
    assert template.extract_explanation(response) == expected_explanation


@pytest.mark.parametrize(
    ("rationale", "expected"),
    [
        ("The answer is 4.", ""),
        ("It is 2 + 2. Answer: 4", "It is 2 + 2."),
        ("Two and two.\nSo the answer is 4.", "Two and two."),
        ("Add.", "Add."),
    ],
)
def test_final_answer_is_stripped_from_generated_rationale(rationale, expected):
    assert strip_final_answer(rationale) == expected


@pytest.mark.parametrize(
    ("answer", "expected_label"),
    [("very good!", "Very good"), ("it is good", "good"), ("good or bad", None), ("fine", None)],
)
def test_pseudo_label_is_the_only_label_in_an_answer(answer, expected_label):
    template = PromptTemplate("", ["text"], ["bad", "good", "Very good"], metric="contains")
    assert template.answer_format.convert_to_gold(answer) == expected_label


def test_template_is_picklable_after_rendering():
    template = PromptTemplate("", ["text"])
    messages = template.render_messages([EXEMPLAR], QUERY)
    assert pickle.loads(pickle.dumps(template)).render_messages([EXEMPLAR], QUERY) == messages
