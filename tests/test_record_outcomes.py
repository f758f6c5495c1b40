"""`benchmarks/record_outcomes.py` writes a model's outcomes to a table that can be replayed."""

import json
import runpy

import numpy as np
import pytest

from conftest import REPOSITORY_ROOT
from scripted import LABELS, build_error_response

BENCHMARKS_DIRECTORY = REPOSITORY_ROOT / "benchmarks"
SUBSET_COUNT = 8  # two candidates in each of three clusters
EXAMPLE_COUNT = 12
SIZE_OPTIONS = ["--each", "2", "--examples", str(EXAMPLE_COUNT), "--set", "search.candidates=30"]


@pytest.fixture
def run_script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)

    def run_script(file_name, *argv):
        runpy.run_path(str(BENCHMARKS_DIRECTORY / file_name))["main"](list(map(str, argv)))

    return run_script


@pytest.fixture
def record_table(project, run_script):
    def record_table(*options):
        table_path = project.directory / "tables" / "colors.npz"
        run_script("record_outcomes.py", project.config_path, table_path, *SIZE_OPTIONS, *options)
        with np.load(table_path) as arrays:
            return dict(arrays)

    return record_table


def test_recorded_table_matches_responses_and_can_be_replayed(
    project, server, record_table, run_script, capsys
):
    def copy_last_exemplar_answer(body):
        return body["messages"][-2]["content"]

    server.generate_response = copy_last_exemplar_answer
    table = record_table()
    assert table["correct"].shape == (SUBSET_COUNT, EXAMPLE_COUNT)
    assert len(server.requests) == SUBSET_COUNT * EXAMPLE_COUNT
    assert (table["candidate_clusters"][table["subsets"]] == [0, 1, 2]).all()
    expected_answers = table["candidate_answers"][table["subsets"][:, -1:]]
    assert (table["vocab"][table["prediction"]] == expected_answers).all()
    assert (table["correct"] == (expected_answers == table["example_answers"])).all()
    assert min(table["candidate_tokens"]) > max(table["example_tokens"])

    capsys.readouterr()
    run_script("search.py", project.directory / "tables", "--budget", 40, "--seeds", 2, "--json")
    gains = json.loads(capsys.readouterr().out)
    assert {"adaptive", "explora"} <= gains.keys()
    assert np.isfinite(list(gains.values())).all()


def test_interrupted_recording_writes_no_table_and_resumes(project, server, record_table):
    with pytest.raises(SystemExit):
        record_table("--set", "limits.calls=30")
    assert not (project.directory / "tables").exists()
    assert set(record_table()["example_answers"]) == set(LABELS)
    assert len(server.requests) == SUBSET_COUNT * EXAMPLE_COUNT


def test_example_rejected_during_recording_is_omitted(server, record_table):
    def reject_first_query_after_two_subsets(body):
        requests = server.requests
        is_rejected = (
            len(requests) >= 2 * EXAMPLE_COUNT
            and body["messages"][-1] == requests[0]["messages"][-1]
        )
        return is_rejected and build_error_response(
            400, "The prompt was filtered.", code="content_filter"
        )

    server.inject_fault = reject_first_query_after_two_subsets
    table = record_table()
    accepted_count = EXAMPLE_COUNT - 1
    assert table["correct"].shape == table["prediction"].shape == (SUBSET_COUNT, accepted_count)
    assert len(table["example_answers"]) == len(table["example_embeddings"]) == accepted_count
