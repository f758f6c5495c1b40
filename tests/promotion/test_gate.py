"""The error rates and the power of the gate's tests, on simulated gains."""

from types import SimpleNamespace

import numpy as np
import pytest

from explora.core.example import Example
from explora.promotion.gate import (
    FAMILYWISE_ALPHA,
    NON_INFERIORITY_MARGIN,
    Gate,
    build_untested_result,
    compute_alpha,
    run_non_inferiority_test,
    run_sequential_test,
)

FIRST_ALPHA = compute_alpha(0)
ROW_COUNT = 400


def sample_gains(mean_gain, trial_count, disagreement_rate=0.25):
    """Return, for each trial, the gains of `ROW_COUNT` clusters of one row."""
    win_rate, loss_rate = (disagreement_rate + mean_gain) / 2, (disagreement_rate - mean_gain) / 2
    probabilities = [win_rate, loss_rate, 1 - disagreement_rate]
    rng = np.random.default_rng(0)
    return rng.choice([1.0, -1.0, 0.0], (trial_count, ROW_COUNT, 1), p=probabilities).tolist()


def run_test_on_gains(gains, alpha=FIRST_ALPHA):
    return run_sequential_test(gains.__getitem__, len(gains), alpha)


def compute_pass_rate(results):
    return np.mean([result["passed"] for result in results])


def test_equal_challenger_rarely_passes_and_usually_stops_early():
    results = [run_test_on_gains(gains) for gains in sample_gains(0, 2000)]
    assert compute_pass_rate(results) <= FIRST_ALPHA
    assert np.mean([result["examples"] for result in results]) < 220


def test_power_at_smallest_detectable_gain_is_about_80_percent():
    min_gain = build_untested_result(ROW_COUNT, FIRST_ALPHA)["smallest_detectable_gain"]
    results = [run_test_on_gains(gains) for gains in sample_gains(min_gain, 500)]
    assert 0.7 < compute_pass_rate(results) < 0.9


def test_alphas_sum_to_familywise_alpha():
    assert sum(map(compute_alpha, range(100_000))) == pytest.approx(FAMILYWISE_ALPHA, abs=1e-5)
    gains = [[1.0]] * 7 + [[0.0]] * 33
    assert run_test_on_gains(gains)["passed"]
    assert not run_test_on_gains(gains, compute_alpha(5))["passed"]


def test_five_nearly_equal_gains_are_not_significant():
    result = run_test_on_gains([[0.5], [0.51], [0.49], [0.5], [0.52]] + [[0.0]] * 5)
    assert (result["passed"], result["p"]) == (False, pytest.approx(1 / 32))


def test_rows_of_one_group_form_one_cluster():
    rng = np.random.default_rng(0)

    def create_correlated_score_function(rows):
        losses = rng.integers(2, size=20).repeat(10)
        results = {row: SimpleNamespace(loss=loss) for row, loss in zip(rows, losses, strict=True)}
        return lambda _: results

    def compute_false_positive_rate(is_grouped):
        rows = [
            Example(str(index), str(index), {}, "", group=f"g{index // 10}" if is_grouped else "")
            for index in range(200)
        ]
        gate, results = Gate(rows), []
        for _ in range(400):
            score_candidate = create_correlated_score_function(rows)
            score_baseline = create_correlated_score_function(rows)
            results.append(gate.check_superiority(score_candidate, score_baseline, FIRST_ALPHA))
        return compute_pass_rate(results)

    assert compute_false_positive_rate(is_grouped=True) <= FIRST_ALPHA < 0.15
    assert compute_false_positive_rate(is_grouped=False) > 0.15


@pytest.mark.parametrize("disagreement_rate", [0.02, 0.06, 0.25])
def test_prompt_at_margin_rarely_passes_non_inferiority_test(disagreement_rate):
    trials = sample_gains(-NON_INFERIORITY_MARGIN, 1000, disagreement_rate)
    results = [run_non_inferiority_test(gains, FIRST_ALPHA) for gains in trials]
    assert compute_pass_rate(results) <= 1.5 * FIRST_ALPHA
    assert run_non_inferiority_test([[0.0]] * 400, FIRST_ALPHA)["passed"]
    assert not run_non_inferiority_test([[0.0]] * 40, FIRST_ALPHA)["passed"]
