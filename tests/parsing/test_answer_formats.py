"""The JSON, label-set and free-text answer formats, and phrase overrides."""

import json

import pytest
from answer_tasks import SCHEMA_OVERRIDE, build_config, load_experiment

from explora.autoconfig.proposal import propose_task
from explora.autoconfig.roles import ColumnOverrides
from explora.config import DataConfig
from explora.core.errors import InputError
from explora.core.example import Example
from explora.core.request import Completion, SamplingParams
from explora.dataset.sources import SourceFile, fetch_all_sources
from explora.dataset.splits import build_dataset
from explora.experiment.experiment import Experiment
from explora.parsing.base import DEFAULT_PHRASES
from explora.prompt.strategies import (
    Generation,
    PlanAndSolve,
    PostHocExplanation,
    RequestContext,
    SingleCall,
)
from explora.prompt.template import PromptTemplate

TEAMS = ["billing", "shipping", "Food, drink", "C#"]


def render_solutions(experiment):
    return {experiment.template.render_solution(example) for example in experiment.dataset.examples}


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ('Sure [1], for {name}:\n{"days": 2.0, "city": "a}"}\nEnjoy!', {"city": "a}", "days": 2}),
        ('Not {"city": "x"} but:\n```JSON\n{\n"city": "y"\n}\n```', {"city": "y"}),
        ('<think>{"city": "x"}</think>{"city": "The answer is y"}', {"city": "The answer is y"}),
        ('{"city": "x"}\n\nText: more\nAnswer: {"city": "y"}', {"city": "x"}),
        ('{"city": "</think>"}', {"city": "</think>"}),
        ('{"city": "x"} or {"city": "y"}', None),
        ('{"trip": {"city": "x"}, "days":', None),
        ('{"trip": {"city": "x"},}', None),
        ('{"city": "x", "city": "y"}', None),
        ('{"city": "\\ud800"}', None),
        ('{"city": "x", "days": NaN}', None),
        ('{"city": "x", "days": 0}', None),
        ('{"city": "x", "more": 1}', None),
    ],
)
def test_json_is_extracted_from_prose_and_validated(tmp_path, response, expected):
    template = load_experiment(
        tmp_path, [{"city": "Oslo"}], "task.metric=json", SCHEMA_OVERRIDE
    ).template
    answer = template.parse(response)
    assert (answer and template.answer_format.deserialize_answer(answer)) == expected


def test_objects_and_json_text_render_identically_in_schema_order(tmp_path):
    cells = [{"city": "Å", "days": 2}, '{ "days":2,\n"city":"\\u00c5" }']
    experiment = load_experiment(tmp_path, cells, "task.metric=json", SCHEMA_OVERRIDE)
    assert render_solutions(experiment) == {'{"days": 2, "city": "Å"}'}
    assert (experiment.dataset.labels, experiment.dataset.has_multiline_answers) == ([], False)
    assert list(json.loads(experiment.template.get_response_schema())["properties"]) == [
        "days",
        "city",
    ]
    assert experiment.teacher_template.get_response_schema() is None


def test_inline_yaml_schema_equals_schema_file(tmp_path):
    nullable_enum = {"type": ["string", "null"], "enum": ["yes", "1", None]}
    schema = {
        "required": ["1"],
        "properties": {"no": nullable_enum, "n": {"enum": [1, True, "no"]}},
    }
    (tmp_path / "s.json").write_text(json.dumps(schema))
    inline = (
        "{required: [1], properties: {no: {type: [string, null], enum: [yes, 1, null]}, "
        "n: {enum: [1, true, no]}}}"
    )
    for schema_setting in (inline, "s.json"):
        task = build_config(tmp_path, "task.metric=json", f"task.schema={schema_setting}").task
        assert task.json_schema == json.dumps(schema)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.metric=json", "task.schema={type: thing}"], "task.schema: not a JSON Schema"),
        (["task.metric=json", "task.schema=[1]"], "task.schema: not a JSON Schema"),
        (["task.metric=json", "task.schema=missing.json"], "task.schema: .*missing.json"),
        (["task.metric=json", "task.schema={$ref: other.json}"], "nothing is fetched"),
        (["task.metric=json", "task.schema={$ref: '#/$defs/x'}"], "does not resolve to a location"),
        (["task.schema={type: object}"], "schema is for metric: json"),
        (["task.metric=judge"], "needs task.rubric"),
        (["task.phrases={anwser: x}"], "'anwser' is not one of"),
        (["task.phrases={answer: ':'}"], "answer must be some words"),
    ],
)
def test_invalid_task_config_error_names_the_key(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        build_config(tmp_path, *overrides)


def test_tool_call_is_a_json_answer(tmp_path):
    def build_chat_record(index):
        call = {"function": {"name": "find", "arguments": json.dumps({"order": index % 2})}}
        turns = [{"role": "user", "content": f"where is {index}"}]
        return json.dumps({"messages": [*turns, {"role": "assistant", "tool_calls": [call]}]})

    (file := tmp_path / "t.jsonl").write_text("\n".join(map(build_chat_record, range(200))))
    proposal = propose_task(
        [SourceFile(file.name, file.read_bytes())], DataConfig(train=""), ColumnOverrides()
    )
    assert (proposal.inputs, proposal.answer, proposal.metric) == (["user"], "assistant", "json")
    config = build_config(tmp_path, "task.inputs=user", "task.answer=assistant", "task.metric=json")
    experiment = Experiment(config, build_dataset(fetch_all_sources(config), config))
    assert render_solutions(experiment) == {
        f'{{"name": "find", "arguments": {{"order": {index}}}}}' for index in (0, 1)
    }


def test_label_set_spellings_are_normalized_and_may_be_empty(tmp_path):
    cases = [["ship", "bill"], "bill#ship", "ship, bill", "Bill; ship", "ship|bill", "ship\nbill"]
    experiment = load_experiment(
        tmp_path, [*cases, [], "", None], "task.metric=set", rare_cells=["bill#shipp"]
    )
    assert (experiment.dataset.labels, experiment.dataset.row_count) == (["bill", "ship"], 200)
    assert experiment.dataset.label_typos == {"shipp": "ship"}
    assert render_solutions(experiment) == {"bill, ship", "none"}
    assert "all that apply of: bill, ship." in experiment.template.preamble


@pytest.mark.parametrize(
    ("cells", "labels_setting"),
    [
        (["Food, drink#C#", "Food, drink", "C#"], "auto"),
        ([["Food, drink", "C#"], ["Food, drink"], ["C#"]], "auto"),
        (["C#, Food, drink", "Food, drink", "C#"], "['C#', 'Food, drink']"),
    ],
)
def test_label_may_contain_a_separator(tmp_path, cells, labels_setting):
    experiment = load_experiment(
        tmp_path, cells, "task.metric=set", f"task.labels={labels_setting}"
    )
    assert render_solutions(experiment) == {"C# | Food, drink", "Food, drink", "C#"}


@pytest.mark.parametrize(
    ("response", "labels"),
    [
        ("Shipping and billing.", ["billing", "shipping"]),
        ("The labels are:\n- shipping\n- **billing**\n\nHope it helps!", ["billing", "shipping"]),
        ("Answer: ['shipping', 'billing']", ["billing", "shipping"]),
        ('"shipping", "billing"', ["billing", "shipping"]),
        ("food, drink, C#", ["C#", "Food, drink"]),
        ("billing, billing, sales", ["billing", "sales"]),
        ("None.", []),
        ("", None),
        ("billing or shipping", None),
        ("billing, though I am not at all sure of it", None),
    ],
)
def test_label_set_is_parsed_whole(response, labels):
    template = PromptTemplate("", ["text"], TEAMS, metric="set")
    answer_format = template.answer_format
    answer = template.parse(response)
    assert (answer and answer_format.deserialize_answer(answer)) == labels
    assert not answer or answer_format.extract_labels(answer) == set(labels) & set(TEAMS)


def test_truncated_label_set_is_unparsed():
    template = PromptTemplate("", ["text"], TEAMS, metric="set")
    assert template.parse("billing\nshipping\nFoo", truncated=True) is None
    assert template.parse("Answer: billing\nshipp", truncated=True) is None


@pytest.mark.parametrize(
    ("metric", "labels", "response", "label"),
    [
        ("exact", ["Billing", "x"], "billing.", "Billing"),
        ("choice", ["(A)", "(B)"], "B", "(B)"),
        ("numeric", ["1", "2"], "2.0", "2"),
        ("contains", ["good", "very good"], "so very good", "very good"),
    ],
)
def test_single_answer_maps_to_one_label(metric, labels, response, label):
    template = PromptTemplate("", ["text"], labels, metric=metric)
    answer_format = template.answer_format
    assert answer_format.extract_labels(template.parse(response)) == {label}
    assert answer_format.extract_labels(answer_format.parse_gold(label)) == {label}
    assert answer_format.extract_labels("9") == set()


@pytest.mark.parametrize("metric", ["judge", "user_metric:score"])
def test_free_text_is_parsed_whole(metric):
    letter = "Hello,\n\nThe answer is yes, because of <think>.\nMessage: a\n\nMessage: \\boxed{2}"
    for explanation, response in [
        ("none", f"<think>Hm.</think>{letter}"),
        ("before", f"They ask if we can.\nAnswer: {letter}"),
        ("after", f"{letter}\nExplanation: They ask."),
    ]:
        assert (
            PromptTemplate("", ["message"], (), explanation, metric=metric).parse(response)
            == letter
        )
    template = PromptTemplate("", ["message"], metric=metric)
    overlong_response = f" {letter}\n\nMessage: Another\nAnswer: Dear"
    assert template.parse(*template.extract_first_turn(overlong_response, True, "text")) == letter
    assert template.parse(letter, truncated=True) is None


@pytest.mark.parametrize(
    ("options", "response"),
    [
        ({"explanation": "before"}, "Add.\nAnswer: red\n\nText: more\nAnswer: blue"),
        ({"explanation": "before"}, "Add.\nAnswer: red\n\nHope that helps."),
        ({"explanation": "before"}, "Add, so the answer is red"),
        ({"explanation": "after"}, "red\nExplanation: Add."),
        ({"answer_pattern": "Colour: (.*)"}, "Well.\nColour: red\nBye"),
        ({"labels": ["red", "blue"]}, "Answer: red"),
    ],
)
def test_custom_metric_receives_the_stated_answer(options, response):
    assert (
        PromptTemplate("", ["text"], metric="user_metric:score", **options).parse(response) == "red"
    )


def test_labels_that_differ_by_punctuation_stay_distinct(tmp_path):
    dataset = load_experiment(
        tmp_path, ["A*", "A", "AAA"], rare_cells=["AAA*", "AAA*", "**A**"]
    ).dataset
    assert (dataset.labels, dataset.dropped_counts) == (["A", "A*", "AAA", "AAA*"], {})


def run_strategy(template, strategy, prompt_format, response):
    requests = []

    def generate_responses(batch):
        requests.extend(batch)
        return [Generation("", Completion(response, False, 0, 0)) for _ in batch]

    context = RequestContext(
        template, prompt_format, SamplingParams(8), generate_responses
    ).with_template(template, 8)
    exemplar = Example.create({"文": "问"}, template.parse(response), "因")
    (prediction,) = strategy.run_queries(context, [((exemplar,), {"文": "题"})])
    return requests, prediction


@pytest.mark.parametrize("prompt_format", ["chat", "text"])
@pytest.mark.parametrize(
    "strategy", [SingleCall(), SingleCall(True), PlanAndSolve(), PostHocExplanation()]
)
@pytest.mark.parametrize("explanation", ["none", "before", "after"])
@pytest.mark.parametrize("metric", ["exact", "set"])
def test_overriding_all_phrases_leaves_no_english(metric, explanation, strategy, prompt_format):
    phrases = dict.fromkeys(DEFAULT_PHRASES, "请") | {"answer": "答案:", "explanation": "解释:"}
    template = PromptTemplate(
        "", ["文"], ["甲", "乙"], explanation, metric=metric, phrase_overrides=phrases
    )
    requests, prediction = run_strategy(
        template, strategy, prompt_format, "**答案\N{FULLWIDTH COLON}** 乙。"
    )
    assert template.answer_format.extract_labels(prediction.answer) == {"乙"}
    for prompt in (request.prompt for request in requests):
        text = prompt if prompt_format == "text" else "".join(turn["content"] for turn in prompt)
        assert not any(character.isascii() and character.isalpha() for character in text)


def test_overridden_answer_marker_is_requested_and_parsed(tmp_path):
    template = load_experiment(
        tmp_path, ["1", "2"], "task.explanation=before", "task.phrases.answer=Antwort:"
    ).template
    assert template.preamble.endswith('starts with "Antwort:".')
    response = "Eins und eins.\nAntwort: 2\nDanke"
    assert (template.parse(response), template.extract_explanation(response)) == (
        "2",
        "Eins und eins.",
    )
    assert PromptTemplate.from_dict(json.loads(json.dumps(template.to_dict()))).id == template.id


@pytest.mark.parametrize(
    ("strategy", "constrained"),
    [
        (SingleCall(), [True]),
        (PlanAndSolve(), [False, True]),
        (PostHocExplanation(), [True, False]),
    ],
)
def test_only_answer_only_requests_are_schema_constrained(strategy, constrained):
    template = PromptTemplate("", ["文"], metric="json", schema='{"type": "object"}')
    requests, _ = run_strategy(template, strategy, "chat", "{}")
    assert [bool(request.sampling.schema) for request in requests] == constrained
