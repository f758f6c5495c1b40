"""Best-arm identification by `StructureBandit` on simulated Bernoulli scores."""

import numpy as np
import pytest

from explora.search.structure_bandit import Arm, StructureBandit, compute_posterior

BUDGET = 300
EXAMPLE_COUNT = 400
ZERO_SHOT_ARM = Arm("none", shot_count=0, query_cost=20)
ARMS = [
    ZERO_SHOT_ARM,
    *(Arm(family, shots, 20 + 30 * shots) for family in ("a", "b") for shots in (1, 4, 16)),
]


def run_bandit(accuracies, seed, shares_noise=False, arms=ARMS):
    """Return the index of the best-ranked arm and the number of calls."""
    noise = np.random.default_rng(seed).random((1 if shares_noise else len(arms), EXAMPLE_COUNT))
    is_correct = noise < np.array(accuracies)[:, None]
    bandit, requested_pairs = StructureBandit(arms, EXAMPLE_COUNT, seed), []
    while pairs := bandit.ask(min(30, BUDGET - len(requested_pairs))):
        requested_pairs += pairs
        for arm_index, example_index in pairs:
            bandit.tell(arm_index, example_index, float(is_correct[arm_index, example_index]))
    assert len(set(requested_pairs)) == len(requested_pairs) <= BUDGET
    return bandit.rank_arms()[0], len(requested_pairs)


@pytest.mark.parametrize("best_index", range(len(ARMS)))
def test_clearly_best_arm_is_found_at_any_index(best_index):
    accuracies = [0.85 if index == best_index else 0.5 for index in range(len(ARMS))]
    assert sum(run_bandit(accuracies, seed)[0] == best_index for seed in range(4)) >= 3


def test_cheapest_arm_wins_among_identical_scores():
    winners = [run_bandit([0.7] * len(ARMS), seed, shares_noise=True)[0] for seed in range(5)]
    assert winners == [0] * 5


def test_accurate_copy_scores_remove_example_sampling_error():
    vote_scores = [1.0] * 20 + [1.0, 0.0] * 190
    arm = Arm("guided", shot_count=2, query_cost=1, vote_scores=vote_scores)
    _, mean, covariance = compute_posterior([arm], [dict(enumerate(vote_scores[:60]))])[0]
    assert mean[0] == pytest.approx(np.mean(vote_scores), abs=0.02)
    assert covariance[0, 0] < 0.03**2


def test_bandit_stops_early_if_scores_confirm_perfect_copy_scores():
    copying_arms = [
        Arm("guided", shots, 20 + 30 * shots, vote_scores=[1.0] * EXAMPLE_COUNT)
        for shots in (1, 64)
    ]
    best_index, call_count = run_bandit([0.3, 1, 1], seed=0, arms=[ZERO_SHOT_ARM, *copying_arms])
    assert best_index == 1 and call_count <= 120
