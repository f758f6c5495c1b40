"""Retrieval for JSON answers, guided by a classifier that predicts their field signature."""

import json
import random
from dataclasses import replace

import pytest

import explora
from explora.commands.evaluate import mask_evaluation_rows
from explora.core.json_fields import compute_field_signature, find_categorical_fields
from explora.dataset.deduplication import ExampleClusters
from explora.privacy import erasure
from explora.prompt.prompt import PromptSpec
from explora.retrieval.hybrid_selector import HybridSelector

from contexts import open_optimizer_context
from topics import TOPICS, TopicModel, configure_auto_search, shuffle_answers

FIELDS_BY_VERB = {"get": ["item"], "put": ["item", "place"], "cut": ["number"]}
JSON_METRIC = "task.metric=json"

pytestmark = pytest.mark.usefixtures("without_prefect")


def render_answer(text, fields):
    _, item, *_, location, number = text.split()
    values = {"item": f"{item} {number}", "place": f"{location} {number}", "number": int(number)}
    return json.dumps({name: values.get(name, "rare") for name in fields})


def make_command_row(number):
    """Return a row whose verb determines its fields but barely affects its embedding."""
    rng = random.Random(number)
    verb, nouns = rng.choice(list(FIELDS_BY_VERB)), rng.sample(TOPICS, 5)
    text = " ".join([verb, *nouns, str(number)])
    return [text, render_answer(text, FIELDS_BY_VERB[verb])]


def make_command_rows():
    return [make_command_row(number) for number in range(300)]


class FieldCopyingModel(TopicModel):
    """Fills the same fields as the last exemplar."""

    def __call__(self, instruction, exemplars, query):
        return render_answer(query, json.loads(exemplars[-1][1]) if exemplars else ["item"])


def load_signatures(project):
    return explora.load(project.prompt_directory).spec.selectors[-1].index.classifier.classes


def compute_signature_match_rate(prompt, rows):
    selections = prompt.select_exemplars([row.inputs for row in rows], rows)
    return sum(
        json.loads(exemplars[-1].answer).keys() == json.loads(row.answer).keys()
        for row, exemplars in zip(rows, selections, strict=True)
    ) / len(rows)


def test_exemplars_match_predicted_signature_in_evaluation_and_runtime(project):
    configure_auto_search(project, FieldCopyingModel(), make_command_rows())
    summary = project.select(JSON_METRIC)
    assert "with the fields that a classifier expects" in summary["shape"]
    assert summary["test"]["accuracy"] == 1 and "classifier" not in summary["baselines"]
    prompt = explora.load(project.prompt_directory)
    sent_messages = [request["messages"] for request in project.server.requests]
    test_rows = project.run_sql("SELECT input FROM examples WHERE split = 'test'")
    assert test_rows and all(prompt.messages(text=text) in sent_messages for (text,) in test_rows)
    assert project.select(JSON_METRIC)["status"] == "unchanged"


def test_incremental_run_adds_new_signature_and_erasure_removes_it(project):
    configure_auto_search(project, FieldCopyingModel(), rows := make_command_rows())
    project.select(JSON_METRIC)
    texts = [make_command_row(number)[0].replace(" ", "ting ", 1) for number in range(500, 530)]
    project.save_rows(rows + [[text, render_answer(text, ["kind"])] for text in texts])
    project.select(JSON_METRIC)
    assert 'kind="rare"' in load_signatures(project)
    erasure.erase_rows(project.load_config(JSON_METRIC), texts)
    assert load_signatures(project) == ["item", "item, place", "number"]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_evaluated_row_does_not_leak_its_own_signature(project, is_shuffled):
    rows = shuffle_answers(make_command_rows()) if is_shuffled else make_command_rows()
    configure_auto_search(project, FieldCopyingModel(), rows)
    with open_optimizer_context(project.load_config(JSON_METRIC)) as (_, context):
        prompt = PromptSpec(
            context.experiment.template, (HybridSelector(context.exemplar_index, "guided", 1),)
        )
    indexed_rows = prompt.exemplars
    restored_selector = HybridSelector.from_dict(prompt.selectors[0].to_dict(), indexed_rows)
    masked_prompt = mask_evaluation_rows(
        ExampleClusters(indexed_rows, (), prompt.template.answer_format),
        replace(prompt, selectors=(restored_selector,)),
    )
    for variant in (prompt, masked_prompt):
        match_rate = compute_signature_match_rate(variant, indexed_rows)
        assert match_rate < 0.45 if is_shuffled else match_rate > 0.95


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"name": "call", "arguments": {"to": "Ann"}}, 'arguments.to, name="call"'),
        ({"name": None, "city": "", "tags": [], "days": 0, "open": False}, "days, open"),
        ([{"name": "a"}, {"name": "b"}], "0.name, 1.name"),
        ({}, ""),
    ],
)
def test_signature_lists_non_empty_fields_and_categorical_values(answer, expected):
    assert compute_field_signature(json.dumps(answer), ["name"]) == expected


def test_field_is_categorical_only_if_values_and_signatures_repeat():
    rng = random.Random(0)
    cardinalities = {"mood": 2, "topic": 6, "team": 40, "quote": 10_000}
    answers = [
        json.dumps({name: rng.randrange(count) for name, count in cardinalities.items()})
        for _ in range(400)
    ]
    assert find_categorical_fields(answers) == ["mood", "topic"]
