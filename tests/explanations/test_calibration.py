"""Tests of the calibrator and its coverage curve."""

import numpy as np
import pytest

from explora.explanations.calibration import compute_coverage_curve, fit_logistic_regression


def test_logistic_regression_recovers_known_weights():
    rng = np.random.default_rng(0)
    features = {"factuality": rng.random(8000), "confidence": -0.1 * rng.random(8000)}
    odds = np.exp(-1 + 3 * features["factuality"] + 20 * features["confidence"])
    weights = fit_logistic_regression(features, rng.random(8000) < odds / (1 + odds))
    assert weights == pytest.approx({"intercept": -1, "factuality": 3, "confidence": 20}, rel=0.15)
    assert fit_logistic_regression(features, np.ones(8000, bool))["factuality"] == 0


def test_coverage_curve_keeps_most_confident_and_averages_ties():
    points = compute_coverage_curve(
        np.array([0.1] * 8 + [0.9] * 2), np.array([1.0] * 2 + [0] * 6 + [1] * 2)
    )
    assert [points[index]["accuracy"] for index in (1, 5, 9)] == [1, 0.5, 0.4]
    assert [points[index]["threshold"] for index in (1, 2)] == [0.9, 0.1]
