"""Minimal tasks for the tests of answer formats and metrics."""

import json

from explora.config.loader import load_config
from explora.dataset.sources import fetch_all_sources
from explora.dataset.splits import build_dataset
from explora.experiment.experiment import Experiment

SCHEMA_OVERRIDE = (
    "task.schema={type: object, required: [city], additionalProperties: false, "
    "properties: {days: {type: integer, minimum: 1}, city: {type: string}}}"
)


def build_config(directory, *overrides):
    """Return a config that maps `text` to `label` in the file `t.jsonl` of `directory`."""
    task = {"inputs": "text", "answer": "label"}
    values = {"name": "t", "folder": directory, "data": {"train": "t.jsonl"}, "task": task}
    return load_config(values, overrides)


def load_experiment(directory, cells, *overrides, rare_cells=()):
    """Load 200 rows whose labels cycle through `cells`, plus one row for each of `rare_cells`."""
    rows = [
        {"text": f"row {index}", "label": cell, "db": index, "secret": "s"}
        for index, cell in enumerate([*(cells * 200)[:200], *rare_cells])
    ]
    (directory / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = build_config(directory, *overrides)
    return Experiment(config, build_dataset(fetch_all_sources(config), config))
