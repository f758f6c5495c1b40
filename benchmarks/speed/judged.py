"""Wall time of `select` with an LLM judge, on a server with a fixed latency."""

from collections.abc import Iterator
from pathlib import Path

import explora

from speed.common import Measurement, start_mock_server, write_synthetic_task

LATENCY_SECONDS = 0.5
CONCURRENCY = 16
OVERRIDES = ["task.metric=judge", "task.rubric=It names the colour.", "data.caps.test=200"]


def run_benchmark(directory: Path, row_count: int = 2000) -> Iterator[Measurement]:
    """Yield the run's wall time, with its calls' time at full concurrency as the baseline."""
    with start_mock_server(LATENCY_SECONDS, "yes") as base_url:
        config_path = write_synthetic_task(directory, row_count, base_url)
        summary = explora.select(config_path, OVERRIDES)
        rerun_summary = explora.select(config_path, [*OVERRIDES, "name=again"])
    calls = summary["calls"]
    description = (
        f"A judged run of {calls['new']:,} calls ({calls['judge']} to the judge, "
        f"and {rerun_summary['calls']['new']} on a rerun), against their time"
    )
    call_seconds = calls["new"] * LATENCY_SECONDS / CONCURRENCY
    yield Measurement(description, summary["seconds"], call_seconds, "s", max_ratio=1.5)
