"""The Python API: custom templates, custom metrics, in-memory tables and result types."""

import asyncio
import json
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest

import explora
from explora.cli import main
from explora.config import TaskConfig
from explora.core.errors import InputError
from explora.core.example import Example
from explora.core.results import ComparisonRow, Summary
from explora.prompt.template import PromptTemplate
from explora.scoring.scorer import Scorer

from scripted import generate_answer, make_row, write_csv

SMALL_RUN_OVERRIDES = ("search.budget=20", "data.caps.test=10")


def test_custom_templates_and_answer_pattern_are_applied(project, server):
    project.save_rows([make_row(number, "{{ 7 * 7 }}") for number in range(200)])
    server.generate_response = lambda body: f"Sure: <c>{generate_answer(body['messages'])}</c>"
    summary = project.select(
        *SMALL_RUN_OVERRIDES,
        "task.template=Thing: {{ text | replace('apple', 'pear') }}{{ text.split()[1][:0] }}",
        "task.answer_pattern=<c>(.*)</c>",
        "task.answer_template=<c>{{ answer }}</c>",
    )
    assert summary["test"]["unparsed"] == 0
    *_, last_solution, query = explora.load(summary["prompt"]).messages(text="apple {{ 7 * 7 }}")
    assert query["content"] == "Thing: pear {{ 7 * 7 }}"
    assert last_solution["content"] == f"<c>{summary['exemplars'][-1]['label']}</c>"
    exit_status = main(["export", str(project.config_path)])
    assert exit_status == 2, "placeholders would bypass the template's filter"


@pytest.mark.parametrize("template", ["{{ txt }}", "{{ text.__class__.__mro__ }}", "{% if %}"])
def test_invalid_or_unsafe_template_is_rejected(template):
    with pytest.raises(InputError, match="template"):
        PromptTemplate("", ["text"], question_template=template).render_question({"text": "a"})


def test_changed_metric_function_rescores_without_new_calls(project):
    metric_path = project.directory / "custom_metric.py"
    overrides = (*SMALL_RUN_OVERRIDES, "search.method=random", "task.metric=custom_metric:score")
    summaries = []
    for mismatch_score in ("0", "0.25"):
        metric_path.write_text(
            f"def score(answer, gold):\n    return 1 if answer == gold else {mismatch_score}\n"
        )
        summaries.append(project.select(*overrides))
    strict_accuracy, lenient_accuracy = (summary["test"]["accuracy"] for summary in summaries)
    assert lenient_accuracy == pytest.approx(strict_accuracy + 0.25 * (1 - strict_accuracy))
    assert summaries[1]["calls"]["new"] == 0


def test_dataframe_arrow_table_and_file_are_equivalent_even_in_event_loop(project):
    frame = pd.DataFrame(project.rows, columns=["text", "label"]).astype({"label": "category"})

    async def run_notebook_cell():
        return explora.select(project.config_path, SMALL_RUN_OVERRIDES, train=frame[::-1])

    assert asyncio.run(run_notebook_cell())["status"] == "promoted"
    overrides = [*SMALL_RUN_OVERRIDES, "data.format=csv"]
    arrow_summary = explora.select(project.config_path, overrides, train=pa.table(frame))
    assert arrow_summary["status"] == "unchanged"
    assert project.select(*SMALL_RUN_OVERRIDES)["status"] == "unchanged"


def test_metric_modules_with_same_name_in_different_directories_are_isolated(tmp_path):
    config = TaskConfig(inputs=["text"], answer="label", metric="same_name:score")
    scorers = []
    for score in ("0.25", "1"):
        directory = tmp_path / score
        directory.mkdir()
        (directory / "same_name.py").write_text(f"SCORE = {score}\nscore = lambda *_: SCORE\n")
        scorers.append(Scorer(config, directory))
    scorer_inputs = [("a", Example.create({"text": "x"}, "b"))]
    assert [scorer.compute_losses(scorer_inputs) for scorer in scorers] == [[0.75], [0]]


def test_results_match_their_types_and_list_task_columns_first(project):
    wide_rows = [[*range(6), *row] for row in project.rows]
    write_csv(project.directory / "train.csv", wide_rows, header=[*"abcdef", "text", "label"])
    summary = project.select(*SMALL_RUN_OVERRIDES, "data.keep=[b, a]")
    (comparison_row,) = explora.compare(project.config_path, ["random"], SMALL_RUN_OVERRIDES)
    assert summary.keys() <= Summary.__annotations__.keys()
    assert comparison_row.keys() <= ComparisonRow.__annotations__.keys()
    assert list(summary["exemplars"][0]) == ["id", "text", "label", "a", "b"]


@pytest.mark.parametrize(
    ("overrides", "build_answer", "response_template"),
    [
        (["task.metric=set"], lambda label: [label, "ripe"], "Ripe; {}"),
        (
            ["task.metric=json", "task.schema={required: [colour]}"],
            lambda label: {"colour": label, "ripe": True},
            'Here:\n```json\n{{"ripe": true, "colour": "{}"}}\n```',
        ),
    ],
)
def test_runtime_returns_list_or_object(
    project, server, overrides, build_answer, response_template
):
    label_by_text = dict(project.rows)
    lines = [
        json.dumps({"text": text, "label": build_answer(label)}) for text, label in project.rows
    ]
    (project.directory / "train.jsonl").write_text("\n".join(lines))

    def generate_response(messages):
        query_text = messages[-1]["content"].removeprefix("Text: ")
        return response_template.format(label_by_text[query_text])

    server.generate_response = lambda body: generate_response(body["messages"])
    summary = project.select(*SMALL_RUN_OVERRIDES, "data.train=train.jsonl", *overrides)
    assert summary["test"]["accuracy"] == 1
    prompt = explora.load(summary["prompt"])
    text, label = project.rows[0]
    expected = build_answer(label)
    assert prompt.parse(response_template.format(label)) == expected
    assert prompt.answer(lambda request: generate_response(request.prompt), text=text) == expected
    assert prompt.parse("") is None


def test_rendering_a_prompt_imports_no_heavy_package(project):
    prompt_path = project.select(*SMALL_RUN_OVERRIDES)["prompt"]
    statement = f"explora.load({prompt_path!r}).messages(text='x')"
    code = f"import explora, explora.cli, sys; {statement}; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not {"prefect", "ray", "torch", "numpy", "pydantic", "duckdb"} & modules
    assert not {"jsonschema", "sympy"} & modules


def test_audit_returns_every_training_row_without_model_calls(project, server):
    rows = explora.audit(project.config_path)
    assert len(rows) == len(project.rows)
    assert not server.requests
