"""Coverage of the confidence intervals, and exact values of the sign-flip test."""

import numpy as np
import pytest
from scipy import stats

from explora.scoring.statistics import (
    compute_gain_interval,
    compute_sign_flip_p_value,
    compute_wilson_interval,
)


@pytest.mark.parametrize(("row_count", "accuracy"), [(20, 0.5), (40, 0.9), (500, 0.6)])
def test_wilson_interval_has_95_percent_coverage(row_count, accuracy):
    samples = np.random.default_rng(0).random((4000, row_count)) < accuracy
    covered = [
        low <= accuracy <= high for low, high in map(compute_wilson_interval, samples.tolist())
    ]
    assert 0.93 < np.mean(covered) < 0.975


def test_gain_interval_has_95_percent_coverage():
    samples = np.random.default_rng(0).choice([1, -1, 0], (4000, 60), p=[0.2, 0.1, 0.7])
    covered = [low <= 0.1 <= high for low, high in map(compute_gain_interval, samples.tolist())]
    assert 0.93 < np.mean(covered) < 0.975


def test_clustering_by_prompt_controls_false_positives_against_random_prompts():
    """The ten random prompts are a sample too; their accuracy has a standard deviation of 0.1."""
    rng, prompt_ids = np.random.default_rng(0), np.arange(500) % 10
    false_positives = {"by row": 0, "by prompt": 0}
    for _ in range(2000):
        baseline = rng.random(500) < rng.normal(0.6, 0.1, 10)[prompt_ids]
        gains = ((rng.random(500) < 0.6) - baseline.astype(float)).tolist()
        false_positives["by row"] += compute_gain_interval(gains)[0] > 0
        false_positives["by prompt"] += compute_gain_interval(gains, prompt_ids.tolist())[0] > 0
    assert false_positives["by prompt"] / 2000 < 0.03 < 0.08 < false_positives["by row"] / 2000


@pytest.mark.parametrize("cluster_count", [8, 40])
def test_intervals_keep_coverage_with_unequal_cluster_sizes(cluster_count):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        cluster_ids = np.repeat(np.arange(cluster_count), rng.integers(1, 20, cluster_count))
        candidate, baseline = (
            rng.random(len(cluster_ids)) < rng.beta(1.4, 0.6, cluster_count)[cluster_ids]
            for _ in "ab"
        )
        low, high = compute_wilson_interval(candidate.tolist(), cluster_ids.tolist())
        gain_low, gain_high = compute_gain_interval(
            (candidate - baseline.astype(float)).tolist(), cluster_ids.tolist()
        )
        covered.append([low <= 0.7 <= high, gain_low <= 0 <= gain_high])
    assert (np.mean(covered, axis=0) > 0.935).all()


def test_single_cluster_gives_the_widest_interval():
    assert compute_wilson_interval([1, 0, 1], "aaa") == (0, 1)
    assert compute_gain_interval([1, 1, 1], "aaa") == (-1, 1)


def test_sign_flip_test_equals_sign_test_for_equal_magnitudes():
    sign_test_p_value = stats.binomtest(9, 12, alternative="greater").pvalue
    assert compute_sign_flip_p_value([1] * 9 + [-1] * 3 + [0] * 30) == pytest.approx(
        sign_test_p_value
    )
    # Three of the 16 sign assignments have a sum of at least 0.7.
    assert compute_sign_flip_p_value([0.5, 0.1, -0.2, 0, 0.3]) == pytest.approx(3 / 16)
