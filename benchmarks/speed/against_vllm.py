"""Throughput of both local engines and of vLLM called directly, on the rounds of a real search.

The search runs once, on `transformers`. Its rounds are then replayed in one process for each
engine, in the environment that `make test-vllm` builds.
"""

import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from explora.evaluation.records import ExampleResult
from explora.optimizers import OPTIMIZERS, OptimizerContext
from explora.prompt.prompt import EvaluationItem

from speed.common import (
    REPOSITORY_ROOT,
    Measurement,
    load_public_config,
    measure_seconds,
    open_optimizer_context,
    run_python,
)

SEARCH_OVERRIDES = ["data.caps.candidates=300", "search.budget=200", "model.context_length=1024"]
VLLM_OVERRIDES = ["model.engine=vllm", "model.device=cpu", "model.options={enforce_eager: true}"]
VLLM_INTERPRETER = REPOSITORY_ROOT / ".venv-vllm" / "bin" / "python"
LOOPBACK_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
ROUNDS_FILE_NAME = "rounds"
SECONDS_FILE_NAME = "seconds"

Round = Sequence[EvaluationItem]


def run_benchmark(directory: Path) -> Iterator[Measurement]:
    """Yield each local engine's calls per second, with direct vLLM calls as the baseline."""
    rounds, transformers_seconds = _record_search(directory)
    (directory / ROUNDS_FILE_NAME).write_bytes(pickle.dumps(rounds))
    call_count = sum(map(len, rounds))

    os.environ.update(LOOPBACK_ENVIRONMENT | CPU_ENVIRONMENT, OMP_NUM_THREADS=str(os.cpu_count()))
    direct_rate = call_count / _replay_in_subprocess(directory, "direct")
    vllm_rate = call_count / _replay_in_subprocess(directory, "through-ray")
    del os.environ["OMP_NUM_THREADS"]

    for engine_name, rate, min_ratio in [
        ("transformers", call_count / transformers_seconds, 1),
        ("vllm", vllm_rate, 0.95),
    ]:
        description = f"`{engine_name}` through Ray and the store, against bare vLLM"
        yield Measurement(description, rate, direct_rate, "calls/s", min_ratio=min_ratio)


def _record_search(directory: Path) -> tuple[list[Round], float]:
    """Return the rounds of an `adaptive` search, and the seconds spent evaluating them."""
    rounds, durations = [], []
    config = load_public_config("sst5", directory, *SEARCH_OVERRIDES)
    with open_optimizer_context(config) as context:

        def record_round(items: Round) -> list[ExampleResult]:
            rounds.append(items)
            durations.append(measure_seconds(lambda: context.evaluate_round(items)))
            return context.evaluate_round(items)  # from the response cache

        context.evaluate_round(_build_warm_up_round(context))
        OPTIMIZERS["adaptive"].fit(replace(context, evaluate_round=record_round))
    return rounds, sum(durations)


def _replay_in_subprocess(directory: Path, mode: str) -> float:
    run_python("-m", __name__, directory, mode, interpreter=VLLM_INTERPRETER)
    return float((directory / SECONDS_FILE_NAME).read_text())


def _replay_rounds(directory: Path, mode: str) -> None:
    rounds = pickle.loads((directory / ROUNDS_FILE_NAME).read_bytes())
    config = load_public_config("sst5", directory, *SEARCH_OVERRIDES, *VLLM_OVERRIDES)
    with open_optimizer_context(config) as context:
        send_round = _create_direct_sender(context) if mode == "direct" else context.evaluate_round
        send_round(_build_warm_up_round(context))
        seconds = measure_seconds(lambda: list(map(send_round, rounds)))
    (directory / SECONDS_FILE_NAME).write_text(str(seconds))


def _create_direct_sender(context: OptimizerContext) -> Callable[[Round], object]:
    from vllm import LLM, SamplingParams

    from explora.engines.vllm import build_engine_arguments

    evaluator = context.model_roles.search_evaluator
    llm = LLM(**build_engine_arguments(evaluator.model.spec))
    sampling = evaluator.get_sampling_params(context.experiment.template)
    vllm_sampling = SamplingParams(
        max_tokens=sampling.max_tokens, temperature=0, stop=[*sampling.stop]
    )

    def send_round(items: Round) -> None:
        conversations = [
            evaluator.build_first_request(prompt, example.inputs).prompt
            for prompt, example in items
        ]
        llm.chat(conversations, vllm_sampling, use_tqdm=False)

    return send_round


def _build_warm_up_round(context: OptimizerContext) -> Round:
    return [(context.build_static_prompt(()), context.candidates.rows[0])]


if __name__ == "__main__":
    _replay_rounds(Path(sys.argv[1]), sys.argv[2])
