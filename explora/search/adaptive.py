"""The `adaptive` subset search: Thompson sampling on the surrogate model of `surrogate`.

Each round refits the model, selects the best subset under each of several posterior samples, and
evaluates those subsets on the most informative examples. The last rounds instead compare the best
subsets with each other, chosen by expected improvement.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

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
from explora.search.surrogate import FloatArray, Posterior, PosteriorSamples, Prior, normalize_label

MIN_SHORTLIST_SIZE = 20
FINAL_PHASE_ROUND_FRACTION = 0.25
FINAL_PHASE_SUBSET_FRACTION = 0.6
"""The final phase evaluates this fraction of the usual subsets, each on more examples."""
MAX_EXTRA_ROUNDS = 3
"""Extra rounds spend the calls that remain when subsets run out of examples."""
MIN_SUBSET_ROUND_CALLS = 16
MAX_SUBSETS_PER_ROUND = 24  # fitting the surrogate is cubic in the number of evaluated subsets
UNUSED_EXAMPLE_FRACTION = 0.5
"""The minimum fraction of a round's examples that no subset has been evaluated on."""
EXAMPLE_HALF_WEIGHT_CALLS = 10
"""An example's priority halves after this many calls, so that the search does not overfit it."""
LENGTH_PENALTY = 0.01
"""The accuracy that is subtracted for a subset of average length."""
MUTATION_COUNT = 128
MEAN_MUTATED_SLOTS = 1.5
ELITE_SUBSET_COUNT = 32
RANKING_BATCH_COUNT = 6  # posterior samples are drawn in batches to bound memory
POSTERIOR_SAMPLE_COUNT = 32
MAX_RANKED_SUBSETS = 10


class AdaptiveSearch(Search):
    """Thompson sampling over subsets, maximizing utility: accuracy minus a length penalty.

    Unless `skip_shortlist` is set, large slots are first reduced by `shortlist_slots`.
    """

    def __init__(self, problem: SearchProblem, skip_shortlist: bool = False) -> None:
        super().__init__(problem)
        self.slots = (
            list(map(list, problem.slots)) if skip_shortlist else shortlist_slots(problem, self.rng)
        )
        self._prior = Prior(problem, self.slots)
        self._posterior: Posterior | None = None
        self._unused_examples = _compute_stratified_order(self._prior.gold_labels)
        self._requested_examples: dict[Subset, set[int]] = defaultdict(set)
        self._elite_subsets: list[Subset] = []
        lengths = np.array(problem.candidates.lengths, dtype=float)
        mean_subset_length = sum(lengths[slot].mean() for slot in self.slots)
        self._length_penalties = LENGTH_PENALTY * lengths / max(mean_subset_length, 1)

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield roughly square blocks of subsets by examples.

        Subsets in a block are compared on shared examples, and their requests share prefixes.
        """
        final_round_count = round(FINAL_PHASE_ROUND_FRACTION * self.problem.round_count)
        for remaining_rounds in range(self.problem.round_count, -MAX_EXTRA_ROUNDS, -1):
            even_call_count = self.remaining_budget // max(remaining_rounds, 1)
            call_count = min(max(even_call_count, MIN_SUBSET_ROUND_CALLS), self.remaining_budget)
            if call_count <= 0:
                return
            min_subset_count = min(
                math.ceil(call_count / len(self.problem.examples)), MAX_SUBSETS_PER_ROUND
            )
            subset_count = min(
                max(round(math.sqrt(call_count)), min_subset_count), MAX_SUBSETS_PER_ROUND
            )
            if outcomes := self.outcomes:
                self._posterior = posterior = Posterior(self._prior, outcomes, self._posterior)
                samples = PosteriorSamples(posterior, subset_count, self.rng)
                subsets = self._select_subsets(samples)
                if not subsets:
                    return
                if remaining_rounds <= final_round_count:
                    finalist_count = max(
                        round(FINAL_PHASE_SUBSET_FRACTION * subset_count), min_subset_count
                    )
                    subsets = self._rank_by_expected_improvement(posterior)[:finalist_count]
                probabilities = samples.predict_probabilities(subsets)
                used_examples = _rank_examples_by_uncertainty(posterior, probabilities)
            else:
                subsets, used_examples = sample_subsets(self.slots, subset_count, self.rng), []
            yield self._assign_examples(
                subsets, used_examples, math.ceil(call_count / len(subsets))
            )

    def rank_subsets(self) -> list[RankedSubset]:
        """Rank the evaluated subsets by posterior mean utility, without altering the search."""
        if not (outcomes := self.outcomes):
            return []
        warm_start = Posterior(self._prior, outcomes, self._posterior)
        posterior = Posterior(self._prior, outcomes, warm_start)
        subsets = list(posterior.row_by_subset)
        rng = np.random.default_rng(self.problem.seed)  # `self.rng` must not advance
        accuracy_batches = [
            PosteriorSamples(posterior, POSTERIOR_SAMPLE_COUNT, rng).predict_accuracies(subsets)
            for _ in range(RANKING_BATCH_COUNT)
        ]
        losses = 1 - np.mean(accuracy_batches, axis=(0, 1))
        order = np.argsort(losses + self._compute_length_penalties(subsets), kind="stable")
        return [
            self.summarize_subset(subsets[index])._replace(loss=float(losses[index]))
            for index in order[:MAX_RANKED_SUBSETS]
        ]

    def _select_subsets(self, samples: PosteriorSamples) -> list[Subset]:
        """Return, for each posterior sample, its best distinct subset that has examples left."""
        random_subsets = sample_subsets(self.slots, MUTATION_COUNT // 2, self.rng)
        pool = list(dict.fromkeys(self._elite_subsets + random_subsets))
        utilities = self._predict_utilities(samples, pool)
        # There are too many subsets to enumerate, so each sample hill-climbs from its best one.
        step_count = 2 + len(self.slots) // 6  # each step changes one slot
        for _ in range(step_count):
            known_subsets = set(pool)
            parents = [pool[index] for index in utilities.argmax(axis=1)]
            mutants = self._mutate_subsets(parents)
            if new_subsets := [subset for subset in mutants if subset not in known_subsets]:
                pool += new_subsets
                utilities = np.hstack([utilities, self._predict_utilities(samples, new_subsets)])
        order = np.argsort(-utilities.mean(axis=0), kind="stable")
        self._elite_subsets = [pool[index] for index in order[:ELITE_SUBSET_COUNT]]

        is_available = self._compute_availability(pool)
        selected = []
        for sample_utilities in utilities[: is_available.sum()]:
            best_index = np.where(is_available, sample_utilities, -np.inf).argmax()
            is_available[best_index] = False
            selected.append(pool[best_index])
        self._elite_subsets += selected
        return selected

    def _rank_by_expected_improvement(self, posterior: Posterior) -> list[Subset]:
        """Return the best elite subset, then the others by expected improvement over it."""
        pool = list(dict.fromkeys(self._elite_subsets))
        samples = PosteriorSamples(posterior, 2 * POSTERIOR_SAMPLE_COUNT, self.rng)
        utilities = self._predict_utilities(samples, pool)
        best_index = utilities.mean(axis=0).argmax()
        improvements = np.maximum(utilities - utilities[:, [best_index]], 0).mean(axis=0)
        improvements[best_index] = np.inf
        is_available = self._compute_availability(pool)
        order = np.argsort(-improvements, kind="stable")
        return [pool[index] for index in order if is_available[index]]

    def _predict_utilities(
        self, samples: PosteriorSamples, subsets: Sequence[Subset]
    ) -> FloatArray:
        return samples.predict_accuracies(subsets) - self._compute_length_penalties(subsets)

    def _compute_length_penalties(self, subsets: Sequence[Subset]) -> FloatArray:
        return np.asarray(self._length_penalties[np.array(subsets)].sum(axis=1))

    def _compute_availability(self, subsets: Sequence[Subset]) -> NDArray[np.bool_]:
        """Return a mask of the subsets that are allowed and have an example left to evaluate."""
        # An example that the model rejected is neither unused nor in an outcome.
        usable_examples = set(self._unused_examples).union(*self.outcomes_by_subset.values())

        def has_examples_left(subset: Subset) -> bool:
            requested_examples = self._requested_examples.get(subset)
            return requested_examples is None or not usable_examples <= requested_examples

        return np.array(
            [has_examples_left(subset) and self.is_allowed(subset) for subset in subsets]
        )

    def _mutate_subsets(self, parents: Sequence[Subset]) -> list[Subset]:
        """Return distinct copies of `parents` with `MEAN_MUTATED_SLOTS` resampled on average."""
        copies = np.array(parents)[np.arange(MUTATION_COUNT) % len(parents)]
        replacements = [
            np.take(slot, self.rng.integers(len(slot), size=MUTATION_COUNT)) for slot in self.slots
        ]
        mutation_rate = MEAN_MUTATED_SLOTS / _count_variable_slots(self.slots)
        is_mutated = self.rng.random(copies.shape) < mutation_rate
        mutants = np.where(is_mutated, np.column_stack(replacements), copies)
        return list(dict.fromkeys(map(tuple, mutants.tolist())))

    def _assign_examples(
        self, subsets: Sequence[Subset], used_examples: list[int], examples_per_subset: int
    ) -> list[SubsetExamplePair]:
        """Pair each subset with unused examples, then with `used_examples` that are new to it."""
        min_reusable_count = min(
            len(set(used_examples) - self._requested_examples[subset]) for subset in subsets
        )
        unused_count = max(
            math.ceil(UNUSED_EXAMPLE_FRACTION * examples_per_subset),
            examples_per_subset - min_reusable_count,
        )
        examples = self._unused_examples[:unused_count] + used_examples
        del self._unused_examples[:unused_count]
        pairs = []
        for subset in subsets:
            requested_examples = self._requested_examples[subset]
            new_examples = (example for example in examples if example not in requested_examples)
            assigned_examples = list(islice(new_examples, examples_per_subset))
            requested_examples.update(assigned_examples)
            pairs += [(subset, example) for example in assigned_examples]
        return pairs


def shortlist_slots(problem: SearchProblem, rng: np.random.Generator) -> list[list[int]]:
    """Reduce the slots to about sqrt(`budget`) candidates in total, and at least two per slot.

    A budget cannot distinguish more. Candidates are drawn at random within a gold answer. Answers
    that the whole shortlist lacks come first, then those that the slot lacks, then those with the
    highest ratio of examples to shortlisted candidates.
    """
    total_size = max(math.sqrt(problem.budget), MIN_SHORTLIST_SIZE)
    slot_size = max(round(total_size / _count_variable_slots(problem.slots)), 2)
    answers = [normalize_label(answer) for answer in problem.candidates.answers]
    example_counts = Counter(map(normalize_label, problem.examples.answers))
    if 2 * len(example_counts) > len(problem.examples):
        example_counts.clear()  # answers are free-form, so showing one does not help to predict it

    shortlists = [list(slot) if len(slot) <= slot_size else [] for slot in problem.slots]
    shortlist_counts = Counter(answers[index] for shortlist in shortlists for index in shortlist)
    queues: list[list[int]] = [
        rng.permutation(slot).tolist() if len(slot) > slot_size else [] for slot in problem.slots
    ]
    for _ in range(slot_size):
        for shortlist, queue in zip(shortlists, queues, strict=True):
            if not queue:
                continue
            slot_counts = Counter(answers[index] for index in shortlist)
            priorities = [
                (
                    shortlist_counts[answer] == 0 and example_counts[answer] > 0,
                    -slot_counts[answer],
                    example_counts[answer] / (1 + shortlist_counts[answer]),
                )
                for answer in (answers[index] for index in queue)
            ]
            shortlist.append(queue.pop(priorities.index(max(priorities))))
            shortlist_counts[answers[shortlist[-1]]] += 1
    return shortlists


def _count_variable_slots(slots: Sequence[Sequence[int]]) -> int:
    """Count the slots with several candidates; at least 1, since the result is a divisor."""
    return max(sum(len(slot) > 1 for slot in slots), 1)


def _rank_examples_by_uncertainty(
    posterior: Posterior, probabilities: NDArray[np.float32]
) -> list[int]:
    """Order the evaluated examples by descending outcome variance, discounted by their use."""
    variances = (probabilities * (1 - probabilities)).mean(axis=(0, 1))
    priorities = variances / (1 + posterior.example_call_counts / EXAMPLE_HALF_WEIGHT_CALLS)
    order = np.argsort(-priorities, kind="stable")
    return [int(example) for example in posterior.example_indices[order]]


def _compute_stratified_order(labels: NDArray[np.intp]) -> list[int]:
    """Order the examples so that every contiguous range has each label in proportion."""
    quantiles = np.zeros(len(labels))
    for label, count in enumerate(np.bincount(labels).tolist()):
        quantiles[labels == label] = (np.arange(count) + 0.5) / max(count, 1)
    return [int(example) for example in np.argsort(quantiles, kind="stable")]
