"""`explora init` proposes a config from a data file."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from exports import (
    ROW_COUNT,
    TEAMS,
    get_letter,
    get_team,
    get_teams,
    make_options,
    make_prodigy_record,
    make_question,
    make_rasa_json,
    make_rasa_yaml,
    make_studio_min_record,
    make_studio_result,
    make_studio_task,
    make_text,
    make_tool_call,
    make_turns,
)
from init_helpers import render_row, run_init, write_data_file

from explora.autoconfig.proposal import preview_config
from explora.cli import main
from explora.config.loader import load_config
from explora.dataset.rows import read_rows
from explora.dataset.sources import fetch_sources


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_choice_results(index):
    return [make_studio_result("choices", "team", choices=[get_team(index)])]


def make_weighted_chat(index):
    *first_turns, last_turn = make_turns(index, get_team(index) if index % 10 else "wrong desk")
    return {"messages": [*first_turns, last_turn | {"weight": int(index % 10 > 0)}]}


SINGLE_LABEL_EXPORTS = {
    "studio": (
        "t.jsonl",
        lambda index: make_studio_task(
            index, *[None, make_choice_results(index)][: index % 10 + 1]
        ),
        135,
    ),
    "studio, annotators who disagree": (
        "t.jsonl",
        lambda index: make_studio_task(
            index, make_choice_results(index), make_choice_results(index + (index % 10 == 0))
        ),
        135,
    ),
    "studio csv": ("t.csv", lambda index: make_studio_min_record(index, desk=get_team(index)), 150),
    "prodigy choice": (
        "t.jsonl",
        lambda index: make_prodigy_record(
            index,
            accept=[index % 3],
            options=[
                {"id": offset % 3, "text": get_team(offset)} for offset in range(index, index + 3)
            ],
        ),
        135,
    ),
    "prodigy rejected choice": (
        "t.jsonl",
        lambda index: make_prodigy_record(
            index, "accept" if index % 10 else "reject", accept=[get_team(index)]
        ),
        120,
    ),
    "prodigy accepted labels": (
        "t.jsonl",
        lambda index: make_prodigy_record(index, label=get_team(index)),
        135,
    ),
    "prodigy typed": (
        "t.jsonl",
        lambda index: make_prodigy_record(index, user_input=get_team(index)),
        135,
    ),
    "doccano": (
        "t.jsonl",
        lambda index: {
            "id": index,
            "text": make_text(index),
            "label": [get_team(index)],
            "Comments": [make_text(index)][: index % 2],
        },
        150,
    ),
    "rasa json": ("t.json", make_rasa_json(), 150),
    "rasa yaml": ("t.yml", make_rasa_yaml(), 150),
    "chat": ("t.jsonl", lambda index: {"messages": make_turns(index, get_team(index))}, 150),
    "weight 0": ("t.jsonl", make_weighted_chat, 135),
    "calls without arguments": ("t.jsonl", lambda index: make_tool_call(index, {}), 150),
    "sharegpt": (
        "t.jsonl",
        lambda index: {
            "conversations": make_turns(
                index, get_team(index), ("system", "human", "gpt"), ("from", "value")
            )
        },
        150,
    ),
    "conversations": (
        "t.jsonl",
        lambda index: {"conversations": make_turns(index, get_team(index))},
        150,
    ),
    "gemini": (
        "t.jsonl",
        lambda index: {
            "systemInstruction": {"parts": [{"text": "Route it."}]},
            "contents": [
                {"role": "user", "parts": [{"text": make_text(index)}]},
                {"role": "model", "parts": [{"text": get_team(index)}]},
            ],
        },
        150,
    ),
    "completion turns": (
        "t.jsonl",
        lambda index: {
            "prompt": make_turns(index, "")[:2],
            "completion": make_turns(index, get_team(index))[2:],
        },
        150,
    ),
    "preferred": (
        "t.jsonl",
        lambda index: {
            "input": {"messages": make_turns(index, "")[:2]},
            "preferred_output": make_turns(index, get_team(index))[2:],
        },
        150,
    ),
    "chosen": (
        "t.jsonl",
        lambda index: {
            "prompt": make_text(index),
            "chosen": get_team(index),
            "rejected": get_team(index + 1),
        },
        150,
    ),
    "alpaca": (
        "t.jsonl",
        lambda index: {
            "instruction": "Route it.",
            "input": make_text(index),
            "output": get_team(index),
        },
        150,
    ),
    "named classes": (
        "t.jsonl",
        lambda index: {"text": make_text(index), "label": index % 3, "label_text": get_team(index)},
        150,
    ),
    "abbreviated names": (
        "t.csv",
        lambda index: {
            "Client msg.": make_text(index),
            "Case no.": f"see case {index}",
            "label": get_team(index),
        },
        150,
    ),
    "unusual names": (
        "t.csv",
        lambda index: {
            "Ticket ID": index,
            "day": f"2026-01-{index % 28}",
            "what: it says": make_text(index),
            "desk in full": f"the {get_team(index)} desk",
            "desk": get_team(index),
        },
        150,
    ),
}


@pytest.mark.parametrize(
    ("name", "content", "row_count"), SINGLE_LABEL_EXPORTS.values(), ids=SINGLE_LABEL_EXPORTS
)
def test_text_and_label_are_detected_in_each_export(name, content, row_count):
    experiment = run_init(write_data_file(name, content))
    question, solution = render_row(experiment)
    assert (question.rpartition(": ")[2], len(question.splitlines()), solution) == (
        make_text(4),
        1,
        get_team(4),
    )
    assert (experiment.dataset.labels, experiment.dataset.row_count) == (sorted(TEAMS), row_count)
    assert experiment.config.task.metric == "exact"
    assert (experiment.template.instruction == "Route it.") == (
        "Route it." in Path(name).read_text()
    )


def make_min_choices(index):
    return {"choices": get_teams(index)} if get_teams(index)[1:] else get_team(index)


MULTILABEL_EXPORTS = {
    "doccano": ("t.jsonl", lambda index: {"text": make_text(index), "label": get_teams(index)}),
    "doccano csv": (
        "t.csv",
        lambda index: {"text": make_text(index), "label": "#".join(get_teams(index))},
    ),
    "lists as text": ("t.csv", lambda index: {"text": make_text(index), "tags": get_teams(index)}),
    "studio": (
        "t.jsonl",
        lambda index: make_studio_task(
            index, [make_studio_result("choices", "t", choices=get_teams(index))]
        ),
    ),
    "studio short": (
        "t.jsonl",
        lambda index: make_studio_min_record(index, desk=make_min_choices(index)),
    ),
    "studio csv": (
        "t.csv",
        lambda index: make_studio_min_record(
            index, topic=json.dumps(make_min_choices(index)).strip('"')
        ),
    ),
}


@pytest.mark.parametrize(("name", "content"), MULTILABEL_EXPORTS.values(), ids=MULTILABEL_EXPORTS)
def test_multilabel_answers_use_the_set_metric(name, content):
    experiment = run_init(write_data_file(name, content))
    assert (experiment.config.task.metric, experiment.dataset.labels) == ("set", sorted(TEAMS))
    assert render_row(experiment) == (f"Text: {make_text(4)}", "account, shipping")


def make_studio_span(index):
    return {"start": 0, "end": 3, "text": "Ann", "labels": [get_team(index)]}


SPAN_EXPORTS = {
    "studio": (
        "t.jsonl",
        lambda index: make_studio_task(
            index, [make_studio_result("labels", "label", **make_studio_span(index))]
        ),
    ),
    "studio csv": (
        "t.csv",
        lambda index: make_studio_min_record(index, label=json.dumps([make_studio_span(index)])),
    ),
    "prodigy": (
        "t.jsonl",
        lambda index: make_prodigy_record(
            index, _view_id="ner_manual", spans=[{"start": 0, "end": 3, "label": get_team(index)}]
        ),
    ),
    "doccano": (
        "t.jsonl",
        lambda index: {"text": make_text(index), "label": [[0, 3, get_team(index)]]},
    ),
    "doccano relations": (
        "t.jsonl",
        lambda index: {
            "text": make_text(index),
            "entities": [{"start_offset": 0, "end_offset": 3, "label": get_team(index)}],
            "relations": [],
        },
    ),
}


@pytest.mark.parametrize(("name", "content"), SPAN_EXPORTS.values(), ids=SPAN_EXPORTS)
def test_spans_are_json_with_their_text_and_no_offsets(name, content):
    question, solution = render_row(run_init(write_data_file(name, content)))
    assert (question, json.loads(solution)) == (
        f"Text: {make_text(4)}",
        [{"text": "Ann", "label": get_team(4)}],
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "t.jsonl",
            lambda index, spans: make_studio_task(
                index,
                *[spans and [make_studio_result("labels", "l", **spans[0])]][: index > 0],
                None,
            ),
        ),
        (
            "t.csv",
            lambda index, spans: make_studio_min_record(
                index, label=json.dumps(spans) if spans else "", annotation_id=index or ""
            ),
        ),
        (
            "t.jsonl",
            lambda index, spans: (
                make_studio_min_record(index, annotation_id=index or None)
                | ({"label": spans} if spans else {})
            ),
        ),
    ],
    ids=["full", "csv", "short"],
)
def test_text_without_spans_is_kept_unless_unannotated(name, content):
    experiment = run_init(
        write_data_file(name, lambda index: content(index, [make_studio_span(index)][: index % 2]))
    )
    assert (experiment.dataset.row_count, render_row(experiment)[1]) == (ROW_COUNT - 1, "[]")


@pytest.mark.parametrize(
    ("shard", "test"),
    [
        ("train-0000{}-of-00003.parquet", "test-0000{}-of-00002.parquet"),
        ("train-0000{0}-of-00003-{0}fe.parquet", "test-0000{0}-of-00002-a{0}.parquet"),
        ("part-0000{}-5e-c000.snappy.parquet", None),
        ("000{}.parquet", None),
    ],
)
def test_every_shard_is_read_although_each_holds_one_label(shard, test):
    (directory := Path("set [1]")).mkdir()
    files = {shard.format(offset): range(offset, ROW_COUNT, 3) for offset in range(3)}
    files |= {test.format(offset): range(200 + offset, 260, 2) for offset in range(2) if test}
    for name, rows in (files | {"2024.parquet": [999]}).items():
        columns = {"text": [*map(make_text, rows)], "label": [*map(get_team, rows)]}
        pq.write_table(pa.table(columns), directory / name)
    dataset = run_init(str(directory / shard.format(1))).dataset
    assert (dataset.row_count, dataset.labels) == (ROW_COUNT, sorted(TEAMS))
    assert dataset.held_out_row_counts.get("test") == (60 if test else None)


def make_keyed_options(index, keys="ABCD"):
    return dict(zip(keys, make_options(index), strict=True))


MULTIPLE_CHOICE_FIELDS = {
    "object": lambda index: {"options": make_keyed_options(index), "answer": get_letter(index)},
    "list": lambda index: {"choices": make_options(index), "answer": get_letter(index)},
    "lowercase letters": lambda index: {
        "choices": make_options(index),
        "answer": get_letter(index).lower(),
    },
    "lettered list": lambda index: {
        "options": [f"{key}) {option}" for key, option in make_keyed_options(index).items()],
        "correct": get_letter(index),
    },
    "from 0": lambda index: {
        "endings": make_options(index),
        "label": index % 4,
        "subject": get_team(index),
    },
    "from 1": lambda index: {"choices": make_options(index), "answer": str(index % 4 + 1)},
    "two lists": lambda index: {
        "choices": {"text": make_options(index), "label": [*("ABCD" if index % 3 else "1234")]},
        "answerKey": get_letter(index) if index % 3 else str(index % 4 + 1),
    },
    "objects": lambda index: {
        "choices": [
            {"label": key, "text": option} for key, option in make_keyed_options(index).items()
        ],
        "answerKey": get_letter(index),
    },
    "letter columns": lambda index: make_keyed_options(index) | {"answer": get_letter(index)},
    "numbered columns": lambda index: (
        make_keyed_options(index, [f"ending{offset}" for offset in range(4)]) | {"label": index % 4}
    ),
    "nested": lambda index: {"item": {"choices": make_options(index), "answer": index % 4}},
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("t.jsonl", kind) for kind in MULTIPLE_CHOICE_FIELDS),
        ("t.csv", "list"),
        ("t.csv", "from 0"),
    ],
)
def test_options_are_rendered_with_letters(name, kind):
    experiment = run_init(
        write_data_file(
            name,
            lambda index: {"question": make_question(index)} | MULTIPLE_CHOICE_FIELDS[kind](index),
        )
    )
    question, solution = render_row(experiment, make_question(6))
    assert all(
        f"{key}) {option}" in question or f"{key}: {option}" in question
        for key, option in make_keyed_options(6).items()
    )
    assert (experiment.config.task.metric, solution, get_team(6) in question) == (
        "choice",
        "C",
        False,
    )


def test_query_letters_unlabeled_rows_and_preserves_row_numbers():
    config = run_init(
        write_data_file(
            "t.csv",
            lambda index: (
                {"question": make_question(index)} | MULTIPLE_CHOICE_FIELDS["from 0"](index)
            ),
        )
    ).config
    write_data_file(
        "new.jsonl",
        lambda index: {"question": make_question(index), "endings": make_options(index)},
    )
    unlabeled_row = next(read_rows(fetch_sources("new.jsonl", Path())[0], config, is_labeled=False))
    assert "B) 101" in unlabeled_row.to_example(config).text
    assert next(read_rows(fetch_sources("t.csv", Path())[0], config)).location == "t.csv, row 2"


@pytest.mark.parametrize(
    ("fields", "solution"),
    [
        (
            lambda index: {"answer": index + 4.0, "steps": f"Add four: {index + 4}."},
            "Add four: 10.\nAnswer: 10",
        ),
        (lambda index: {"answer": f"Add <<4=4>>four.\n#### {index + 4}"}, "Add four.\nAnswer: 10"),
        (
            lambda index: {
                "solution": rf"So \boxed{{\frac{{{index}}}{{7}}}}.",
                "type": get_team(index),
            },
            "So \\boxed{\\frac{6}{7}}.\nAnswer: \\frac{6}{7}",
        ),
    ],
    ids=["steps", "marked", "boxed"],
)
def test_worked_solution_is_a_rationale_and_not_an_input(fields, solution):
    experiment = run_init(
        write_data_file("t.jsonl", lambda index: {"problem": make_question(index)} | fields(index))
    )
    (row,) = [row for row in experiment.dataset.examples if make_question(6) in row.text]
    assert (row.text, experiment.template.render_solution(row)) == (make_question(6), solution)


def test_label_under_binary_review_is_an_input():
    name = write_data_file(
        "t.jsonl",
        lambda index: make_prodigy_record(
            index, ["accept", "reject"][index % 2], label=get_team(index)
        ),
    )
    assert render_row(run_init(name)) == (f"Text: {make_text(4)}\nLabel: shipping", "accept")


def test_span_under_binary_review_is_an_input():
    spans = [{"start": 0, "end": 3, "label": "NAME"}]
    name = write_data_file(
        "t.jsonl",
        lambda index: make_prodigy_record(
            index, ["accept", "reject"][index % 2], _view_id="ner", spans=spans
        ),
    )
    assert render_row(run_init(name)) == (f"Text: {make_text(4)}\nSpan: Ann\nLabel: NAME", "accept")


AMBIGUOUS_FILES = {
    "question and query": (
        lambda index: {
            "question": make_text(index),
            "query": f"SELECT {index} FROM t",
            "db": get_team(index),
        },
        "--answer",
    ),
    "two labels": (
        lambda index: {
            "text": make_text(index),
            "category": get_team(index),
            "priority": index % 2,
        },
        "--answer",
    ),
    "no label": (
        lambda index: {
            "text": make_text(index),
            "source": get_team(index),
            "created_at": "2026-01-02",
        },
        "--answer",
    ),
    "solution or category": (
        lambda index: {
            "problem": make_text(index),
            "solution": f"It is {index}.",
            "category": get_team(index),
        },
        "--answer",
    ),
    "two questions asked": (
        lambda index: make_studio_task(
            index,
            [*make_choice_results(index), make_studio_result("rating", "stars", rating=index % 5)],
        ),
        "--answer",
    ),
    "a rated response": (
        lambda index: {
            "prompt": make_text(index),
            "response": f"We are on it, {index}",
            "stars": index % 5,
        },
        "--answer",
    ),
    "aliases": (
        lambda index: {"question": make_text(index), "answer": [f"a{index}", f"b{index}"]},
        "--answer",
    ),
    "a response written after labeling": (
        lambda index: {
            "text": make_text(index),
            "agent_reply": f"We are on it, {index}",
            "label": get_team(index),
        },
        "--inputs",
    ),
    "a leak": (
        lambda index: {
            "what": make_text(index),
            "log": f"sent {index} to {get_team(index)}",
            "label": get_team(index),
        },
        "--inputs",
    ),
    "two texts with unknown names": (
        lambda index: {
            "kunde": make_text(index),
            "antwort": f"We are on it, {index}",
            "label": get_team(index),
        },
        "--inputs",
    ),
    "a missing input": (
        lambda index: {
            "text": make_text(index // 3),
            "facet": "xyz"[index % 3],
            "label": get_team(index + index // 3),
        },
        "--inputs",
    ),
    "options from 0 or 1": (
        lambda index: {
            "question": make_text(index),
            "choices": make_options(index),
            "answer": index % 2 + 1,
        },
        "from 0 or from 1",
    ),
    "options as one text": (
        lambda index: {
            "question": make_text(index),
            "choices": " ".join(make_options(index)),
            "answer": get_letter(index),
        },
        "not a list",
    ),
}


@pytest.mark.parametrize(("content", "message"), AMBIGUOUS_FILES.values(), ids=AMBIGUOUS_FILES)
def test_ambiguity_writes_no_config_and_names_the_remedy(content, message, capsys):
    assert main(["init", write_data_file("t.jsonl", content)]) == 2
    assert message in capsys.readouterr().err
    assert not Path("t.yaml").exists()


def test_arguments_resolve_ambiguity_and_no_config_is_overwritten(capsys):
    name = write_data_file("t.jsonl", AMBIGUOUS_FILES["question and query"][0])
    assert render_row(run_init(name, "--answer", "query")) == (
        f"Question: {make_text(4)}",
        "SELECT 4 FROM t",
    )
    assert "[assistant] SELECT" in capsys.readouterr().out
    for extra_arguments in (["--output", "c.yaml"], ["--inputs", "query"], ["--inputs", "nothing"]):
        assert main(["init", name, "--answer", "query", *extra_arguments]) == 2


def test_ambiguity_is_resolved_interactively_on_a_terminal(monkeypatch):
    name = write_data_file(
        "t.tsv",
        lambda index: [make_text(index), f"Is it {index} or not?", get_team(index)],
        header=False,
    )
    for stream, input_text in {"stdin": "n\n7\n3\n1 2\n", "stderr": ""}.items():
        monkeypatch.setattr(f"sys.{stream}", terminal := io.StringIO(input_text))
        terminal.isatty = lambda: True
    task = run_init(name).config.task
    assert (list(task.inputs), task.answer) == (["column_1", "column_2"], "column_3")


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        (lambda index: [get_team(index), make_text(index)], "column_1"),
        (lambda index: [make_text(index), index], "column_2"),
    ],
)
def test_a_table_without_a_header_loses_no_row(content, answer, capsys):
    assert main(["init", write_data_file("t.tsv", content, header=False)]) == 2
    assert "--no-header" in capsys.readouterr().err
    assert run_init("t.tsv", "--no-header", "--answer", answer).dataset.row_count == ROW_COUNT


def test_class_names_are_read_and_a_test_file_with_hidden_labels_is_rejected(capsys):
    features = {"label": {"_type": "ClassLabel", "names": TEAMS}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for name, rows in {"train": range(ROW_COUNT), "test": range(ROW_COUNT, 200)}.items():
        columns = {
            "text": [*map(make_text, rows)],
            "label": [index % 3 if index < ROW_COUNT else -1 for index in rows],
        }
        pq.write_table(pa.table(columns, metadata=metadata), f"{name}.parquet")
    experiment = run_init("train.parquet")
    assert (render_row(experiment)[1], experiment.config.data.test) == (get_team(4), None)
    assert "none of its answers is among the labels" in capsys.readouterr().out
    assert "has '-1'" in preview_config(load_config("c.yaml", ["data.test=test.parquet"])).problem


def test_a_training_row_of_class_minus_one_has_no_answer():
    features = {"label": {"_type": "ClassLabel", "names": TEAMS}}
    columns = {
        "text": [*map(make_text, range(ROW_COUNT))],
        "label": [index % 4 - 1 for index in range(ROW_COUNT)],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), "t.parquet")
    dataset = run_init("t.parquet").dataset
    assert (dataset.labels, dataset.dropped_counts) == (sorted(TEAMS), {"empty answers": 38})


def test_headerless_options_require_explicit_inputs_and_get_letters():
    name = write_data_file(
        "t.csv",
        lambda index: [make_question(index), *make_options(index), get_letter(index)],
        header=False,
    )
    arguments = ["--no-header", "--answer", "column_6"]
    assert main(["init", name, *arguments]) == 2
    experiment = run_init(
        name, *arguments, "--inputs", ",".join(f"column_{index}" for index in range(1, 6))
    )
    assert "C) 108" in render_row(experiment, make_question(6))[0]


@pytest.mark.parametrize(
    ("make_extra_input", "expects_warning"),
    [
        (lambda index: f"Ticket {index} went to {get_team(index)}.", True),
        (lambda index: f"desk {index % 6}", True),
        (lambda index: f"desk {index % 5}", False),
        (lambda index: f"{index}: is it {' or '.join(TEAMS)}?", False),
        (lambda index: f"other {index}\n{get_team(index)}", False),
        (lambda index: f"A: other {index}\nB: {get_team(index)}", False),
    ],
)
def test_input_that_leaks_the_answer_causes_a_warning(make_extra_input, expects_warning, capsys):
    name = write_data_file(
        "t.csv",
        lambda index: {
            "text": make_text(index),
            "extra": make_extra_input(index),
            "label": get_team(index),
        },
    )
    run_init(name, "--inputs", "text", "extra")
    assert ("'extra' may leak the answer" in capsys.readouterr().out) == expects_warning
