"""User-written prompts: loading, rendering and serialization."""

import json
import random

import pytest

from explora.core.errors import InputError
from explora.core.example import Example
from explora.evaluation.evaluator import compute_default_max_tokens
from explora.prompt.raw_template import deserialize_template, load_raw_prompt_spec
from explora.prompt.template import PromptTemplate, build_placeholder_request

TASK_TEMPLATE = PromptTemplate("Sort it.", ["text"], ["billing", "bug"])
MESSAGES = [
    {"role": "system", "content": " Be {brief}. {{ text }}\r\n"},
    {"role": "user", "content": "Ticket: <<text>>\nAgain: <<text>>\n"},
]


@pytest.fixture
def load_prompt(tmp_path):
    def write_and_load(content, file_name="raw.txt", task_template=TASK_TEMPLATE):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / file_name).write_bytes(text.encode())
        return load_raw_prompt_spec(tmp_path / file_name, task_template)

    return write_and_load


def test_messages_are_verbatim_and_inputs_are_not_expanded(load_prompt):
    messages = load_prompt(MESSAGES).template.render((), {"text": r"<<text>> \1"}, "chat")
    expected_content = "Ticket: <<text>> \\1\nAgain: <<text>> \\1\n"
    assert messages == [MESSAGES[0], {"role": "user", "content": expected_content}]


def test_plain_text_renders_verbatim_or_as_one_user_message(load_prompt):
    template = load_prompt("\ufeff[INST] Sort:\r\n<<<<<text>>>>>\n\n").template
    expected = "[INST] Sort:\r\n<<<a>>>\n\n"
    assert template.render((), {"text": "a"}, "text") == expected
    assert template.render((), {"text": "a"}, "chat") == [{"role": "user", "content": expected}]


@pytest.mark.parametrize("prompt_format", ["text", "chat-without-system"])
def test_incompatible_prompt_format_is_rejected(load_prompt, prompt_format):
    with pytest.raises(InputError, match="but the model takes"):
        load_prompt(MESSAGES).template.render((), {"text": "a"}, prompt_format)


def test_template_round_trips_and_id_ignores_task_instruction(load_prompt):
    prompt = load_prompt(MESSAGES)
    data = json.loads(json.dumps(prompt.template.to_dict()))
    assert deserialize_template(data) == prompt.template
    assert deserialize_template(TASK_TEMPLATE.to_dict()) == TASK_TEMPLATE
    other_task_template = PromptTemplate("Other.", ["text"], ["billing", "bug"])
    assert prompt == load_prompt(MESSAGES, task_template=other_task_template)
    assert prompt != load_prompt(MESSAGES[1:])
    assert prompt.template.parse("Answer: Billing.") == "billing"


def test_max_tokens_allows_reasoning_unless_prompt_has_short_answers(load_prompt):
    reasoning_template = load_prompt("Think, then answer.\n<<text>>").template
    assert compute_default_max_tokens(reasoning_template, 7) == 512
    response = "It is no bug.\n\nIt names a charge.\nAnswer: billing"
    assert reasoning_template.parse(response) == "billing"

    shot = [{"role": "user", "content": "Ticket: a"}, {"role": "assistant", "content": "bug"}]
    short_answer_template = load_prompt([*shot, MESSAGES[1]]).template
    expected_max_tokens = compute_default_max_tokens(TASK_TEMPLATE, 7)
    assert compute_default_max_tokens(short_answer_template, 7) == expected_max_tokens


@pytest.mark.parametrize("prompt_format", ["chat", "text"])
def test_reloaded_export_renders_like_its_original(load_prompt, prompt_format):
    rng = random.Random(0)
    original = PromptTemplate("Sort {it}.", ["a", "b"], ["x", "y"])
    fragments = ["<<a>>", "<<<b>>>", "<<c>>", "{a}", "\\1", "é", "\n", " word "]
    sample_inputs = [{"a": "1", "b": "2"}]
    expected_stop_sequences = original.get_stop_sequences(prompt_format)[:1]

    def generate_inputs():
        return {name: "".join(rng.choices(fragments, k=2)) for name in original.inputs}

    for _ in range(100):
        exemplars = (Example.create(generate_inputs(), "x"),)
        query = generate_inputs()
        request = build_placeholder_request(original, exemplars, prompt_format, sample_inputs)
        content = request.get("messages") or request["text"]
        reloaded = load_prompt(content, task_template=original).template
        expected_prompt = original.render(exemplars, query, prompt_format)
        assert reloaded.render((), query, prompt_format) == expected_prompt
        assert reloaded.get_stop_sequences(prompt_format) == expected_stop_sequences


@pytest.mark.parametrize(
    ("content", "file_name", "expected_message"),
    [
        ("Sort {text}", "raw.txt", "no <<text>>"),
        ("Sort <<txt>>", "raw.txt", "<<txt>>, which is not in task.inputs"),
        ('[{"role": "user",\n"content": "<<text>>"]', "raw.txt", "line 2: not valid JSON"),
        ("{}", "raw.json", "a list of chat messages"),
        ([{"role": "user", "content": ["<<text>>"]}], "raw.json", "message 1"),
    ],
)
def test_error_names_invalid_file_and_cause(load_prompt, content, file_name, expected_message):
    with pytest.raises(InputError, match=f"{file_name}.*{expected_message}"):
        load_prompt(content, file_name)
