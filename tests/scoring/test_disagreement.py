"""The error rates of the scan statistics, on simulated agreement."""

import numpy as np
import pytest

from explora.scoring.disagreement import RowFeatures, scan_new_rows, scan_relabeled_rows

TRIAL_COUNT, ROW_COUNT, NEW_ROW_COUNT, CLASS_COUNT = 60, 300, 100, 4
NOISE_RATE, ALPHA = 0.1, 0.05
IS_NEW = np.arange(ROW_COUNT) < NEW_ROW_COUNT


def sample_features(rng):
    classes = rng.integers(CLASS_COUNT, size=ROW_COUNT)
    vectors = np.eye(CLASS_COUNT)[classes] + rng.normal(0, 0.3, (ROW_COUNT, CLASS_COUNT))
    return RowFeatures(list(map(str, classes)), vectors, np.arange(ROW_COUNT)), classes


@pytest.mark.parametrize("accuracy", [0.5, 1.0])
def test_tolerated_noise_in_new_rows_raises_few_alarms(accuracy):
    rng, alarm_count = np.random.default_rng(0), 0
    for _ in range(TRIAL_COUNT):
        features, classes = sample_features(rng)
        rates = accuracy * np.where(classes, 1, 0.7) * np.where(IS_NEW, 1 - NOISE_RATE, 1)
        agreement = (rng.random(ROW_COUNT) < rates).astype(float)
        alarm_count += scan_new_rows(agreement, IS_NEW, features, NOISE_RATE).p_value <= ALPHA
    assert alarm_count <= ALPHA * TRIAL_COUNT


def test_tolerated_noise_in_relabeled_rows_raises_few_alarms():
    rng, alarm_count = np.random.default_rng(0), 0
    for _ in range(TRIAL_COUNT):
        losses = (rng.random(ROW_COUNT) < NOISE_RATE).astype(float)
        anomaly = scan_relabeled_rows(losses, sample_features(rng)[0], NOISE_RATE)
        alarm_count += anomaly.p_value <= ALPHA
    assert alarm_count <= ALPHA * TRIAL_COUNT


def test_window_of_mislabeled_class_is_located():
    rng = np.random.default_rng(0)
    features, classes = sample_features(rng)
    is_mislabeled = IS_NEW & (classes == 0)
    agreement = ((rng.random(ROW_COUNT) < 0.9) & ~is_mislabeled).astype(float)
    anomaly = scan_new_rows(agreement, IS_NEW, features, NOISE_RATE)
    assert anomaly.p_value < 1e-4
    assert (anomaly.window & is_mislabeled).sum() >= 0.9 * is_mislabeled.sum()
