"""EXPLORA (Purohit et al., 2024) and the paper's two ablations.

Comments give the line numbers and symbols of the paper's Algorithm 1.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from explora.search.base import (
    RankedSubset,
    Search,
    SearchProblem,
    Subset,
    SubsetExamplePair,
    sample_subsets,
)

POOL_SIZE = 40
TOP_SUBSET_COUNT = 10  # l
NEGATIVE_SAMPLE_COUNT = 5  # l'
MAX_ROUNDS = 10  # T
CONVERGENCE_TOLERANCE = 1e-6


class ExploraSearch(Search):
    """Algorithm 1: maintain the top subsets of a random pool under a linear loss model."""

    needs_example_embeddings = True

    def __init__(self, problem: SearchProblem) -> None:
        super().__init__(problem)
        self.pool = sample_subsets(problem.slots, POOL_SIZE, self.rng)  # line 1
        self.top_subsets = self.pool[:TOP_SUBSET_COUNT]  # line 2: U_0; the pool is in random order
        self.validation_indices = self.get_first_example_indices(problem.budget // len(self.pool))
        self.alpha = self.rng.standard_normal(len(problem.candidates))  # line 4

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield the top subsets and a negative sample, then refit and swap one subset."""
        previous_error = math.inf
        for _ in range(MAX_ROUNDS):  # line 5
            others = [subset for subset in self.pool if subset not in self.top_subsets]  # line 6
            negative_indices = self.rng.permutation(len(others))[:NEGATIVE_SAMPLE_COUNT]
            subsets = self.top_subsets + [others[index] for index in negative_indices]
            new_subsets = [subset for subset in subsets if not self.outcomes_by_subset[subset]]
            yield product(new_subsets, self.validation_indices)
            # The fit is exact, so its error is measurable only on subsets outside the last fit.
            error = self.compute_approximation_error(new_subsets)
            self.fit_loss_model(subsets)  # line 7
            if not others:
                break
            best = min(others, key=self.predict_loss)  # line 8
            worst = max(self.top_subsets, key=self.predict_loss)  # line 9
            if self.predict_loss(best) < self.predict_loss(worst):  # line 10
                self.top_subsets.remove(worst)  # line 11
                self.top_subsets.append(best)  # line 12
            if new_subsets:
                if abs(error - previous_error) < CONVERGENCE_TOLERANCE:
                    break
                previous_error = error
        # The last subset that was swapped in may not have been evaluated.
        yield product(self.top_subsets, self.validation_indices)

    def rank_subsets(self) -> list[RankedSubset]:
        """Rank U_T by measured validation loss (line 16)."""
        return self.rank_by_measured_loss(self.top_subsets)

    @cached_property
    def mean_similarities(self) -> NDArray[np.float64]:
        """For each candidate i, the mean of E_ij over the validation examples j."""
        candidates = _normalize_rows(self.problem.candidates.embeddings)
        examples = _normalize_rows(self.problem.examples.embeddings[: len(self.validation_indices)])
        return np.asarray(candidates @ examples.mean(axis=0))

    def predict_loss(self, subset: Subset) -> float:
        """Return the loss of `subset` under the linear model (Equation 5)."""
        return float(self.alpha[list(subset)] @ self.mean_similarities[list(subset)])

    def fit_loss_model(self, subsets: Sequence[Subset]) -> None:
        """Fit `alpha` for the exemplars in `subsets` by minimum-norm least squares (Equation 6)."""
        exemplars = sorted({exemplar for subset in subsets for exemplar in subset})
        membership = np.array([np.isin(exemplars, subset) for subset in subsets])
        features = membership * self.mean_similarities[exemplars]
        losses = [self.summarize_subset(subset).loss for subset in subsets]
        self.alpha[exemplars] = np.linalg.lstsq(features, losses)[0]

    def compute_approximation_error(self, subsets: Sequence[Subset]) -> float:
        """Return the mean squared error of `predict_loss` on `subsets`, or 0 if there are none."""
        squared_errors = [
            (self.summarize_subset(subset).loss - self.predict_loss(subset)) ** 2
            for subset in subsets
        ]
        return sum(squared_errors) / max(len(squared_errors), 1)


class ExhaustiveSearch(ExploraSearch):
    """The ablation that evaluates the whole pool and ranks it by measured loss."""

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield the whole pool in one round."""
        yield product(self.pool, self.validation_indices)
        self.top_subsets = sorted(
            self.evaluated_subsets, key=lambda subset: self.summarize_subset(subset).loss
        )[:TOP_SUBSET_COUNT]


class NoExplorationSearch(ExploraSearch):
    """The ablation that fits the loss model once, on the whole pool, and ranks by its output."""

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield the whole pool in one round."""
        yield product(self.pool, self.validation_indices)
        self.fit_loss_model(self.evaluated_subsets)
        self.top_subsets = sorted(self.evaluated_subsets, key=self.predict_loss)[:TOP_SUBSET_COUNT]

    def rank_subsets(self) -> list[RankedSubset]:
        """Rank the top subsets by predicted loss."""
        return [
            self.summarize_subset(subset)._replace(loss=self.predict_loss(subset))
            for subset in self.top_subsets
        ]


def _normalize_rows(vectors: NDArray[np.float32]) -> NDArray[np.float64]:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), dtype=np.float64)
