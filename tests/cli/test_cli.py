"""Tests of the command line's exit statuses and output."""

import csv
import io
import json
import subprocess
import sys

import pytest

from explora.cli import main
from explora.core.supervisor import find_free_port

from conftest import SMALL_MODEL
from scripted import make_row


def run_main(capsys, *arguments):
    """Return the exit status, standard output and standard error of a command."""
    status = main(list(map(str, arguments)))
    return status, *capsys.readouterr()


@pytest.mark.parametrize("command", ["plan", "select"])
@pytest.mark.parametrize(
    ("override", "expected_status", "expected_message"),
    [
        ("data.train=missing.csv", 2, "missing.csv: no such file"),
        ("task.answer=tag", 2, "train.csv: no column 'tag'"),
        ("search.budgett=3", 2, "did you mean search.budget?"),
        ("search.method=adaptiv", 2, "did you mean adaptive?"),
        ("data.query=FROM data LIMIT 12", 2, "too few rows"),
        ("model.context_length=60", 2, "over the context length of 60"),
        (f"model.base_url=http://127.0.0.1:{find_free_port()}/v1", 1, "cannot reach"),
    ],
    ids=["file", "column", "key", "method", "rows", "context", "server"],
)
def test_invalid_input_is_reported_before_any_request(
    project, server, capsys, command, override, expected_status, expected_message
):
    status, stdout, stderr = run_main(capsys, command, project.config_path, "--set", override)
    assert (status, stdout, server.requests) == (expected_status, "", [])
    assert expected_message in stderr.splitlines()[-1]


def test_plan_checks_context_length_with_local_tokenizer(project, capsys):
    project.save_rows(
        [make_row(index, "and on " * (5000 if index == 7 else 1)) for index in range(200)]
    )
    status, _, stderr = run_main(
        capsys, "plan", project.config_path, "--set", f"model={{name: {SMALL_MODEL}}}"
    )
    assert status == 2
    assert "context length of 8192" in stderr
    assert "train.csv, row 9" in stderr


def test_plan_bounds_calls_and_cost_without_sending_requests(project, server, capsys):
    price_override = "model.price={input: 2, output: 8}"
    plan = json.loads(
        run_main(capsys, "plan", project.config_path, "--json", "--set", price_override)[1]
    )
    assert not server.requests
    assert plan["prompt"][-1]["content"].startswith("Text: ")
    summary = project.select(price_override)
    assert summary["calls"]["new"] <= plan["calls"]["total"] == 240
    assert summary["cost"] < plan["cost"] < 5 * summary["cost"]
    assert "0 calls" in run_main(capsys, "plan", project.config_path)[1]


def test_select_prints_summary_and_sql_prints_table_json_and_csv(project, capsys):
    status, stdout, _ = run_main(capsys, "select", project.config_path)
    assert status == 0
    assert all(
        exemplar["inputs"]["text"] in stdout
        for exemplar in project.read_prompt_document()["exemplars"]
    )
    assert all(word in stdout for word in ("promoted", "zero-shot", "random", "new calls"))

    def run_sql(query, *flags):
        return run_main(capsys, "sql", query, "--workspace", project.workspace_directory, *flags)

    query = "SELECT status, '=1+1' AS formula, -2 AS number, '[red]x' AS markup FROM runs"
    assert "[red]x" in run_sql(query)[1]
    assert json.loads(run_sql(query, "--json")[1])[0]["formula"] == "=1+1"
    assert list(csv.reader(io.StringIO(run_sql(query, "--csv")[1])))[1] == [
        "promoted",
        "'=1+1",
        "-2",
        "[red]x",
    ]
    assert run_sql("SELECT nothing FROM runs")[0] == 2


def test_commands_that_call_no_model_import_no_slow_library():
    modules = ["data_command", "deletion_commands", "init_command", "sql_command"]
    modules += ["flow_commands", "version_commands"]  # flows are imported when one is launched
    script = "".join(f"import explora.cli.{module}\n" for module in modules)
    script += "import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(imported) & {"openai", "prefect", "ray", "scipy", "sklearn", "torch"} == set()
