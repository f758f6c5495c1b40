"""Write the `format_1_auto` fixture. Run it with the release to upgrade from:

PYTHONPATH=tests python tests/upgrades/write_auto_workspace.py OUTPUT_DIRECTORY

The committed fixture was written at commit c48cc5b and must not be regenerated.
"""

import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from workspace_snapshot import run_cli_json, snapshot_views, trace_answer

import explora

from scripted import ScriptedServer, write_csv

PORT = 18572  # `model.base_url` is part of every response cache key
LABELS = ["red", "green", "blue"]
TOPICS = ["otter", "glacier", "trumpet", "saffron", "turbine", "orchid"]
QUERIES = ["glacier case 7003", "Who won the cup in 1994?"]
ERASED_TEXT = "otter case 600 filed by Zofia Quist"
NOTE = "Always answer carefully."
OWN_PROMPT = [
    {"role": "system", "content": "Reply carefully with {red}, {green} or {blue}."},
    {"role": "user", "content": "Text: <<text>>"},
]
CONFIGS = {
    "erased": {"model": "copying", "search": {"budget": 60}},
    "cascade": {"model": "copying", "search": {"method": "auto+cascade", "budget": 60}},
    "notes": {"model": "instructed", "search": {"shape": "fixed", "budget": 200}},
    "own": {
        "model": "instructed",
        "search": {"incumbent": "own_prompt.json", "method": "halving", "shots": 2, "budget": 30},
    },
    "voting": {"model": "instructed", "search": {"method": "random+sc", "shots": 2, "samples": 3}},
}
"""Each config's model name and `search` section. Only `erased` runs before the erasure."""


def generate_response(body):
    """`copying` repeats a same-topic exemplar's answer; `instructed` needs the word "carefully"."""
    if body["model"] == "teacher":
        return NOTE
    messages = [message["content"] for message in body["messages"]]
    topic, number = re.match(r"Text: (\w+) case (\d+)", messages[-1]).groups()
    if body["model"] == "copying":
        exemplars = zip(messages[1:-1:2], messages[2::2], strict=True)
        return next((answer for text, answer in exemplars if topic in text), "red")
    noise = hashlib.sha256(repr((number, body["temperature"] and body["seed"])).encode()).digest()
    is_correct = noise[0] / 256 < (0.95 if "carefully" in messages[0] else 0.4)
    return LABELS[(int(number) + (not is_correct)) % 3]


def write_config(path, base_url, model, search):
    server = {"engine": "openai", "base_url": base_url}
    config = {
        "workspace": "workspace",
        "data": {"train": "train.csv", "caps": {"test": 12, "gate": 12}},
        "task": {"instruction": "Name the colour.", "inputs": ["text"], "answer": "label"},
        "model": server | {"name": model},
        "teacher": server | {"name": "teacher"},
        "search": search,
    }
    path.write_text(yaml.safe_dump(config))


def make_paths_relative(output_directory):
    """Remove `output_directory` from the `prompt` path in every stored run summary."""
    prefix = f"{output_directory.resolve()}/"
    for path in output_directory.glob("workspace/*/state.json"):
        path.write_text(path.read_text().replace(prefix, ""))
    for path in output_directory.glob("workspace/store/runs/*.parquet"):
        table = pq.read_table(path)
        rows = table.to_pylist()
        if rows and prefix in (rows[0]["summary"] or ""):
            rows = [row | {"summary": row["summary"].replace(prefix, "")} for row in rows]
            path.unlink()
            pq.write_table(pa.Table.from_pylist(rows, table.schema), path, compression="zstd")


def write_workspace(output_directory):
    output_directory.mkdir(parents=True)
    server = ScriptedServer(PORT)
    server.generate_response = generate_response
    rows = [[f"{TOPICS[number % 6]} case {number}", LABELS[number % 3]] for number in range(110)]
    write_csv(output_directory / "train.csv", [*rows, [ERASED_TEXT, "red"]])
    (output_directory / "own_prompt.json").write_text(json.dumps(OWN_PROMPT) + "\n")
    workspace = output_directory / "workspace"
    for name, settings in CONFIGS.items():
        config_path = output_directory / f"{name}.yaml"
        write_config(config_path, server.url, **settings)
        explora.select(config_path)
        if name == "erased":
            assert ERASED_TEXT in (workspace / name / "prompt.json").read_text()
            run_cli_json("erase", config_path, ERASED_TEXT)
    server.close()
    make_paths_relative(output_directory)

    prompt_paths = {
        str(path.relative_to(workspace)): path for path in sorted(workspace.glob("*/prompt*.json"))
    }
    expected = {
        "requests": {
            name: explora.load(path).render(text=QUERIES[0]) for name, path in prompt_paths.items()
        },
        "answers": {
            name: [trace_answer(workspace / name, query) for query in QUERIES] for name in CONFIGS
        },
        "views": snapshot_views(workspace),
    }
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    # These are derived, empty, or contain absolute paths.
    shutil.rmtree(workspace / "cache")
    for pattern in ("explora.duckdb", ".views", "**/*.lock", "**/*.html"):
        for path in workspace.glob(pattern):
            path.unlink()


if __name__ == "__main__":
    write_workspace(Path(sys.argv[1]))
