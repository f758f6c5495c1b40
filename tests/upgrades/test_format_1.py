"""Workspaces written by earlier releases stay readable, and their cached responses stay valid.

`format_1` comes from `write_workspace.py`, and `format_1_auto` from `write_auto_workspace.py`.
`format_1_snapshot.json` holds the views and prompt ids that commit c48cc5b read from `format_1`.
The tests share one module because the servers bind fixed ports.
"""

import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest
import write_auto_workspace as auto_writer
from workspace_snapshot import compute_prompt_ids, hash_view, run_cli_json, run_query, trace_answer

import explora
from explora.cli import main

import write_workspace as first_writer
from scripted import ScriptedServer, make_row, write_csv


def read_json(path):
    return json.loads(path.read_text())


FIXTURES = Path(__file__).parent
FIRST, AUTO = "format_1", "format_1_auto"
EXPECTED = {name: read_json(FIXTURES / name / "expected.json") for name in (FIRST, AUTO)}
EXPECTED[FIRST] |= read_json(FIXTURES / "format_1_snapshot.json")
EXPECTED[AUTO]["prompt_ids"] = {
    f"{path.parent.name}/{path.name}": read_json(path)["prompt_id"]
    for path in (FIXTURES / AUTO).glob("workspace/*/prompt.*.json")
}
QUERIES = {FIRST: first_writer.QUERY, AUTO: auto_writer.QUERIES[0]}
RUNS = {FIRST: first_writer.RUN_OVERRIDES, AUTO: {name: [[]] for name in auto_writer.CONFIGS}}
"""For each fixture and config, the overrides of each recorded `select`."""

with_both_fixtures = pytest.mark.parametrize("fixture_name", [FIRST, AUTO])
with_first_fixture = pytest.mark.parametrize("fixture_name", [FIRST])
with_auto_fixture = pytest.mark.parametrize("fixture_name", [AUTO])


@pytest.fixture
def directory(tmp_path, fixture_name):
    return Path(shutil.copytree(FIXTURES / fixture_name, tmp_path / "copy"))


@pytest.fixture
def server(fixture_name):
    is_first = fixture_name == FIRST
    server = ScriptedServer(first_writer.PORT if is_first else auto_writer.PORT)
    server.generate_response = (
        first_writer.generate_response if is_first else auto_writer.generate_response
    )
    yield server
    server.close()


def find_files_containing(directory, text):
    def read_content(path):
        if path.suffix == ".parquet":
            return repr(pq.read_table(path).to_pydict())
        return path.read_text(errors="replace")

    return [path for path in directory.rglob("*") if path.is_file() and text in read_content(path)]


@with_both_fixtures
def test_every_version_renders_the_recorded_request(fixture_name, directory):
    workspace = directory / "workspace"
    rendered = {
        str(path.relative_to(workspace)): explora.load(path).render(text=QUERIES[fixture_name])
        for path in workspace.glob("*/prompt*.json")
    }
    assert rendered == EXPECTED[fixture_name]["requests"]


@with_both_fixtures
def test_every_version_keeps_its_prompt_id(fixture_name, directory, server):
    prompt_ids = {}
    for name in RUNS[fixture_name]:
        prompt_ids |= compute_prompt_ids(directory / f"{name}.yaml")
    assert prompt_ids == EXPECTED[fixture_name]["prompt_ids"]


@with_both_fixtures
def test_views_return_the_recorded_rows_without_modifying_the_store(fixture_name, directory):
    workspace = directory / "workspace"
    paths_before = sorted((workspace / "store").rglob("*"))
    for view, expected in EXPECTED[fixture_name]["views"].items():
        columns = expected["columns"]
        assert {"columns": columns, **hash_view(workspace, view, columns)} == expected, view
    assert sorted((workspace / "store").rglob("*")) == paths_before


@pytest.mark.parametrize(
    ("fixture_name", "names"), [(FIRST, ["fixed", "planned"]), (AUTO, list(auto_writer.CONFIGS))]
)
def test_select_with_unchanged_inputs_reports_unchanged(fixture_name, names, directory, server):
    for name in names:
        summary = explora.select(directory / f"{name}.yaml", RUNS[fixture_name][name][-1])
        assert (summary["status"], server.requests) == ("unchanged", []), name


@with_both_fixtures
def test_a_repeated_search_uses_only_cached_responses(fixture_name, directory, server):
    workspace = directory / "workspace"
    example_ids = "SELECT example_id, split FROM examples ORDER BY example_id"
    examples_before = run_query(workspace, example_ids)
    for name, runs in RUNS[fixture_name].items():
        if name == "erased":
            continue  # its first search included the erased row
        summary = explora.select(directory / f"{name}.yaml", [*runs[0], f"name={name}-again"])
        expected_status = "kept" if name == "own" else "promoted"
        if name == "notes":  # the rule search has replaced the search that was recorded
            server.requests.clear()
        assert (summary["status"], server.requests) == (expected_status, []), name
        assert summary["calls"]["cached"] > 0
        version, published_path = f"{name}/prompt.1.json", Path(summary["prompt"])
        rendered = explora.load(published_path).render(text=QUERIES[fixture_name])
        assert rendered == EXPECTED[fixture_name]["requests"][version]
        published = read_json(published_path)
        assert published["id"] == read_json(workspace / version)["id"]
        assert published["prompt_id"] == EXPECTED[fixture_name]["prompt_ids"][version]
    assert run_query(workspace, example_ids) == examples_before


@with_auto_fixture
def test_evaluating_a_stored_prompt_uses_only_cached_responses(directory, server):
    for name in auto_writer.CONFIGS:
        (result,) = explora.evaluate(directory / f"{name}.yaml")
        recorded = read_json(FIXTURES / AUTO / "workspace" / name / "prompt.json")
        assert result["accuracy"] == recorded["selection"]["test"]["accuracy"], name
        assert server.requests == [], name


@with_auto_fixture
def test_stored_prompts_make_the_recorded_calls_to_answer(directory):
    expected = EXPECTED[AUTO]["answers"]
    assert [len(trace["requests"]) for trace in expected["cascade"]] == [0, 1]
    assert auto_writer.NOTE in expected["notes"][0]["requests"][0][0]["content"]
    assert expected["own"][0]["requests"][0][0] == auto_writer.OWN_PROMPT[0]
    for name, traces in expected.items():
        path = directory / "workspace" / name
        assert [trace_answer(path, query) for query in auto_writer.QUERIES] == traces, name


@with_auto_fixture
def test_the_erased_row_stays_erased(directory, server, capsys):
    config_path, erased_text = directory / "erased.yaml", auto_writer.ERASED_TEXT
    with (directory / "train.csv").open("a") as file:
        file.writelines(f"otter case {number},red\n" for number in range(606, 666, 6))
    assert explora.select(config_path)["status"] != "unchanged"
    assert explora.select(config_path, ["name=new"])["status"] == "promoted"
    assert server.requests and erased_text not in json.dumps(server.requests)
    assert find_files_containing(directory, erased_text) == [directory / "train.csv"]
    capsys.readouterr()
    assert main(["rollback", str(config_path), "--to", "1"]) == 0
    assert "erased" in capsys.readouterr().out
    assert find_files_containing(directory, erased_text) == [directory / "train.csv"]


@with_first_fixture
def test_losses_without_a_prompt_id_join_to_no_prompt(directory):
    sql = """SELECT count(*) AS total, count(instruction) AS matched
             FROM losses LEFT JOIN prompts USING (prompt_id)"""
    expected = {"total": EXPECTED[FIRST]["rows"]["losses"], "matched": 0}
    assert run_query(directory / "workspace", sql) == [expected]


@with_first_fixture
def test_history_report_rollback_and_export_read_stored_versions(directory):
    config_path = directory / "fixed.yaml"
    actions = [event["action"] for event in run_cli_json("history", config_path)]
    assert actions == ["promoted", "updated", "promoted"]
    assert main(["report", str(config_path)]) == main(["rollback", str(config_path)]) == 0
    with redirect_stdout(io.StringIO()) as output:
        assert main(["export", str(config_path), "--input", f"text={QUERIES[FIRST]}"]) == 0
    assert json.loads(output.getvalue()) == EXPECTED[FIRST]["requests"]["fixed/prompt.2.json"]


@with_first_fixture
def test_old_and_new_losses_are_readable_together_without_the_package(directory, server):
    write_csv(directory / "train.csv", [make_row(number) for number in range(140)])
    summary = explora.select(directory / "fixed.yaml", RUNS[FIRST]["fixed"][-1])
    assert (summary["status"], summary["version"]) == ("kept", 3)
    with duckdb.connect(directory / "workspace" / "explora.duckdb", read_only=True) as connection:
        sql = "SELECT count(*), count(selector) FROM losses LEFT JOIN prompts USING (prompt_id)"
        total_count, matched_count = connection.sql(sql).fetchall()[0]
    assert total_count - matched_count == EXPECTED[FIRST]["rows"]["losses"] < total_count
    assert len(pd.read_parquet(directory / "workspace" / "store" / "losses")) == total_count


@with_first_fixture
def test_select_removes_unused_columns_from_the_published_prompt_and_state(directory, server):
    prompt_directory = directory / "workspace" / "fixed"
    paths = [prompt_directory / name for name in ("prompt.json", "prompt.3.json", "state.json")]
    assert all("@example.com" in path.read_text() for path in paths)
    explora.select(directory / "fixed.yaml", RUNS[FIRST]["fixed"][-1])
    assert not any("@example.com" in path.read_text() for path in paths)
    rendered = explora.load(prompt_directory).render(text=QUERIES[FIRST])
    assert rendered == EXPECTED[FIRST]["requests"]["fixed/prompt.json"]
    assert main(["rollback", str(directory / "fixed.yaml")]) == 0
    assert "@example.com" not in paths[0].read_text()
