"""The tutorial's code blocks run as written, with a scripted model instead of the local one."""

import csv
import re
import shlex
import subprocess
from pathlib import Path

import yaml

from explora.cli import main
from explora.store import views

from conftest import REPOSITORY_ROOT
from scripted import hash_to_unit_interval

TUTORIAL_STEPS = (REPOSITORY_ROOT / "docs" / "tutorial.md").read_text().partition("\n## 2. ")[2]
CODE_BLOCK_PATTERN = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def update_config(updates_by_section):
    path = Path("tickets.yaml")
    config = yaml.safe_load(path.read_text())
    for section, updates in updates_by_section.items():
        config[section] |= updates
    path.write_text(yaml.safe_dump(config))


def run_command(line):
    program, *argv = shlex.split(line)
    if program == "explora":
        assert main(argv) == 0, line
    else:
        subprocess.run([program, *argv], check=True)


def run_code_blocks(base_url):
    """Apply every code block in order, and return the namespace of the Python blocks."""
    namespace = {}
    for file_name, language, code in CODE_BLOCK_PATTERN.findall(TUTORIAL_STEPS):
        if file_name:
            Path(file_name).write_text(code)
        elif language == "yaml":
            scripted_model = {"engine": "openai", "name": "scripted", "base_url": base_url}
            update_config(yaml.safe_load(code) | {"model": scripted_model})
        elif language == "python":
            exec(code, namespace)
        else:
            for line in code.splitlines():
                run_command(line)
    return namespace


def extract_expected_output():
    """Return the output fragments that are quoted in the first column of the tutorial's tables."""
    steps = TUTORIAL_STEPS.partition("## Next")[0]
    cells = re.findall(r"^\| ([^|]*`[^|]*) \|", steps, re.MULTILINE)
    return [fragment.strip(". ") for fragment in re.findall(r"`(.+?)`", "".join(cells))]


def test_tutorial_runs_as_written(tmp_path, server, monkeypatch, capsys):
    rows = read_csv(REPOSITORY_ROOT / "data" / "tickets.csv")
    team_by_ticket = {row["ticket"]: row["team"] for row in rows}

    def classify_ticket(body):
        messages = body["messages"]
        ticket = messages[-1]["content"].splitlines()[-1].removeprefix("Ticket: ")
        has_exemplars = len(messages) > 2
        is_correct = hash_to_unit_interval(messages) < (0.9 if has_exemplars else 0.4)
        return team_by_ticket.get(ticket, "payment") if is_correct else "login"

    server.generate_response = classify_ticket
    (tmp_path / "data").symlink_to(REPOSITORY_ROOT / "data")
    (tmp_path / "tutorial").mkdir()
    monkeypatch.chdir(tmp_path / "tutorial")
    namespace = run_code_blocks(server.url)

    stdout = capsys.readouterr().out
    expected_fragments = extract_expected_output()
    assert len(expected_fragments) > 5
    assert [fragment for fragment in expected_fragments if fragment not in stdout] == []
    assert Path(".explora/tickets/report.html").exists()
    predictions = [row["prediction"] for row in read_csv("routed.csv")]
    assert len(predictions) == 2
    assert set(predictions) <= set(team_by_ticket.values())
    assert namespace["messages"][0]["content"].startswith("Route the support ticket")
    assert namespace["team"] == "payment"
    last_run_query = "SELECT status, new_calls FROM runs ORDER BY started_at DESC LIMIT 1"
    assert views.run_query(Path(".explora").resolve(), last_run_query)[1] == [("unchanged", 0)]
