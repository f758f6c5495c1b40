"""A Bayesian bandit that compares a few challenger subsets with the published one.

Most challengers are as accurate as the incumbent, and a few are much better. Each round therefore
evaluates the challengers with the highest expected improvement.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from explora.search.base import (
    RankedSubset,
    Search,
    SearchProblem,
    Subset,
    SubsetExamplePair,
    SubsetOutcome,
)

MAX_ROUNDS = 10
MIN_EXAMPLES_PER_ROUND = 4
"""The minimum number of examples per challenger in a round."""
GAIN_THRESHOLD = 0.045
"""The smallest accuracy gain over the incumbent that counts as an improvement."""
MIN_GAIN_PROBABILITY = 0.55
MIN_CHALLENGER_EXAMPLES = 20

_GAIN_GRID = np.linspace(-0.5, 0.5, 101)
_GAIN_PRIOR = sum(
    weight / std * np.exp(-0.5 * (_GAIN_GRID / std) ** 2)
    for weight, std in ((0.85, 0.02), (0.15, 0.12))
)
"""An unnormalized mixture of a narrow and a wide Gaussian, on `_GAIN_GRID`."""


class GainPosterior(NamedTuple):
    """A summary of the posterior of a challenger's accuracy gain over the incumbent."""

    mean_gain: float
    expected_improvement: float
    """The expected gain in excess of `GAIN_THRESHOLD`."""
    improvement_probability: float
    """The probability that the gain exceeds `GAIN_THRESHOLD`."""


def _compute_gain_posteriors(
    gains: Sequence[float], variances: Sequence[float]
) -> list[GainPosterior]:
    """Update `_GAIN_PRIOR` with each measured gain, taken as a Gaussian observation."""
    log_likelihoods = (
        -0.5 * np.subtract.outer(gains, _GAIN_GRID) ** 2 / np.array(variances)[:, None]
    )
    posteriors = _GAIN_PRIOR * np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    posteriors /= posteriors.sum(axis=1, keepdims=True)
    improvements = np.maximum(_GAIN_GRID - GAIN_THRESHOLD, 0)
    expectations = posteriors @ np.array([_GAIN_GRID, improvements, improvements > 0]).T
    return [GainPosterior(*row) for row in expectations.tolist()]


(_UNEVALUATED_POSTERIOR,) = _compute_gain_posteriors([0.0], [np.inf])
_ELIMINATION_THRESHOLD = _UNEVALUATED_POSTERIOR.expected_improvement / 4


class IncrementalSearch(Search):
    """A search that stops as soon as a challenger is likely to beat `incumbent`.

    `challengers` are ordered newest first. `previous_outcomes` come from earlier runs and do not
    count towards the budget.
    """

    def __init__(
        self,
        problem: SearchProblem,
        incumbent: Subset,
        challengers: Sequence[Subset],
        previous_outcomes: Sequence[SubsetOutcome],
    ) -> None:
        super().__init__(problem)
        self.incumbent = incumbent
        self.challengers = [subset for subset in dict.fromkeys(challengers) if subset != incumbent]
        self.tell(previous_outcomes)

    def tell(self, outcomes: Iterable[SubsetOutcome]) -> None:
        """Record `outcomes` and update `gain_posteriors`."""
        super().tell(outcomes)
        priors = dict.fromkeys(self.challengers, _UNEVALUATED_POSTERIOR)
        self.gain_posteriors = priors | self._estimate_gains()

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield paired evaluations of the incumbent and the most promising challengers."""
        example_count = len(self.problem.examples)
        for remaining_rounds in range(MAX_ROUNDS, 0, -1):
            if self.get_qualified_challengers():
                return
            call_count = -(-self.remaining_budget // remaining_rounds)  # rounded up
            challengers = [
                challenger
                for challenger in self.get_active_challengers()
                if len(self.outcomes_by_subset[challenger]) < example_count
            ][: max(call_count // MIN_EXAMPLES_PER_ROUND, 1)]
            # Examples that the incumbent has answered come first: they cost one call, not two.
            order = dict.fromkeys([*self.outcomes_by_subset[self.incumbent], *range(example_count)])
            pairs = []
            for challenger in challengers:
                outcomes = self.outcomes_by_subset[challenger]
                new_examples = (example for example in order if example not in outcomes)
                for example in islice(new_examples, max(call_count // len(challengers), 1)):
                    pairs += [(self.incumbent, example), (challenger, example)]
            yield [
                (subset, example)
                for subset, example in pairs
                if example not in self.outcomes_by_subset[subset]
            ]

    def rank_subsets(self) -> list[RankedSubset]:
        """Rank the incumbent and the evaluated challengers by posterior mean loss."""
        incumbent = self.summarize_subset(self.incumbent)
        challengers = [
            RankedSubset(challenger, incumbent.loss - posterior.mean_gain, len(outcomes))
            for challenger, posterior in self.gain_posteriors.items()
            if (outcomes := self.outcomes_by_subset[challenger])
        ]
        return sorted([incumbent, *challengers], key=lambda ranked: ranked.loss)

    def get_active_challengers(self) -> list[Subset]:
        """Return the challengers that are not eliminated, highest expected improvement first."""
        active = [
            challenger
            for challenger, posterior in self.gain_posteriors.items()
            if posterior.expected_improvement > _ELIMINATION_THRESHOLD
        ]
        return sorted(active, key=lambda subset: -self.gain_posteriors[subset].expected_improvement)

    def get_qualified_challengers(self) -> list[Subset]:
        """Return the challengers that justify the cost of a gate test, highest mean gain first."""
        min_example_count = min(MIN_CHALLENGER_EXAMPLES, len(self.problem.examples) // 2)
        qualified = [
            challenger
            for challenger, posterior in self.gain_posteriors.items()
            if posterior.improvement_probability > MIN_GAIN_PROBABILITY
            and len(self.outcomes_by_subset[challenger]) >= min_example_count
        ]
        return sorted(qualified, key=lambda subset: -self.gain_posteriors[subset].mean_gain)

    def _estimate_gains(self) -> dict[Subset, GainPosterior]:
        """Estimate gains with the incumbent's loss on the same example as a control variate."""
        incumbent_losses = {
            example: outcome.loss
            for example, outcome in self.outcomes_by_subset[self.incumbent].items()
        }
        challengers = [
            challenger
            for challenger in self.challengers
            if not incumbent_losses.keys().isdisjoint(self.outcomes_by_subset[challenger])
        ]
        if not challengers:
            return {}
        paired_losses = [
            (challenger_index, incumbent_losses[example], outcome.loss)
            for challenger_index, challenger in enumerate(challengers)
            for example, outcome in self.outcomes_by_subset[challenger].items()
            if example in incumbent_losses
        ]
        challenger_indices, controls, losses = map(np.array, zip(*paired_losses, strict=True))
        # Four pseudo-observations keep the first few outcomes from appearing noise-free.
        (control_variance, covariance), (_, loss_variance) = np.cov(
            np.r_[controls, 0, 0, 1, 1], np.r_[losses, 0, 1, 0, 1]
        )
        slope = float(np.clip(covariance / control_variance, 0, 1))
        residual_variance = loss_variance - 2 * slope * covariance + slope**2 * control_variance
        pair_counts = np.bincount(challenger_indices)
        mean_residuals = np.bincount(challenger_indices, losses - slope * controls) / pair_counts
        gains = (1 - slope) * np.mean(list(incumbent_losses.values())) - mean_residuals
        incumbent_variance = (1 - slope) ** 2 * control_variance / len(incumbent_losses)
        variances = residual_variance / pair_counts + incumbent_variance
        posteriors = _compute_gain_posteriors(gains.tolist(), variances.tolist())
        return dict(zip(challengers, posteriors, strict=True))
