"""A test of whether the choice of exemplars affects accuracy enough to justify a search."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from explora.search.base import SearchProblem, SubsetOutcome, sample_subsets
from explora.search.surrogate import Posterior, PosteriorSamples, Prior

LOW_SENSITIVITY_STD = 0.04
"""Sensitivity is low below this standard deviation of accuracy between random subsets."""
MIN_LOW_SENSITIVITY_PROBABILITY = 0.7
PRIOR_STRENGTHS = (2.0, 1.0, 0.5, 0.25)
MIN_WEAKEST_PRIOR_WEIGHT = 0.1
MIN_SUBSETS = 5
MIN_OUTCOMES = 300
SAMPLE_COUNT = 64


def has_low_exemplar_sensitivity(problem: SearchProblem, outcomes: Sequence[SubsetOutcome]) -> bool:
    """Return whether `outcomes`, from any search, show that subsets are about equally accurate.

    The variance of measured accuracies is unsuitable: it is mostly noise, and a search favors
    similar, high-scoring subsets. Instead, the surrogate model is fitted under each of
    `PRIOR_STRENGTHS`, and its predictions for random subsets are weighted by marginal likelihood.
    """
    evaluated_subsets = {outcome.subset for outcome in outcomes}
    if len(evaluated_subsets) < MIN_SUBSETS or len(outcomes) < MIN_OUTCOMES:
        return False
    slots = [sorted(set(column)) for column in zip(*evaluated_subsets, strict=True)]
    rng = np.random.default_rng(problem.seed)
    random_subsets = sample_subsets(slots, SAMPLE_COUNT, rng)
    log_evidences, low_sensitivity_probabilities = [], []
    posterior = Posterior(Prior(problem, slots, PRIOR_STRENGTHS[0]), outcomes)
    for strength in PRIOR_STRENGTHS:
        prior = Prior(problem, slots, strength)
        for _ in range(2):  # the second fit refactorizes near the new mode
            posterior = Posterior(prior, outcomes, posterior)
        log_evidences.append(posterior.log_evidence)
        samples = PosteriorSamples(posterior, SAMPLE_COUNT, rng)
        accuracy_stds = samples.predict_accuracies(random_subsets).std(axis=1)
        low_sensitivity_probabilities.append(np.mean(accuracy_stds < LOW_SENSITIVITY_STD))
    prior_weights = softmax(log_evidences)
    # The second condition fails if exemplars clearly change the answers, whatever the accuracy.
    return bool(
        prior_weights @ low_sensitivity_probabilities > MIN_LOW_SENSITIVITY_PROBABILITY
        and prior_weights[-1] > MIN_WEAKEST_PRIOR_WEIGHT
    )
