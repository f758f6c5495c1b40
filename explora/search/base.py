"""The ask-and-tell interface of subset searches, and the slots that subsets are drawn from.

A search sees only indices and losses. It makes no model call and stores nothing, so a run is
resumed by replaying the same outcomes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from explora.retrieval.embedding_backends import Vectors

KMEANS_ITERATION_COUNT = 25

Subset = tuple[int, ...]
"""Candidate indices in prompt order, one from each slot."""

SubsetExamplePair = tuple[Subset, int]
"""A subset and the index of a validation example. Evaluating a pair costs one model call."""


class SubsetOutcome(NamedTuple):
    """The loss and the parsed answer of one subset on one validation example."""

    subset: Subset
    example_index: int
    loss: float
    answer: str | None


class RankedSubset(NamedTuple):
    """A subset with its estimated loss and the number of examples that it was evaluated on."""

    subset: Subset
    loss: float
    example_count: int


@dataclass(frozen=True)
class RowFeatures:
    """The embeddings, gold answers and character counts of candidates or validation examples."""

    embeddings: NDArray[np.float32]
    answers: Sequence[str]
    lengths: Sequence[int]

    def __len__(self) -> int:
        return len(self.answers)


@dataclass(frozen=True)
class SearchProblem:
    """The task of choosing one candidate for each slot within `budget` model calls.

    `slots` are disjoint lists of candidate indices, and `examples` are in random order.
    """

    slots: Sequence[Sequence[int]]
    candidates: RowFeatures
    examples: RowFeatures
    budget: int
    seed: int = 0
    round_count: int = 12
    """The target number of rounds, for searches whose algorithm does not prescribe one."""


class Search:
    """The base class of pure, seeded ask-and-tell searches.

    A subclass implements `generate_rounds`. After each `yield`, `outcomes_by_subset` holds the
    outcomes of the yielded pairs, except those with an example or exemplar that the model rejects.
    """

    needs_example_embeddings = False
    """Whether the search reads `problem.examples.embeddings`."""

    def __init__(self, problem: SearchProblem) -> None:
        self.problem = problem
        self.rng = np.random.default_rng(problem.seed)
        self.outcomes_by_subset: dict[Subset, dict[int, SubsetOutcome]] = defaultdict(dict)
        self._requested_pairs: set[SubsetExamplePair] = set()
        self._excluded_candidates: set[int] = set()
        self._rounds = self.generate_rounds()

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield each round's pairs; `ask` removes duplicates and enforces the budget."""
        raise NotImplementedError

    def rank_subsets(self) -> list[RankedSubset]:
        """Return subsets from best to worst; by default, as `rank_by_measured_loss` does."""
        return self.rank_by_measured_loss(self.evaluated_subsets)

    def ask(self) -> list[SubsetExamplePair]:
        """Return the next round's new pairs within the budget, or [] when the search is over."""
        for round_pairs in self._rounds:
            new_pairs = [
                pair
                for pair in dict.fromkeys(round_pairs)
                if pair not in self._requested_pairs and self.is_allowed(pair[0])
            ]
            if pairs := new_pairs[: self.remaining_budget]:
                self._requested_pairs.update(pairs)
                return pairs
        return []

    def tell(self, outcomes: Iterable[SubsetOutcome]) -> None:
        """Record `outcomes`, which may omit pairs that `ask` returned."""
        for outcome in outcomes:
            self.outcomes_by_subset[outcome.subset][outcome.example_index] = outcome

    def exclude_candidates(self, candidate_indices: Iterable[int]) -> None:
        """Stop requesting subsets with these candidates, and refund their unanswered pairs."""
        self._excluded_candidates.update(candidate_indices)
        self._requested_pairs = {
            (subset, example_index)
            for subset, example_index in self._requested_pairs
            if self.is_allowed(subset) or example_index in self.outcomes_by_subset[subset]
        }

    def is_allowed(self, subset: Subset) -> bool:
        """Return whether `subset` contains no excluded candidate."""
        return self._excluded_candidates.isdisjoint(subset)

    def run(
        self, evaluate: Callable[[list[SubsetExamplePair]], Iterable[SubsetOutcome]]
    ) -> list[RankedSubset]:
        """Call `evaluate` on every round, and return the final ranking."""
        while pairs := self.ask():
            self.tell(evaluate(pairs))
        return self.rank_subsets()

    @property
    def remaining_budget(self) -> int:
        return self.problem.budget - len(self._requested_pairs)

    @property
    def evaluated_subsets(self) -> list[Subset]:
        return [subset for subset, outcomes in self.outcomes_by_subset.items() if outcomes]

    @property
    def outcomes(self) -> list[SubsetOutcome]:
        return [
            outcome
            for outcomes in self.outcomes_by_subset.values()
            for outcome in outcomes.values()
        ]

    def summarize_subset(self, subset: Subset) -> RankedSubset:
        """Return `subset` with its mean measured loss, which is 1 if it has no outcomes."""
        losses = [outcome.loss for outcome in self.outcomes_by_subset[subset].values()]
        return RankedSubset(subset, sum(losses) / len(losses) if losses else 1.0, len(losses))

    def rank_by_measured_loss(self, subsets: Iterable[Subset]) -> list[RankedSubset]:
        """Sort `subsets` by descending example count, then by ascending mean loss."""
        summaries = map(self.summarize_subset, subsets)
        return sorted(summaries, key=lambda ranked: (-ranked.example_count, ranked.loss))

    def get_first_example_indices(self, count: int) -> range:
        """Return the first `count` example indices: at least one, and at most all."""
        return range(min(max(count, 1), len(self.problem.examples)))


def cluster_embeddings(embeddings: Vectors, cluster_count: int, seed: int) -> list[list[int]]:
    """Return `cluster_count` non-empty k-means clusters of row indices, most central row first."""
    import faiss

    if cluster_count == 0:
        return []
    kmeans = faiss.Kmeans(
        embeddings.shape[1],
        cluster_count,
        niter=KMEANS_ITERATION_COUNT,
        seed=seed % 2**31,
        min_points_per_centroid=1,
    )
    kmeans.train(embeddings)
    distances, assignments = (matrix[:, 0] for matrix in kmeans.index.search(embeddings, 1))
    order = np.argsort(distances, kind="stable")
    clusters: list[list[int]] = [
        order[assignments[order] == cluster_index].tolist()
        for cluster_index in range(cluster_count)
    ]
    for cluster in clusters:
        if not cluster:
            largest_cluster = max(clusters, key=len)
            midpoint = len(largest_cluster) // 2
            cluster.extend(largest_cluster[midpoint:])
            del largest_cluster[midpoint:]
    return clusters


def build_slots(clusters: Sequence[Sequence[int]], pinned: Sequence[int]) -> list[list[int]]:
    """Return one single-candidate slot for each index in `pinned`, then one for each cluster."""
    return [[pin] for pin in pinned] + [list(cluster) for cluster in clusters]


def sample_subsets(
    slots: Sequence[Sequence[int]], count: int, rng: np.random.Generator
) -> list[Subset]:
    """Draw up to `count` distinct subsets, each with one uniformly drawn candidate per slot."""
    count = min(count, math.prod(map(len, slots)))
    subsets: dict[Subset, None] = {}
    while len(subsets) < count:
        columns = [np.asarray(slot)[rng.integers(len(slot), size=count)] for slot in slots]
        subsets.update(dict.fromkeys(map(tuple, np.column_stack(columns).tolist())))
    return list(subsets)[:count]
