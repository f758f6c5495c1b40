"""The part of `auto` that tests whether self-consistency is worth its additional calls."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from explora.config import SearchConfig
from explora.evaluation.records import ExampleResult
from explora.optimizers.auto.candidate_pool import CandidatePool
from explora.optimizers.base import OptimizerContext
from explora.prompt.prompt import PromptSpec
from explora.prompt.strategies import SelfConsistency, SingleCall
from explora.search.structure_bandit import COST_DOUBLING_PENALTY

VOTE_BUDGET_FRACTION = 0.2
DEFAULT_SAMPLE_COUNT = 5
"""The maximum number of samples in a vote, unless the config sets `search.samples`."""
MIN_VOTE_EXAMPLES = 16
BATCH_SIZE = 8


def build_vote_strategy(search_config: SearchConfig) -> SelfConsistency:
    """Return the strategy that `auto` compares with a single call."""
    is_configured = search_config.has_explicit_value("samples")
    sample_count = search_config.samples if is_configured else DEFAULT_SAMPLE_COUNT
    return SelfConsistency(SingleCall(), sample_count, search_config.sample_temperature)


def is_vote_allowed(search_config: SearchConfig, incumbent_prompt: PromptSpec | None) -> bool:
    """Return whether the budget can test a vote, and the application can be expected to run one.

    As with retrieval, an application that sends one request keeps working unless `search.shape` is
    `any`.
    """
    sample_count = build_vote_strategy(search_config).sample_count
    max_calls = VOTE_BUDGET_FRACTION * search_config.budget
    if "+" in search_config.method or not 1 < sample_count <= max_calls / MIN_VOTE_EXAMPLES:
        return False
    if search_config.shape is None:
        return incumbent_prompt is None or incumbent_prompt.strategy.max_calls > 1
    return search_config.shape == "any"


def compute_vote_budget(context: OptimizerContext, pool: CandidatePool) -> int:
    """Return the calls to reserve for `select_strategy`: 0 unless the best prompt reasons."""
    ranking = pool.rank_prompts()
    if not (ranking and _can_vote(context, ranking[0].prompt)):
        return 0
    return min(int(VOTE_BUDGET_FRACTION * context.budget), pool.remaining_budget)


def select_strategy(
    context: OptimizerContext, pool: CandidatePool, prompt: PromptSpec
) -> PromptSpec:
    """Return `prompt` with a majority vote if its gain exceeds its cost penalty, or else `prompt`.

    The vote must beat both `prompt`, which is a noisy comparison on few rows, and the mean of its
    own samples, which is a precise one. This may use all of `pool.remaining_budget`.
    """
    if not _can_vote(context, prompt):
        return prompt
    strategy = build_vote_strategy(context.search_config)
    vote_prompt = replace(prompt, strategy=strategy)
    single_losses = {result.example: result.loss for result in pool.get_results(prompt)}
    rows = list(single_losses)
    results: list[ExampleResult] = []
    while batch := rows[
        : min(max(len(results), BATCH_SIZE), pool.remaining_budget // strategy.max_calls)
    ]:
        rows = rows[len(batch) :]
        batch_results = context.evaluate_round([(vote_prompt, row) for row in batch])
        pool.remaining_budget -= sum(len(result.generations) for result in batch_results)
        pool.remaining_budget -= strategy.max_calls * (len(batch) - len(batch_results))
        results += batch_results
        if all(len({sample.answer for sample in row.generations}) == 1 for row in results):
            return prompt  # the samples always agree, so a vote changes nothing
    if len(results) < MIN_VOTE_EXAMPLES:
        return prompt

    penalty = COST_DOUBLING_PENALTY * math.log2(fmean(len(row.generations) for row in results))
    single_gains = [single_losses[result.example] - result.loss for result in results]
    sample_gains = [_compute_sample_loss(context, result) - result.loss for result in results]
    # Only a clear loss against `prompt` counts, since it was selected for its scores on these rows.
    has_net_gain = (
        fmean(sample_gains) - _compute_standard_error(sample_gains) > penalty
        and fmean(single_gains) + _compute_standard_error(single_gains) / 2 > penalty
    )
    return vote_prompt if has_net_gain else prompt


def _can_vote(context: OptimizerContext, prompt: PromptSpec) -> bool:
    """Judged answers are free text, of which no two samples agree."""
    return (
        context.experiment.can_search_reasoning
        and prompt.template.has_reasoning
        and not prompt.template.answer_format.requires_rubric
        and is_vote_allowed(context.search_config, context.incumbent_prompt)
    )


def _compute_sample_loss(context: OptimizerContext, result: ExampleResult) -> float:
    scorer = context.model_roles.search_evaluator.scorer
    return fmean(
        scorer.compute_losses([(sample.answer, result.example) for sample in result.generations])
    )


def _compute_standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values))
