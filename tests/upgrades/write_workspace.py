"""Write the `format_1` fixture. Run it with the release to upgrade from:

PYTHONPATH=tests python tests/upgrades/write_workspace.py OUTPUT_DIRECTORY

The committed fixture was written at commit a9404a8 and must not be regenerated.
"""

import json
import shutil
import sys
from pathlib import Path

import duckdb
import yaml

import explora
from explora.cli import main

from scripted import ScriptedServer, generate_answer, make_row, write_csv

PORT = 18571  # `model.base_url` is part of every response cache key
QUERY = "comet item 7001"
RUN_OVERRIDES = {
    "fixed": [[], ["task.instruction=Which colour?"], ["search.shots=2"]],
    "nearest": [["search.method=knn"], ["search.method=halving+mmr", "search.shots=2"]],
    "planned": [["search.method=plan-and-solve+sc", "search.samples=2"]],
}
VIEWS = ["calls", "generations", "losses", "explanations", "subsets", "examples", "selections"]


def generate_response(body):
    label = generate_answer(body["messages"], body.get("seed"))
    return f"I looked at it.\nAnswer: {label}" if body["max_tokens"] > 100 else label


def write_workspace(output_directory):
    server = ScriptedServer(PORT)
    server.generate_response = generate_response
    rows = [[*make_row(number), f"person{number}@example.com"] for number in range(130)]
    write_csv(output_directory / "train.csv", rows, ["text", "label", "email"])
    config = {
        "workspace": "workspace",
        "data": {"train": "train.csv", "caps": {"test": 12, "gate": 12}},
        "task": {"instruction": "Name the colour.", "inputs": ["text"], "answer": "label"},
        "model": {"engine": "openai", "name": "scripted", "base_url": server.url},
        "search": {"method": "halving", "shots": 3, "budget": 30},
    }
    for name, runs in RUN_OVERRIDES.items():
        (output_directory / f"{name}.yaml").write_text(yaml.safe_dump(config))
        for overrides in runs:
            explora.select(output_directory / f"{name}.yaml", overrides)
    main(["rollback", str(output_directory / "nearest.yaml")])

    workspace = output_directory / "workspace"
    with duckdb.connect(workspace / "explora.duckdb", read_only=True) as connection:
        row_counts = {
            view: connection.sql(f"SELECT count(*) FROM {view}").fetchall()[0][0] for view in VIEWS
        }
    requests = {
        str(path.relative_to(workspace)): explora.load(path).render(text=QUERY)
        for path in sorted(workspace.glob("*/prompt*.json"))
    }
    expected = {"rows": row_counts, "requests": requests}
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(workspace / "cache")
    for path in [workspace / "explora.duckdb", workspace / ".views", *workspace.glob("*/.lock")]:
        path.unlink()  # these are empty, or contain absolute paths


if __name__ == "__main__":
    write_workspace(Path(sys.argv[1]))
