"""Baseline subset searches: random search, successive halving and a proxy-ranked shortlist."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import numpy as np

from explora.search.base import (
    RankedSubset,
    Search,
    SearchProblem,
    Subset,
    SubsetExamplePair,
    sample_subsets,
)
from explora.search.surrogate import FloatArray

RANDOM_SUBSET_COUNT = 19
MAX_COMBINATIONS_PER_PROXY = 16
MIN_COMBINATIONS = 4
ONE_SHOT_BUDGET_FRACTION = 2 / 3  # the ratio at the paper's sizes
BEAM_WIDTH = 1024


class RandomSearch(Search):
    """A search that evaluates random subsets on the same examples, like DSPy's random search."""

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield one round that divides the budget evenly among the subsets."""
        subsets = sample_subsets(self.problem.slots, RANDOM_SUBSET_COUNT, self.rng)
        yield product(subsets, self.get_first_example_indices(self.problem.budget // len(subsets)))


class SuccessiveHalving(Search):
    """Paired successive halving, starting from about sqrt(`budget`) random subsets."""

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield the surviving subsets on more examples, and drop the worse half each round."""
        survivors = sample_subsets(self.problem.slots, math.isqrt(self.problem.budget), self.rng)
        example_count = 0
        round_count = max(math.ceil(math.log2(len(survivors))), 1)
        for remaining_rounds in range(round_count, 0, -1):
            example_count += max(self.remaining_budget // remaining_rounds // len(survivors), 1)
            yield product(survivors, self.get_first_example_indices(example_count))
            survivors.sort(key=lambda subset: self.summarize_subset(subset).loss)
            survivors = survivors[: math.ceil(len(survivors) / 2)]


class ProxyShortlistSearch(Search):
    """Ye and Durrett's (2023) explanation search: shortlist combinations, then evaluate them.

    A slot holds one exemplar's explanations, so a combination of explanations is a subset.
    `uses_one_shot_accuracy` enables the OSAcc proxy, and `log_likelihoods` the OSLL proxy: entry
    (i, j) is the mean log-probability of candidate j after candidate i, 0 on the diagonal, and
    minus infinity if unknown. With neither proxy this is the paper's naive strategy, and with both
    its ensemble.
    """

    def __init__(
        self,
        problem: SearchProblem,
        uses_one_shot_accuracy: bool,
        log_likelihoods: FloatArray | None,
    ) -> None:
        super().__init__(problem)
        self.uses_one_shot_accuracy = uses_one_shot_accuracy
        self.log_likelihoods = log_likelihoods

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield the one-shot evaluations if OSAcc is enabled, then the shortlist."""
        slots, proxy_scores = self.problem.slots, []
        if self.uses_one_shot_accuracy:
            one_shot_subsets = [(index,) for slot in slots if len(slot) > 1 for index in slot]
            one_shot_budget = int(ONE_SHOT_BUDGET_FRACTION * self.remaining_budget)
            examples = self.get_first_example_indices(one_shot_budget // len(one_shot_subsets))
            yield product(one_shot_subsets, examples)
            candidate_indices = range(len(self.problem.candidates))
            losses = [self.summarize_subset((index,)).loss for index in candidate_indices]
            proxy_scores.append(np.diag(1 - np.array(losses)))
        if self.log_likelihoods is not None:
            proxy_scores.append(self.log_likelihoods)
        self.shortlist = self._build_shortlist(proxy_scores)
        examples = self.get_first_example_indices(self.remaining_budget // len(self.shortlist))
        yield product(self.shortlist, examples)

    def rank_subsets(self) -> list[RankedSubset]:
        """Rank the shortlist by measured loss, breaking ties by proxy rank."""
        return sorted(map(self.summarize_subset, self.shortlist), key=lambda ranked: ranked.loss)

    def _build_shortlist(self, proxy_scores: Sequence[FloatArray]) -> list[Subset]:
        """Interleave the best combinations of each proxy, or sample if there is no proxy."""
        slots = self.problem.slots
        size = max(self.remaining_budget // len(self.problem.examples), MIN_COMBINATIONS)
        if not proxy_scores:
            return sample_subsets(slots, size, self.rng)
        rankings = [
            find_best_combinations(slots, scores, min(size, MAX_COMBINATIONS_PER_PROXY))
            for scores in proxy_scores
        ]
        interleaved = [
            ranking[rank]
            for rank in range(MAX_COMBINATIONS_PER_PROXY)
            for ranking in rankings
            if rank < len(ranking)
        ]
        return list(dict.fromkeys(interleaved))[:size]


def find_best_combinations(
    slots: Sequence[Sequence[int]], scores: FloatArray, count: int
) -> list[Subset]:
    """Beam-search the `count` subsets with the highest sum of `scores` over all ordered pairs."""
    beam: list[tuple[float, Subset]] = [(0.0, ())]
    pair_scores = scores + scores.T
    for slot in slots:
        extensions = [
            (
                total + scores[index, index] + pair_scores[index, list(prefix)].sum(),
                (*prefix, index),
            )
            for total, prefix in beam
            for index in slot
        ]
        beam = sorted(extensions, key=lambda entry: -entry[0])[:BEAM_WIDTH]
    return [combination for total, combination in beam[:count] if total > -np.inf]
