"""Training of the kernel ridge classifier, with out-of-fold probabilities and label error search.

Leave-one-group-out predictions of kernel ridge regression have a closed form, so no fold is fitted.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from explora.core.example import Example, compute_subset_id
from explora.core.json_fields import (
    compute_field_signature,
    compute_singleton_rate,
    find_categorical_fields,
)
from explora.retrieval.embedder import Embedder
from explora.retrieval.embedding_backends import Vectors
from explora.retrieval.exemplar_index import (
    ExemplarIndex,
    FloatArray,
    KernelClassifier,
    TfidfIndex,
    compute_kernel,
    dequantize_embeddings,
    quantize_embeddings,
    softmax,
)

DENSE_WEIGHTS = (0.5, 0.85)
RIDGE_PENALTIES = (0.1, 1.5)
INVERSE_TEMPERATURES = tuple(round(1.25**exponent, 2) for exponent in range(-4, 16))
MAX_TUNING_ROWS = 1500
MAX_CLASSES = 500
"""Label sets produce many classes, and the rare ones cannot be learned."""
MAX_UNIQUE_SIGNATURE_FRACTION = 0.5
LABEL_NOISE_RATE = 0.02
"""The fraction of wrong labels that the log loss allows for."""
MIN_LABEL_ERROR_ODDS = 20
MAX_LABEL_ERROR_FRACTION = 0.05
MIN_CLASS_ROWS = 5
"""A class with fewer rows cannot be learned yet, so its rows are never flagged as label errors."""


class ClassProbabilities(NamedTuple):
    """Out-of-fold class probabilities."""

    classes: list[str]
    probabilities: FloatArray
    """By row and class, from a classifier that saw neither the row nor its group."""


def predict_out_of_fold(
    rows: Sequence[Example], vectors: Vectors, get_class: Callable[[str], str] = str
) -> ClassProbabilities:
    """Predict each row's class from the other groups. `get_class` maps an answer to its class.

    Memory is quadratic in the row count: 10,000 rows take 0.4 GB.
    """
    return _train_classifier(rows, vectors, get_class).out_of_fold


def compute_label_error_odds(
    rows: Sequence[Example], class_probabilities: ClassProbabilities
) -> FloatArray:
    """Return, for each row, the probability of the likeliest class over that of its own label.

    The odds are 1 if the label is not among the classes, or has fewer than `MIN_CLASS_ROWS` rows.
    """
    classes, probabilities = class_probabilities
    class_indices = {label: index for index, label in enumerate(classes)}
    label_counts = Counter(row.answer for row in rows)
    odds = np.ones(len(rows), np.float32)
    for index, (row, distribution) in enumerate(zip(rows, probabilities, strict=True)):
        if row.answer in class_indices and label_counts[row.answer] >= MIN_CLASS_ROWS:
            odds[index] = distribution.max() / max(distribution[class_indices[row.answer]], 1e-30)
    return odds


def find_label_errors(
    rows: Sequence[Example], class_probabilities: ClassProbabilities
) -> list[Example]:
    """Return the rows whose label is probably wrong, likeliest first.

    They are at most `MAX_LABEL_ERROR_FRACTION` of all rows, and at most half of any class.
    """
    odds = compute_label_error_odds(rows, class_probabilities)
    label_counts = Counter(row.answer for row in rows)
    remaining_quotas = {label: count // 2 for label, count in label_counts.items()}
    label_errors = []
    for index in np.argsort(-odds, kind="stable")[: int(MAX_LABEL_ERROR_FRACTION * len(rows))]:
        row = rows[index]
        if odds[index] > MIN_LABEL_ERROR_ODDS and remaining_quotas[row.answer] > 0:
            remaining_quotas[row.answer] -= 1
            label_errors.append(row)
    return label_errors


def build_classifier_index(
    rows: Sequence[Example],
    vectors: Vectors,
    embedder: Embedder,
    trusted_rows: Collection[Example] = (),
) -> ExemplarIndex:
    """Build an index with a classifier, omitting probable label errors outside `trusted_rows`."""
    fit = _train_classifier(rows, vectors)
    label_errors = set(find_label_errors(rows, fit.out_of_fold)).difference(trusted_rows)
    keep_mask = np.array([row not in label_errors for row in rows])
    return _build_index(rows, vectors, embedder, fit, keep_mask)


def build_signature_index(
    rows: Sequence[Example], vectors: Vectors, embedder: Embedder
) -> ExemplarIndex:
    """Build an index of rows with JSON answers.

    It has a classifier of field signatures only if the signatures differ and most of them recur.
    """
    categorical_fields = find_categorical_fields([row.answer for row in rows])

    def compute_signature(answer: str) -> str:
        return compute_field_signature(answer, categorical_fields)

    signatures = [compute_signature(row.answer) for row in rows]
    if (
        len(set(signatures)) == 1
        or compute_singleton_rate(signatures) > MAX_UNIQUE_SIGNATURE_FRACTION
    ):
        return ExemplarIndex(tuple(rows), quantize_embeddings(vectors), embedder)
    fit = _train_classifier(rows, vectors, compute_signature)
    return _build_index(rows, vectors, embedder, fit, np.ones(len(rows), bool), categorical_fields)


@dataclass(frozen=True)
class _RidgeFit:
    out_of_fold: ClassProbabilities
    dense_weight: float
    ridge_penalty: float
    inverse_cholesky: FloatArray
    """The inverse of the regularized kernel matrix's lower Cholesky factor."""
    weights: FloatArray
    inverse_temperature: float
    log_loss: float

    def compute_weights_without(self, removed_indices: NDArray[np.intp]) -> FloatArray:
        """Return exactly the weights of a fit to the other rows, by a block inverse update."""
        if not len(removed_indices):
            return self.weights
        columns = self.inverse_cholesky.T @ self.inverse_cholesky[:, removed_indices]
        correction = np.linalg.solve(columns[removed_indices], self.weights[removed_indices])
        return np.asarray(self.weights - columns @ correction)


def _build_index(
    rows: Sequence[Example],
    vectors: Vectors,
    embedder: Embedder,
    fit: _RidgeFit,
    keep_mask: NDArray[np.bool_],
    categorical_fields: Sequence[str] | None = None,
) -> ExemplarIndex:
    weights = fit.compute_weights_without(np.flatnonzero(~keep_mask))[keep_mask]
    classes, probabilities = fit.out_of_fold
    classifier = KernelClassifier(
        classes,
        weights.astype("<f2").astype(np.float32),  # The precision at which they are published.
        fit.dense_weight,
        fit.inverse_temperature,
        compute_subset_id(tuple(rows)),
        categorical_fields,
    )
    return ExemplarIndex(
        tuple(compress(rows, keep_mask)),
        quantize_embeddings(vectors)[keep_mask],
        embedder,
        classifier,
        dict(zip((row.key for row in rows), probabilities, strict=True)),
    )


def _train_classifier(
    rows: Sequence[Example], vectors: Vectors, get_class: Callable[[str], str] = str
) -> _RidgeFit:
    """Grid-search the hyperparameters on the first `MAX_TUNING_ROWS` rows, then fit all rows."""
    rows = [replace(row, answer=get_class(row.answer)) for row in rows]
    vectors = dequantize_embeddings(quantize_embeddings(vectors))
    tuning_rows = rows[:MAX_TUNING_ROWS]
    fits = []
    for dense_weight in DENSE_WEIGHTS:
        kernel = _compute_kernel_matrix(tuning_rows, vectors[:MAX_TUNING_ROWS], dense_weight)
        for ridge_penalty in RIDGE_PENALTIES:
            fits.append(_fit_ridge(tuning_rows, kernel.copy(), dense_weight, ridge_penalty))
    best_fit = min(fits, key=lambda fit: round(fit.log_loss, 3))
    if len(rows) == len(tuning_rows):
        return best_fit
    kernel = _compute_kernel_matrix(rows, vectors, best_fit.dense_weight)
    return _fit_ridge(rows, kernel, best_fit.dense_weight, best_fit.ridge_penalty)


def _compute_kernel_matrix(
    rows: Sequence[Example], vectors: Vectors, dense_weight: float
) -> FloatArray:
    tfidf_index = TfidfIndex([row.text for row in rows])
    kernel: FloatArray = vectors @ vectors.T
    for index, row in enumerate(rows):
        lexical_similarities = tfidf_index.compute_similarities(row.text)
        kernel[index] = compute_kernel(kernel[index], lexical_similarities, dense_weight)
    return kernel


def _fit_ridge(
    rows: Sequence[Example], kernel: FloatArray, dense_weight: float, ridge_penalty: float
) -> _RidgeFit:
    """Fit one-hot targets and calibrate the softmax out of fold. This overwrites `kernel`."""
    labels = [row.answer for row in rows]
    classes = sorted(label for label, _ in Counter(labels).most_common(MAX_CLASSES))
    targets = np.array(labels, object)[:, None] == np.array(classes, object)
    kernel[np.diag_indices(len(rows))] += ridge_penalty
    cholesky, _ = lapack.spotrf(kernel.T, lower=True, overwrite_a=True)
    inverse_cholesky, _ = lapack.strtri(cholesky, lower=True, overwrite_c=True)
    weights = inverse_cholesky.T @ (inverse_cholesky @ targets.astype(np.float32))
    scores = targets - _compute_out_of_fold_residuals(rows, inverse_cholesky, weights)

    def compute_log_loss(inverse_temperature: float) -> float:
        gold_probabilities = (softmax(scores, inverse_temperature) * targets).sum(axis=1)
        smoothed = (1 - LABEL_NOISE_RATE) * gold_probabilities + LABEL_NOISE_RATE / len(classes)
        return float(-np.log(smoothed).mean())

    inverse_temperature = min(INVERSE_TEMPERATURES, key=compute_log_loss)
    return _RidgeFit(
        out_of_fold=ClassProbabilities(classes, softmax(scores, inverse_temperature)),
        dense_weight=dense_weight,
        ridge_penalty=ridge_penalty,
        inverse_cholesky=inverse_cholesky,
        weights=weights,
        inverse_temperature=inverse_temperature,
        log_loss=compute_log_loss(inverse_temperature),
    )


def _compute_out_of_fold_residuals(
    rows: Sequence[Example], inverse_cholesky: FloatArray, weights: FloatArray
) -> FloatArray:
    inverse_diagonal = np.einsum("ij,ij->j", inverse_cholesky, inverse_cholesky)
    residuals: FloatArray = weights / inverse_diagonal[:, None]
    indices_by_cluster = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_cluster[row.cluster_id].append(index)
    for indices in indices_by_cluster.values():
        if len(indices) > 1:
            inverse_block = inverse_cholesky[:, indices].T @ inverse_cholesky[:, indices]
            residuals[indices] = np.linalg.solve(inverse_block, weights[indices])
    return residuals
