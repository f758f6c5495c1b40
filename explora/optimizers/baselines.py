"""Baseline optimizers that build one static prompt without measuring its accuracy.

Auto-CoT (Zhang et al., 2023) lets the model explain a central question of each cluster. Facility
location and graph cut greedily maximize a submodular function of embedding similarity. The others
take their exemplars at random or from the config.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from explora.config import Config
from explora.core.errors import OptimizerError
from explora.core.example import Example, Exemplars
from explora.experiment.preflight import check_exemplars_fit_context
from explora.optimizers.base import OptimizationResult, Optimizer, OptimizerContext
from explora.prompt.prompt import PromptSpec
from explora.prompt.strategies import InferenceStrategy, PlanAndSolve, Prediction, SingleCall
from explora.retrieval.embedding_backends import Vectors

MAX_QUESTION_WORDS = 60
MAX_REASONING_STEPS = 5
ZERO_SHOT_COT_STRATEGY = SingleCall(forces_reasoning=True)
SIMILARITY_BLOCK_ROWS = 1024
"""The number of rows of the similarity matrix that are in memory at once."""
# A line break or a sentence end. The number of a list item does not end a sentence.
_STEP_SEPARATOR = re.compile(r"\n|(?<=[^\d][.!?]) ")


def select_by_facility_location(vectors: Vectors, count: int) -> list[int]:
    """Greedily select `count` rows to maximize each row's similarity to its nearest selected."""
    selected: list[int] = []
    coverage = np.zeros(len(vectors), np.float32)
    for _ in range(count):
        blocks = (
            vectors[start : start + SIMILARITY_BLOCK_ROWS] @ vectors.T
            for start in range(0, len(vectors), SIMILARITY_BLOCK_ROWS)
        )
        gains = np.concatenate([np.maximum(block - coverage, 0).sum(axis=1) for block in blocks])
        gains[selected] = -np.inf
        selected.append(int(gains.argmax()))
        coverage = np.maximum(coverage, vectors @ vectors[selected[-1]])
    return selected


def select_by_graph_cut(vectors: Vectors, count: int) -> list[int]:
    """Greedily select `count` rows to maximize their total similarity to the unselected rows."""
    selected: list[int] = []
    gains = vectors @ vectors.sum(axis=0) - (vectors**2).sum(axis=1)
    for _ in range(count):
        selected.append(int(gains.argmax()))
        gains -= 2 * vectors @ vectors[selected[-1]]
        gains[selected] = -np.inf
    return selected


def _run_submodular_selection(
    select_rows: Callable[[Vectors, int], list[int]], context: OptimizerContext
) -> OptimizationResult:
    unpinned_indices = context.candidates.unpinned_indices
    selected = select_rows(context.sample_embeddings[unpinned_indices], context.unpinned_shot_count)
    prompt = context.build_prompt_with_pins(unpinned_indices[index] for index in selected)
    return OptimizationResult([prompt])


def _run_auto_cot(context: OptimizerContext) -> OptimizationResult:
    pins, rows = context.candidates.pinned_exemplars, context.candidates.sampled_rows
    queues = [
        _filter_short_questions([rows[index] for index in slot])
        for slot in context.slots[len(pins) :]
    ]
    _check_exemplars_fit(context, pins, ZERO_SHOT_COT_STRATEGY)
    exemplars = (*pins, *_generate_demonstrations(context, queues))
    _check_exemplars_fit(context, exemplars, ZERO_SHOT_COT_STRATEGY)
    return OptimizationResult([context.build_static_prompt(exemplars)])


def _filter_short_questions(rows: list[Example]) -> list[Example]:
    """Return the rows within `MAX_QUESTION_WORDS`, or if there are none, all by length."""
    short_rows = [row for row in rows if len(row.text.split()) <= MAX_QUESTION_WORDS]
    return short_rows or sorted(rows, key=lambda row: len(row.text.split()))


def _generate_demonstrations(
    context: OptimizerContext, queues: list[list[Example]]
) -> list[Example]:
    """Return the first question of each queue that the model answers in a few reasoning steps."""
    experiment, evaluator = context.experiment, context.model_roles.search_evaluator
    zero_shot_prompt = PromptSpec.from_exemplars(experiment.template, (), ZERO_SHOT_COT_STRATEGY)
    demonstrations: dict[int, Example] = {}
    remaining_budget, batch_size = context.budget, 1
    while pending := [cluster for cluster in range(len(queues)) if cluster not in demonstrations]:
        batch_size = min(batch_size, remaining_budget // len(pending))
        if not (batch_size and all(queues[cluster] for cluster in pending)):
            raise OptimizerError(
                f"auto-cot: in {len(pending)} clusters, no zero-shot response within "
                f"search.budget={context.search_config.budget} gave an answer after "
                f"1 to {MAX_REASONING_STEPS} reasoning steps"
            )
        batch = [(cluster, row) for cluster in pending for row in queues[cluster][:batch_size]]
        results = evaluator.predict([(zero_shot_prompt, row.inputs) for _, row in batch], "search")
        for (cluster, row), (_, result) in zip(batch, results, strict=True):
            queues[cluster].remove(row)
            if cluster in demonstrations or not isinstance(result, Prediction):
                continue
            if result.answer is None:
                continue
            rationale = result.generations[0].explanation
            if 0 < _count_reasoning_steps(rationale) <= MAX_REASONING_STEPS:
                demonstrations[cluster] = replace(
                    row,
                    answer=result.answer,
                    rationale=rationale,
                    rationale_model=experiment.config.model.name,
                )
        remaining_budget -= len(batch)
        batch_size *= 2  # one question per round would leave the engine nearly idle
    return [demonstrations[cluster] for cluster in range(len(queues))]


def _count_reasoning_steps(rationale: str) -> int:
    return sum(bool(step.strip()) for step in _STEP_SEPARATOR.split(rationale))


def _run_random(context: OptimizerContext) -> OptimizationResult:
    indices = context.rng.choice(
        context.candidates.unpinned_indices, context.unpinned_shot_count, replace=False
    )
    return OptimizationResult([context.build_prompt_with_pins(indices)])


def _run_manual(context: OptimizerContext) -> OptimizationResult:
    manual_ids = context.experiment.dataset.ids_by_setting["manual"]
    exemplars = context.candidates.find_exemplars(manual_ids) or ()
    other_pins = (pin for pin in context.candidates.pinned_exemplars if pin not in exemplars)
    return OptimizationResult([context.build_static_prompt((*other_pins, *exemplars))])


def _run_zero_shot(context: OptimizerContext) -> OptimizationResult:
    return OptimizationResult([context.build_prompt_with_pins([])])


def _run_plan_and_solve(context: OptimizerContext) -> OptimizationResult:
    _check_exemplars_fit(context, context.candidates.pinned_exemplars, PlanAndSolve())
    return _run_zero_shot(context)


def _check_exemplars_fit(
    context: OptimizerContext, exemplars: Exemplars, strategy: InferenceStrategy
) -> None:
    check_exemplars_fit_context(
        context.experiment, context.model_roles, exemplars, len(exemplars), strategy
    )


def _check_has_manual_exemplars(config: Config) -> str | None:
    if config.search.manual:
        return None
    return "manual needs search.manual, which is empty: list the exemplars' ids or input texts"


AUTO_COT = Optimizer(_run_auto_cot, ZERO_SHOT_COT_STRATEGY, uses_budget=True)
FACILITY_LOCATION = Optimizer(partial(_run_submodular_selection, select_by_facility_location))
GRAPH_CUT = Optimizer(partial(_run_submodular_selection, select_by_graph_cut))
RANDOM = Optimizer(_run_random)
MANUAL = Optimizer(
    _run_manual, config_checks=(_check_has_manual_exemplars,), is_config_defined=True
)
ZERO_SHOT = Optimizer(_run_zero_shot, is_config_defined=True)
PLAN_AND_SOLVE = Optimizer(_run_plan_and_solve, PlanAndSolve(), is_config_defined=True)
