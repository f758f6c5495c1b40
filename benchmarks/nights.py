"""Simulate the incremental search and the gate over scheduled runs that each add candidates.

Every prompt is 60% accurate, except those that contain the one planted exemplar.
"""

import argparse
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from explora.optimizers.incremental import INCREMENTAL_BUDGET_FRACTION
from explora.promotion.gate import compute_alpha, run_sequential_test
from explora.search import RowFeatures, SearchProblem, Subset, SubsetExamplePair, SubsetOutcome
from explora.search.incremental import IncrementalSearch

BASE_ACCURACY = 0.6
PLANTED_GAIN = 0.15
SEARCH_BUDGET = 800
VALIDATION_SIZE = 1000
GATE_SIZE = 400
SHOTS = 5
INITIAL_OUTCOME_COUNT = 60


@dataclass
class SimulationResult:
    """Totals over the runs of one simulation."""

    promotion_count: int = 0
    gate_test_count: int = 0
    is_planted_exemplar_promoted: bool = False


def simulate_runs(
    seed: int, run_count: int, candidates_per_run: int, correlation: float, plant_exemplar: bool
) -> SimulationResult:
    """Simulate `run_count` runs, the first of which adds the planted exemplar, if any.

    `correlation` is the fraction of an outcome's variance that all prompts have in common.
    """
    rng = np.random.default_rng(seed)
    difficulty = np.sqrt(correlation) * rng.standard_normal(VALIDATION_SIZE + GATE_SIZE)
    planted_exemplar = SHOTS + int(rng.integers(candidates_per_run)) if plant_exemplar else None

    @cache
    def sample_losses(subset: Subset) -> NDArray[np.float64]:
        noise = np.sqrt(1 - correlation) * rng.standard_normal(VALIDATION_SIZE + GATE_SIZE)
        threshold = ndtri(BASE_ACCURACY + PLANTED_GAIN * (planted_exemplar in subset))
        return np.asarray(difficulty + noise > threshold, dtype=float)

    def evaluate_pairs(pairs: list[SubsetExamplePair]) -> list[SubsetOutcome]:
        return [
            SubsetOutcome(subset, example_index, float(sample_losses(subset)[example_index]), None)
            for subset, example_index in pairs
        ]

    problem = _build_search_problem()
    incumbent: Subset = tuple(range(SHOTS))
    outcomes = evaluate_pairs([(incumbent, index) for index in range(INITIAL_OUTCOME_COUNT)])
    pending_candidates: list[int] = []
    rejected_subsets: list[Subset] = []
    result = SimulationResult()
    for run_index in range(run_count):
        start = SHOTS + run_index * candidates_per_run
        candidate_by_subset = {
            _substitute_candidate(incumbent, candidate): candidate
            for candidate in [*range(start, start + candidates_per_run), *pending_candidates]
        }
        challengers = [subset for subset in candidate_by_subset if subset not in rejected_subsets]
        search = IncrementalSearch(problem, incumbent, challengers, outcomes)
        search.run(evaluate_pairs)
        active_subsets = set(search.get_active_challengers())
        pending_candidates = [
            candidate
            for subset, candidate in candidate_by_subset.items()
            if subset in active_subsets
        ]
        if qualified_challengers := search.get_qualified_challengers():
            challenger = qualified_challengers[0]
            result.gate_test_count += 1
            gains = (sample_losses(incumbent) - sample_losses(challenger))[VALIDATION_SIZE:, None]
            alpha = compute_alpha(len(rejected_subsets))
            if run_sequential_test(gains.tolist().__getitem__, GATE_SIZE, alpha)["passed"]:
                incumbent, rejected_subsets = challenger, []
                pending_candidates = [
                    candidate for candidate in pending_candidates if candidate not in incumbent
                ]
                result.promotion_count += 1
            else:
                rejected_subsets.append(challenger)
        retained_subsets = active_subsets | {incumbent}
        outcomes = [outcome for outcome in search.outcomes if outcome.subset in retained_subsets]
        result.is_planted_exemplar_promoted |= planted_exemplar in incumbent
    return result


def _build_search_problem() -> SearchProblem:
    embeddings = np.empty((VALIDATION_SIZE, 0), np.float32)
    features = RowFeatures(embeddings, [""] * VALIDATION_SIZE, [1] * VALIDATION_SIZE)
    return SearchProblem([], features, features, int(INCREMENTAL_BUDGET_FRACTION * SEARCH_BUDGET))


def _substitute_candidate(subset: Subset, candidate: int) -> Subset:
    position = candidate % SHOTS
    return (*subset[:position], candidate, *subset[position + 1 :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print("candidates/run  correlation  <=2 changes  gates/30 runs  planted found in 5")
    for candidates_per_run in (3, 10):
        for correlation in (0.8, 0.0):
            null_results = [
                simulate_runs(seed, 30, candidates_per_run, correlation, plant_exemplar=False)
                for seed in seeds[::4]
            ]
            planted_results = [
                simulate_runs(seed, 5, candidates_per_run, correlation, plant_exemplar=True)
                for seed in seeds
            ]
            stable_fraction = np.mean([result.promotion_count <= 2 for result in null_results])
            mean_test_count = np.mean([result.gate_test_count for result in null_results])
            power = np.mean([result.is_planted_exemplar_promoted for result in planted_results])
            print(
                f"{candidates_per_run:14}  {correlation:11}  {stable_fraction:11.0%}"
                f"  {mean_test_count:13.1f}  {power:18.0%}"
            )


if __name__ == "__main__":
    main()
