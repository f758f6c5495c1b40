"""Start-up time of a first demo, of a run on unchanged data, and of commands without a flow."""

import os
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from explora.core.request import Request
from explora.engines.base import Engine, ResultBatch
from explora.engines.spec import ModelSpec

from speed.common import REPOSITORY_ROOT, Measurement, run_python

DEMO_CONFIG_PATH = REPOSITORY_ROOT / "data" / "demo.yaml"
INFERENCE_LOG_VARIABLE = "INFERENCE_SECONDS_LOG"
EMPTY_FLOW_SCRIPT = "from prefect import flow; flow(lambda: None, name='empty')()"
SEQUENTIAL_START_SCRIPT = f"""{EMPTY_FLOW_SCRIPT}
from explora.config.loader import load_config
from explora.engines.model import ModelManager
from explora.retrieval.embedder import Embedder
from explora.retrieval.embedding_backends import ENGLISH_EMBEDDER
config = load_config({str(DEMO_CONFIG_PATH)!r})
models = ModelManager(config)
pool = models.open_model(config.model).load()
pool.ray.get(pool.replicas[0].loading)
Embedder(ENGLISH_EMBEDDER, None)(["x"])
models.close()
"""
TIMED_CLI_SCRIPT = f"""import sys
from dataclasses import replace
from explora.cli import main
from explora.config.model import ENGINE_REGISTRY
ENGINE_REGISTRY["transformers"] = replace(
    ENGINE_REGISTRY["transformers"], import_path="{__name__}:create_timed_engine"
)
sys.exit(main(sys.argv[1:]))
"""


def run_benchmark(directory: Path) -> Iterator[Measurement]:
    """Yield the start-up measurements. The demo and its baseline each have a new Prefect home."""
    inference_log_path = directory / "inference-seconds"
    os.environ[INFERENCE_LOG_VARIABLE] = str(inference_log_path)
    os.environ["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "120"
    os.environ["PREFECT_HOME"] = str(directory / "baseline-prefect")
    sequential_seconds = run_python("-c", SEQUENTIAL_START_SCRIPT).seconds
    empty_flow_seconds = _measure_median_seconds("-c", EMPTY_FLOW_SCRIPT)

    os.environ["PREFECT_HOME"] = str(directory / "demo-prefect")
    workspace = directory / "workspace"
    demo_seconds = run_python("-c", TIMED_CLI_SCRIPT, "demo", "--workspace", workspace).seconds
    overhead_seconds = demo_seconds - sum(map(float, inference_log_path.read_text().split()))
    description = "A first demo without inference time, against its total time"
    yield Measurement(description, overhead_seconds, demo_seconds, "s")
    description = "The same, against starting the components sequentially"
    yield Measurement(description, overhead_seconds, sequential_seconds, "s", max_ratio=0.8)

    rerun_seconds = _measure_median_seconds("-m", "explora", "demo", "--workspace", workspace)
    description = "A run on unchanged data, against an empty flow"
    yield Measurement(description, rerun_seconds, empty_flow_seconds, "s", max_ratio=1.5)
    yield from _measure_commands(workspace)


def create_timed_engine(spec: ModelSpec) -> Engine:
    """Create a `transformers` engine that appends each batch's seconds to the inference log."""
    from explora.engines.transformers import TransformersEngine

    class TimedEngine(TransformersEngine):
        def generate(self, requests: Sequence[Request]) -> Iterator[ResultBatch]:
            start_time = time.perf_counter()
            for batch in super().generate(requests):
                with Path(os.environ[INFERENCE_LOG_VARIABLE]).open("a") as log_file:
                    print(time.perf_counter() - start_time, file=log_file)
                yield batch
                start_time = time.perf_counter()

    return TimedEngine(spec)


def _measure_commands(workspace: Path) -> Iterator[Measurement]:
    config_arguments = [str(DEMO_CONFIG_PATH), "--set", f"workspace={workspace}"]
    sql = "SELECT phase, avg(loss) FROM losses GROUP BY 1"
    for command, arguments, limit_seconds in [
        ("--help", [], 0.5),
        ("export", [*config_arguments, "--input", "ticket=My parcel is late"], 1),
        ("history", config_arguments, 1),
        ("sql", [sql, "--workspace", str(workspace)], 1),
    ]:
        seconds = _measure_median_seconds("-m", "explora", command, *arguments)
        description = f"`explora {command}`, against its limit"
        yield Measurement(description, seconds, limit_seconds, "s", max_ratio=1)


def _measure_median_seconds(*arguments: object) -> float:
    return statistics.median(run_python(*arguments).seconds for _ in range(3))
