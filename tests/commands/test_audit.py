"""Tests of `explora audit`."""

import csv
import json
import random

import numpy as np
import pytest

import explora
from explora.commands import audit
from explora.core.errors import InputError
from explora.core.example import Example
from explora.parsing import create_answer_format
from explora.privacy import erasure
from explora.store.run_history import AnswerVotes

from conftest import REPOSITORY_ROOT
from scripted import write_csv

LABELS = ["a", "b", "c"]


def make_clustered_rows(row_count, noise_scale):
    """Return rows in one cluster per label and their embedder. The first 10 are mislabeled."""
    rng = np.random.default_rng(0)
    rows = [
        Example.create({"t": f"w{index}"}, LABELS[(index + (index < 10)) % 3])
        for index in range(row_count)
    ]
    embeddings = np.eye(8)[np.arange(row_count) % 3] + noise_scale * rng.normal(size=(row_count, 8))
    embeddings = (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype("f4")
    return rows, lambda texts: embeddings[[int(text[1:]) for text in texts]]


def count_detected_errors(rows, votes, embed):
    """Count the mislabeled rows among the 15 highest-ranked."""
    label_issues = audit.rank_label_issues(
        rows, create_answer_format("exact", LABELS), votes, embed
    )
    assert sorted(issue["id"] for issue in label_issues) == sorted(row.id for row in rows)
    return sum(int(issue["input"][1:]) < 10 for issue in label_issues[:15])


def test_large_file_is_ranked_in_partitions(monkeypatch):
    monkeypatch.setattr(audit, "MAX_PARTITION_ROWS", 200)
    rows, embed = make_clustered_rows(500, 0.2)
    assert count_detected_errors(rows, {}, embed) == 10


@pytest.mark.filterwarnings("error::FutureWarning")  # Users would see the warning.
def test_votes_of_accurate_model_help_and_constant_votes_have_no_effect():
    rows, embed = make_clustered_rows(500, 0.7)
    rng = random.Random(0)
    accurate_votes = {
        row.id: [AnswerVotes(LABELS[(index + (rng.random() < 0.03)) % 3], 4, 0)]
        for index, row in enumerate(rows)
    }
    constant_votes = {row.id: [AnswerVotes("a", 50, row.answer != "a")] for row in rows}
    assert (
        count_detected_errors(rows, constant_votes, embed)
        == count_detected_errors(rows, {}, embed)
        < count_detected_errors(rows, accurate_votes, embed)
    )


def test_injected_label_errors_rank_first_and_are_stored_without_model_calls(
    project, server, capsys
):
    with (REPOSITORY_ROOT / "data" / "tickets.csv").open() as file:
        rows = list(csv.reader(file))[1:241]
    labels, true_labels = sorted({label for _, label in rows}), dict(rows[:4])
    for row in rows[:4]:
        row[1] = labels[labels.index(row[1]) - 1]
    project.save_rows(rows)
    assert project.run_command("audit", "--json", "--set=data.caps.candidates=10") == 0
    label_issues = json.loads(capsys.readouterr().out)
    assert (len(label_issues), server.requests) == (240, [])
    assert (
        true_labels.items()
        <= {issue["input"]: issue["suggested"] for issue in label_issues[:8]}.items()
    )
    top_inputs_query = "SELECT input FROM suspects WHERE name = 'colours' ORDER BY rank LIMIT 2"
    assert project.run_sql(top_inputs_query) == [(issue["input"],) for issue in label_issues[:2]]

    erasure.erase_rows(project.load_config(), [label_issues[0]["input"]])
    assert not project.find_files_containing(label_issues[0]["input"])
    project.save_rows(rows[4:5])
    assert [issue["suggested"] for issue in explora.audit(project.config_path)] == [None]
    assert project.run_sql(top_inputs_query) == []


def test_free_form_answers_are_ranked_only_if_responses_are_stored(project, server):
    project.save_rows([[f"item {index}", str(index + (index == 7))] for index in range(30)])
    numeric_overrides = ["task.metric=numeric"]
    with pytest.raises(InputError, match="run explora select or explora evaluate first"):
        explora.audit(project.config_path, numeric_overrides)
    server.generate_response = lambda body: body["messages"][-1]["content"].split()[-1]
    (prompt_path := project.directory / "own.txt").write_text("<<text>>")
    write_csv(data_path := project.directory / "some.csv", project.rows[:20])
    explora.evaluate(project.config_path, numeric_overrides, prompts=[prompt_path], on=data_path)
    first_issue, second_issue, *_ = explora.audit(project.config_path, numeric_overrides)
    assert (first_issue["input"], first_issue["answer"], first_issue["suggested"]) == (
        "item 7",
        "8",
        "7",
    )
    assert second_issue["suspicion"] == 0
    with pytest.raises(InputError, match="no closed set"):
        explora.audit(project.config_path, [*numeric_overrides, "name=another"])
