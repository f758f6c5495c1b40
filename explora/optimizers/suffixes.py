"""The `search.method` suffixes that change how a prompt answers: `+sc`, `+reject`, `+cascade`."""

from dataclasses import replace

import numpy as np

from explora.config import Config
from explora.core.errors import InputError
from explora.optimizers.base import (
    OptimizationResult,
    Optimizer,
    OptimizerContext,
    check_retrieval_allowed,
)
from explora.prompt.prompt import PromptSpec
from explora.prompt.strategies import RejectionSampling, SelfConsistency, get_first_request_template
from explora.prompt.template import PromptTemplate
from explora.retrieval.hybrid_selector import HybridSelector
from explora.retrieval.selectors import CascadeSelector

CASCADE_BUDGET_FRACTION = 0.25
"""The fraction of `search.budget` that tunes the confidence threshold."""
MODEL_QUERY_FRACTIONS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
"""The fractions of queries that a cascade may send to the model."""
MAX_CONFIDENCE_THRESHOLD = 0.99
MODEL_CALL_PENALTY = 0.02
"""The accuracy gain that justifies sending every query to the model."""


def with_self_consistency(optimizer: Optimizer, config: Config) -> Optimizer:
    """Return `optimizer` with prompts that take the majority of `search.samples` responses."""
    strategy = SelfConsistency(
        optimizer.inference_strategy, config.search.samples, config.search.sample_temperature
    )
    return replace(optimizer, inference_strategy=strategy)


def with_rejection_sampling(optimizer: Optimizer, config: Config) -> Optimizer:
    """Return `optimizer` with prompts that resample until the explanation is factual."""

    def check_has_explanation(config: Config) -> str | None:
        template = PromptTemplate("", config.task.inputs, explanation=config.task.explanation)
        if get_first_request_template(optimizer.inference_strategy, template).has_explanation:
            return None
        return (
            f"+reject scores explanations, but task.explanation is {config.task.explanation}: "
            "set task.explanation to before or after"
        )

    strategy = RejectionSampling(
        optimizer.inference_strategy,
        config.search.samples,
        config.search.sample_temperature,
        config.search.min_factuality,
    )
    config_checks = (*optimizer.config_checks, check_has_explanation)
    return replace(optimizer, inference_strategy=strategy, config_checks=config_checks)


def with_cascade(optimizer: Optimizer) -> Optimizer:
    """Return `optimizer` with prompts that call the model only if the classifier is uncertain.

    The returned optimizer raises `InputError` for a task without labels.
    """

    def optimize_prompt(context: OptimizerContext) -> OptimizationResult:
        if not context.experiment.template.labels:
            raise InputError("+cascade needs task.labels, but the answers are not a closed set")
        base_context = replace(context, budget_fraction=1 - CASCADE_BUDGET_FRACTION)
        result = optimizer.fit(base_context)
        if not result.prompts:
            return result
        tuning_budget = max(context.budget - base_context.budget, 1)
        threshold = _tune_confidence_threshold(base_context, result.prompts[0], tuning_budget)
        return replace(
            result,
            prompts=[_add_cascade(base_context, prompt, threshold) for prompt in result.prompts],
            classifier_baseline=base_context.classifier_baseline,
        )

    return replace(
        optimizer,
        optimize=optimize_prompt,
        config_checks=(*optimizer.config_checks, check_retrieval_allowed),
        uses_budget=True,
        uses_cascade=True,
    )


def _tune_confidence_threshold(
    context: OptimizerContext, prompt: PromptSpec, max_calls: int
) -> float:
    """Return the threshold that maximizes accuracy minus the penalty on model calls."""
    rows = context.experiment.validation_examples
    lookups = context.exemplar_index.look_up_queries([row.inputs for row in rows], rows)
    confidences = np.array(
        [0 if lookup.probabilities is None else lookup.probabilities.max() for lookup in lookups]
    )
    order = np.argsort(confidences, kind="stable")
    ranks = _sample_ranks(len(rows), max(max_calls // prompt.strategy.max_calls, 1))
    sampled_rows = [rows[index] for index in order[ranks]]
    classifier = context.classifier_baseline
    assert classifier
    results = context.evaluate_round(
        [(candidate, row) for candidate in (prompt, classifier) for row in sampled_rows]
    )
    losses = {(result.prompt, result.example): result.loss for result in results}
    gains = [
        losses.get((classifier, row), 0) - losses.get((prompt, row), 0) for row in sampled_rows
    ]
    # Each sampled row represents the rows up to the next sampled rank.
    cumulative_gains = np.repeat(gains, np.diff([*ranks, len(rows)])).cumsum() / len(rows)

    def get_last_rank(fraction: float) -> int:
        return max(round(fraction * len(rows)) - 1, 0)

    def compute_utility(fraction: float) -> float:
        return float(cumulative_gains[get_last_rank(fraction)] - MODEL_CALL_PENALTY * fraction)

    best_fraction = max(MODEL_QUERY_FRACTIONS, key=compute_utility)
    if best_fraction == 1:
        return 1.0
    confidence = float(confidences[order[get_last_rank(best_fraction)]])
    return min(round(confidence, 4), MAX_CONFIDENCE_THRESHOLD)


def _sample_ranks(row_count: int, sample_count: int) -> np.ndarray:
    """Space ranks quadratically: the model is likeliest to help where confidence is lowest."""
    if sample_count >= row_count:
        return np.arange(row_count)
    quantiles = np.linspace(0, 1, sample_count, endpoint=False) ** 2
    return np.unique((quantiles * row_count).astype(int))


def _add_cascade(context: OptimizerContext, prompt: PromptSpec, threshold: float) -> PromptSpec:
    *leading_selectors, last_selector = prompt.selectors
    if isinstance(last_selector, CascadeSelector):
        cascade = last_selector.with_confidence_threshold(threshold)
        return replace(prompt, selectors=(*leading_selectors, cascade))
    classifier = HybridSelector(context.exemplar_index, "guided", 0, confidence_threshold=threshold)
    return replace(prompt, selectors=(*prompt.selectors, classifier))
