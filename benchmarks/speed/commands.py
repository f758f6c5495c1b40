"""Scaling of `select`, `erase`, `evaluate`, `audit` and `predict` to ten times as many rows."""

import csv
from collections.abc import Iterator
from pathlib import Path

from speed.common import (
    Measurement,
    ProcessResult,
    run_python,
    start_mock_server,
    write_synthetic_task,
)

RAW_PROMPT = "Name the colour: red, green or blue.\n\n<<text>>"
BASELINE_ROW_COUNTS = {
    "select": 1_000,
    "erase": 1_000,
    "evaluate": 2_000,
    "audit": 1_200,
    "predict": 5_000,
}


def run_benchmark(directory: Path) -> Iterator[Measurement]:
    """Yield each command's wall time and peak memory on the larger file."""
    with start_mock_server() as base_url:
        # The first command creates Prefect's database, so it is not measured.
        run_command("evaluate", write_synthetic_task(directory, 10, base_url))
        for command, row_count in BASELINE_ROW_COUNTS.items():
            small = run_command(command, write_synthetic_task(directory, row_count, base_url))
            large = run_command(command, write_synthetic_task(directory, 10 * row_count, base_url))
            description = f"`{command}` on {10 * row_count:,} rows, against {row_count:,}"
            yield Measurement(description, large.seconds, small.seconds, "s", max_ratio=10)
            description = "Its peak memory, against the limit"
            limit_gb = 1 if command == "predict" else 2
            yield Measurement(description, large.peak_memory_gb, limit_gb, "GB", max_ratio=1)


def run_command(command: str, config_path: Path) -> ProcessResult:
    """Run `explora <command>` on a task that `write_synthetic_task` wrote."""
    data_path = config_path.with_suffix(".csv")
    prompt_path = config_path.with_name("prompt.txt")
    prompt_path.write_text(RAW_PROMPT)
    with data_path.open(newline="") as file:
        first_text = next(csv.DictReader(file))["text"]
    arguments_by_command: dict[str, list[str | Path]] = {
        "predict": [data_path, "--out", config_path.with_name("out.csv"), "--prompt", prompt_path],
        "evaluate": ["--on", data_path, "--prompt", prompt_path],
        "audit": [],
        "select": ["--set", "search.budget=400"],
        "erase": [first_text],
    }
    return run_python("-m", "explora", command, config_path, *arguments_by_command[command])
