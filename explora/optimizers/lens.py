"""LENS (Li and Qiu, 2023): filter rows by their one-shot gain, then beam-search subsets.

A row's gain on an example is how much it raises the probability of the gold answer over zero-shot.
The budget is split evenly between the two stages, and the paper's sizes are scaled down to fit it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

import numpy as np

from explora.config import Config
from explora.config.model import LOGPROBS_REQUIRED_MESSAGE
from explora.optimizers.base import OptimizationResult, Optimizer, OptimizerContext
from explora.optimizers.subset_search import SubsetSpace, build_row_features
from explora.search import Search, SearchProblem, Subset, SubsetExamplePair
from explora.search.surrogate import FloatArray

INITIAL_SCORE_SET_SIZE = 2
BEAM_WIDTH = 8
ROUND_COUNT = 10
SUBSTITUTION_COUNT = 6
SHUFFLE_COUNT = 2
MIN_EXAMPLES = 10


def filter_rows(
    row_indices: list[int],
    compute_gains: Callable[[Sequence[int], range], FloatArray],
    keep_count: int,
    budget: int,
    example_count: int,
) -> tuple[list[int], FloatArray]:
    """Repeatedly halve the rows and double the score set, down to `keep_count` rows.

    Start from as many of `row_indices` as `budget` allows. Return the remaining rows and their
    gain vectors, with one column per scored example.
    """

    def iter_stages(row_count: int) -> Iterator[tuple[int, range]]:
        start, end = 0, min(INITIAL_SCORE_SET_SIZE, example_count)
        yield row_count, range(start, end)
        while row_count > keep_count and end < example_count:
            row_count = max(row_count // 2, keep_count)
            start, end = end, min(2 * end, example_count)
            yield row_count, range(start, end)

    def count_calls(initial_count: int) -> int:
        # Each example is also scored zero-shot.
        return sum((count + 1) * len(examples) for count, examples in iter_stages(initial_count))

    feasible_counts = [
        count for count in range(keep_count, len(row_indices) + 1) if count_calls(count) <= budget
    ]
    if not feasible_counts:
        return row_indices[:keep_count], np.zeros((keep_count, 1))
    gain_vectors = np.zeros((len(row_indices), 0))
    for row_count, examples in iter_stages(max(feasible_counts)):
        best_indices = np.argsort(-gain_vectors.sum(axis=1), kind="stable")[:row_count]
        row_indices = [row_indices[index] for index in best_indices]
        gain_vectors = np.hstack([gain_vectors[best_indices], compute_gains(row_indices, examples)])
    return row_indices, gain_vectors


class LensBeamSearch(Search):
    """A diversity-guided beam search for `shot_count` unpinned exemplars and their order.

    `gain_vectors` describe the first candidates of `problem`; the remaining ones are pinned.
    """

    def __init__(self, problem: SearchProblem, gain_vectors: FloatArray, shot_count: int) -> None:
        super().__init__(problem)
        norms = np.linalg.norm(gain_vectors, axis=1, keepdims=True)
        unit_vectors = gain_vectors / np.maximum(norms, 1e-12)
        self._mean_gains = gain_vectors.mean(axis=1)
        self._similarities = unit_vectors @ unit_vectors.T
        self._shot_count = shot_count
        self._pins = tuple(range(len(gain_vectors), len(problem.candidates)))

    def generate_rounds(self) -> Iterator[Iterable[SubsetExamplePair]]:
        """Yield the initial beam, then in each round the children of the best subsets."""
        child_count = SUBSTITUTION_COUNT + SHUFFLE_COUNT
        paper_subset_count = BEAM_WIDTH * (1 + ROUND_COUNT * child_count)
        example_count = max(self.problem.budget // paper_subset_count, MIN_EXAMPLES)
        examples = self.get_first_example_indices(example_count)
        budget_ratio = self.problem.budget / len(examples) / paper_subset_count
        beam_width = min(max(round(BEAM_WIDTH * math.sqrt(budget_ratio)), 1), BEAM_WIDTH)
        subsets = [self._sample_initial_subset() for _ in range(beam_width)]
        for _ in range(ROUND_COUNT + 1):
            yield product(subsets, examples)
            beam = [ranked.subset[len(self._pins) :] for ranked in self.rank_subsets()[:beam_width]]
            subsets = [
                self._pins + child for parent in beam for child in self._generate_children(parent)
            ]

    def find_best_addition(self, selected: Sequence[int], excluded: Sequence[int]) -> int:
        """Return the row not `excluded` with the highest gain minus similarity to `selected`."""
        scores = self._mean_gains - self._similarities[:, list(selected)].sum(axis=1)
        scores[list(excluded)] = -np.inf
        return int(scores.argmax())

    def _sample_initial_subset(self) -> Subset:
        selected = [int(self.rng.integers(len(self._mean_gains)))] if self._shot_count else []
        while len(selected) < self._shot_count:
            selected.append(self.find_best_addition(selected, selected))
        return (*self._pins, *selected)

    def _generate_children(self, parent: Subset) -> Iterator[Subset]:
        if 0 < self._shot_count < len(self._mean_gains):
            for _ in range(SUBSTITUTION_COUNT):
                position = int(self.rng.integers(self._shot_count))
                prefix, suffix = parent[:position], parent[position + 1 :]
                yield (*prefix, self.find_best_addition([*prefix, *suffix], parent), *suffix)
        for _ in range(SHUFFLE_COUNT):
            yield tuple(self.rng.permutation(parent).tolist())


def _run_lens(context: OptimizerContext) -> OptimizationResult:
    template, evaluator = context.experiment.template, context.model_roles.search_evaluator
    rows, examples = context.candidates.sampled_rows, context.experiment.search_examples
    stage_budget = context.budget // 2

    def compute_gains(row_indices: Sequence[int], example_indices: range) -> FloatArray:
        subsets = [(), *((rows[index],) for index in row_indices)]
        pairs = [(subset, examples[index]) for subset in subsets for index in example_indices]
        completions = evaluator.score_solutions(template, pairs, include_explanations=False)
        logprobs = [completion.logprob or 0 for completion in completions]
        probabilities = np.exp(logprobs).reshape(len(subsets), -1)
        return np.asarray(probabilities[1:] - probabilities[0])

    shuffled_indices = context.rng.permutation(context.candidates.unpinned_indices).tolist()
    keep_count = min(2 * context.unpinned_shot_count, len(shuffled_indices))
    kept_indices, gain_vectors = filter_rows(
        shuffled_indices, compute_gains, keep_count, stage_budget, len(examples)
    )
    candidates = [*(rows[index] for index in kept_indices), *context.candidates.pinned_exemplars]
    problem = SearchProblem(
        slots=[],
        candidates=build_row_features(candidates, evaluator.scorer),
        examples=build_row_features(examples, evaluator.scorer),
        budget=max(stage_budget, 1),
        seed=context.search_config.seed,
    )
    search = LensBeamSearch(problem, gain_vectors, context.unpinned_shot_count)
    space = SubsetSpace(template, candidates, examples)
    example_results = space.run_search(search, context.evaluate_round)
    ranking = space.build_ranked_prompts(search.rank_subsets())
    return OptimizationResult([ranked.prompt for ranked in ranking], ranking, example_results)


def _check_text_scoring_supported(config: Config) -> str | None:
    if config.model.capabilities.supports_text_scoring:
        return None
    return f"lens {LOGPROBS_REQUIRED_MESSAGE}"


LENS = Optimizer(
    _run_lens,
    config_checks=(_check_text_scoring_supported,),
    uses_budget=True,
    returns_ranking=True,
)
