"""Scaling of `select`, with default settings, to a million rows."""

from collections.abc import Iterator
from pathlib import Path

from speed.common import (
    Measurement,
    ProcessResult,
    run_python,
    start_mock_server,
    write_synthetic_task,
)


def run_benchmark(directory: Path) -> Iterator[Measurement]:
    """Yield the wall time and peak memory on 1,000,000 rows."""
    with start_mock_server() as base_url:

        def run_select(row_count: int) -> ProcessResult:
            config_path = write_synthetic_task(directory, row_count, base_url)
            return run_python("-m", "explora", "select", config_path)

        run_select(200)  # creates Prefect's database
        small, large = run_select(100_000), run_select(1_000_000)
    description = "`select` on 1,000,000 rows, against 100,000"
    yield Measurement(description, large.seconds, small.seconds, "s", max_ratio=10)
    description = "Its peak memory, against the limit"
    yield Measurement(description, large.peak_memory_gb, 2, "GB", max_ratio=1)
