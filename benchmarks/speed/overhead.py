"""Client-side time per call of the evaluator and of DSPy's `Evaluate`, on a mock server."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from explora.config import Config
from explora.config.loader import load_config
from explora.core.example import Example
from explora.optimizers import OptimizerContext

from speed.common import (
    Measurement,
    build_item_grid,
    measure_seconds,
    open_optimizer_context,
    sample_static_prompts,
    start_mock_server,
    write_synthetic_task,
)

PROMPT_COUNT = 8
EXAMPLE_COUNT = 250
MAX_RATIOS = {"new": 0.5, "cached": 0.1}
"""The target of each pass. The first pass fills the cache that the second reads."""


def run_benchmark(directory: Path) -> Iterator[Measurement]:
    """Yield the milliseconds per new call and per cached call."""
    with start_mock_server() as base_url:
        config = load_config(write_synthetic_task(directory, 3000, base_url))
        seconds = {cache_state: _time_evaluator(config) for cache_state in MAX_RATIOS}
        with open_optimizer_context(config) as context:
            dspy_seconds = _time_dspy_passes(context, base_url, directory / "dspy")
    call_count = PROMPT_COUNT * EXAMPLE_COUNT
    for cache_state, max_ratio in MAX_RATIOS.items():
        yield Measurement(
            f"A {cache_state} call, against DSPy",
            1000 * seconds[cache_state] / call_count,
            1000 * dspy_seconds[cache_state] / call_count,
            "ms",
            max_ratio=max_ratio,
        )


def _time_evaluator(config: Config) -> float:
    """Time one pass, including opening the response cache and writing to the store."""
    with open_optimizer_context(config) as context:
        examples = context.experiment.validation_examples[:EXAMPLE_COUNT]
        items = build_item_grid(context, PROMPT_COUNT, examples)

        def evaluate_and_flush() -> None:
            context.evaluate_round(items)
            context.model_roles.search_evaluator.recorder.journal.flush()

        return measure_seconds(evaluate_and_flush)


def _time_dspy_passes(
    context: OptimizerContext, base_url: str, cache_directory: Path
) -> dict[str, float]:
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", DSPY_CACHEDIR=str(cache_directory))
    import dspy  # reads the environment on import

    def convert_examples(examples: Sequence[Example]) -> list[dspy.Example]:
        return [
            dspy.Example(text=example.text, label=example.answer).with_inputs("text")
            for example in examples
        ]

    logging.getLogger("dspy").setLevel(logging.WARNING)
    model = dspy.LM("openai/instant", api_base=base_url, api_key="none", model_type="chat")
    dspy.configure(lm=model)
    programs = []
    for prompt in sample_static_prompts(context, PROMPT_COUNT):
        program = dspy.Predict("text -> label")
        program.demos = convert_examples(prompt.exemplars)
        programs.append(program)
    programs[0](text="warm-up")
    evaluate_program = dspy.Evaluate(
        devset=convert_examples(context.experiment.validation_examples[:EXAMPLE_COUNT]),
        metric=lambda example, prediction: example.label == prediction.label,
        num_threads=context.experiment.config.model.concurrency,
        max_errors=1,
    )
    return {
        cache_state: measure_seconds(lambda: list(map(evaluate_program, programs)))
        for cache_state in MAX_RATIOS
    }
