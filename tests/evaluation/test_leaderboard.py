"""Tests of the error rates of paired comparisons."""

import random

import pytest

from explora.evaluation.leaderboard import PairedComparison
from explora.promotion.gate import NON_INFERIORITY_MARGIN

SIMULATION_COUNT = 400
ENTRY_COUNT = 4


def classify_scores(candidate_scores, best_scores):
    gains = [score - best for score, best in zip(candidate_scores, best_scores, strict=True)]
    return PairedComparison(gains, None).classify_candidate(NON_INFERIORITY_MARGIN, ENTRY_COUNT)


@pytest.mark.parametrize("row_count", [40, 500])
def test_false_worse_and_false_no_worse_rates_are_within_alpha(row_count):
    rng = random.Random(row_count)

    def sample_scores(accuracy):
        return [float(rng.random() < accuracy) for _ in range(row_count)]

    false_worse_count = false_no_worse_count = 0
    for _ in range(SIMULATION_COUNT):
        entries = [sample_scores(0.8) for _ in range(ENTRY_COUNT)]
        best_scores, *other_entries = sorted(entries, key=sum, reverse=True)
        false_worse_count += any(
            classify_scores(scores, best_scores) == "worse" for scores in other_entries
        )
        result = classify_scores(sample_scores(0.775), sample_scores(0.8))
        false_no_worse_count += result == "no worse"
    assert max(false_worse_count, false_no_worse_count) <= 0.05 * SIMULATION_COUNT
