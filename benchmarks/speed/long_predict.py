"""Peak memory of `predict` on a million rows."""

from collections.abc import Iterator
from pathlib import Path

from speed.commands import run_command
from speed.common import Measurement, start_mock_server, write_synthetic_task


def run_benchmark(directory: Path, row_count: int = 1_000_000) -> Iterator[Measurement]:
    """Yield the peak memory with an empty response cache, and then with a full one."""
    with start_mock_server() as base_url:
        config_path = write_synthetic_task(directory, row_count, base_url)
        for cache_state in ("new", "cached"):
            peak_memory_gb = run_command("predict", config_path).peak_memory_gb
            description = f"Peak memory of `predict`, {row_count:,} {cache_state} rows"
            yield Measurement(description, peak_memory_gb, 1, "GB", max_ratio=1)
