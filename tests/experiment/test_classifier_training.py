"""Tests of the classifier's closed-form out-of-fold predictions and its label error search."""

from dataclasses import replace

import numpy as np
import pytest

from explora.core.example import Example
from explora.experiment.classifier_training import (
    _compute_kernel_matrix,
    _fit_ridge,
    find_label_errors,
    predict_out_of_fold,
)
from explora.retrieval.exemplar_index import softmax

DENSE_WEIGHT = 0.5
RIDGE_PENALTY = 0.1


def generate_dataset(seed, is_grouped):
    """Return 40 rows of three classes and their unit-length embeddings."""
    rng = np.random.default_rng(seed)
    class_indices = rng.integers(3, size=40)
    vectors = (np.eye(3, 8)[class_indices] + 0.4 * rng.standard_normal((40, 8))).astype(np.float32)
    rows = [
        Example.create({"text": f"w{class_index} v{index % 5} {index}"}, "abc"[class_index])
        for index, class_index in enumerate(class_indices)
    ]
    if is_grouped:
        rows = [replace(row, group=str(index // 3)) for index, row in enumerate(rows)]
    return rows, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize(("seed", "is_grouped"), [(0, False), (1, True)])
def test_closed_form_probabilities_and_weights_match_a_refit_without_the_group(seed, is_grouped):
    rows, vectors = generate_dataset(seed, is_grouped)
    kernel = _compute_kernel_matrix(rows, vectors, DENSE_WEIGHT)
    fit = _fit_ridge(rows, kernel.copy(), DENSE_WEIGHT, RIDGE_PENALTY)
    classes, probabilities = fit.out_of_fold
    targets = np.array([[row.answer == label for label in classes] for row in rows], float)
    for index, row in enumerate(rows):
        train_mask = np.array([other.cluster_id != row.cluster_id for other in rows])
        regularized = kernel[train_mask][:, train_mask] + RIDGE_PENALTY * np.eye(train_mask.sum())
        expected_weights = np.linalg.solve(regularized, targets[train_mask])
        expected = softmax(kernel[index, train_mask] @ expected_weights, fit.inverse_temperature)
        assert probabilities[index] == pytest.approx(expected, abs=2e-3)
        weights = fit.compute_weights_without(np.flatnonzero(~train_mask))[train_mask]
        assert weights == pytest.approx(expected_weights, abs=2e-3)


def test_rows_of_a_rare_label_are_not_flagged_as_label_errors():
    rows, vectors = generate_dataset(2, is_grouped=False)
    rows[:2] = [replace(row, answer="new") for row in rows[:2]]
    label_errors = find_label_errors(rows, predict_out_of_fold(rows, vectors))
    assert set(rows[:2]).isdisjoint(label_errors)
