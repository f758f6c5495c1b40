"""Scan statistics that locate systematically wrong answers in a batch of rows.

A predictor that has not learned from the batch gives each row an *agreement* between 0 and 1.
Random label noise lowers it a little everywhere. A systematic error lowers it sharply in some
*window*: all rows, one class, one region of the embedding space, or consecutive rows of a file.
Each test returns its most significant window, with a Bonferroni correction for the number of
windows. That number is approximate for regions; `benchmarks/bad_batches.py` measures the result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import betabinom, binom

MIN_WINDOW_ROWS = 16
MAX_NEIGHBORHOOD_CENTERS = 200
WINDOW_FAMILY_COUNT = 4
WINDOW_OVERLAP = 4
"""The number of windows of one size that contain a row."""
PRIOR_ROW_COUNT = 20
"""The weight of the overall agreement in the estimate of a window's expected agreement."""
SIGN_TEST_ALPHA = 0.005
CORRECTION_WIN_RATE = 2 / 3
"""A relabeling is a correction if the predictor prefers the new answer more often than this."""

Mask = NDArray[np.bool_]
Scores = NDArray[np.float64]


class RowFeatures(NamedTuple):
    """What the windows are built from, for each row."""

    classes: Sequence[str | None]
    """None for a row that belongs to no class."""
    vectors: NDArray[np.float32]
    file_positions: NDArray[np.intp]


class Anomaly(NamedTuple):
    """The most significant window, as a mask over the rows, and its corrected p-value."""

    p_value: float
    window: Mask


def scan_new_rows(
    agreement: Scores, is_new: Mask, features: RowFeatures, noise_rate: float
) -> Anomaly:
    """Test whether the new rows agree with the predictor less than the trusted rows do.

    Under the null hypothesis, a new row is like a trusted row of its window, except that its answer
    is wrong with a probability of at most `noise_rate`. The test is beta-binomial.
    """
    prior_count = min(PRIOR_ROW_COUNT, int((~is_new).sum()))
    prior_agreement = prior_count * agreement[~is_new].mean() if prior_count else 0.0

    def compute_p_values(windows: Mask) -> Scores:
        new_windows, trusted_windows = windows & is_new, windows & ~is_new
        trusted_counts = trusted_windows.sum(axis=1) + prior_count
        expected_agreement = (1 - noise_rate) * (trusted_windows @ agreement + prior_agreement)
        p_values = betabinom.cdf(
            np.ceil(new_windows @ agreement - 1e-9),
            new_windows.sum(axis=1),
            expected_agreement + 0.5,
            trusted_counts - expected_agreement + 0.5,
        )
        return np.asarray(p_values)

    return _scan_windows(compute_p_values, features, is_new, is_new & (agreement < 0.5))


def scan_relabeled_rows(losses: Scores, features: RowFeatures, noise_rate: float) -> Anomaly:
    """Test whether a relabeling loses the agreement of more than `noise_rate` of a window's rows.

    `losses` holds, for each row, the agreement of its trusted answer minus that of its current one.
    The loss must also pass a sign test, so that changes in both directions cancel out.
    """

    def compute_p_values(windows: Mask) -> Scores:
        net_losses = np.floor(windows @ losses + 1e-9)
        excess_p_values = binom.sf(net_losses - 1, windows.sum(axis=1), noise_rate)
        loss_counts, gain_counts = (windows & (losses > 0)).sum(1), (windows & (losses < 0)).sum(1)
        sign_p_values = binom.sf(loss_counts - 1, loss_counts + gain_counts, 0.5)
        return np.asarray(np.where(sign_p_values <= SIGN_TEST_ALPHA, excess_p_values, 1.0))

    return _scan_windows(compute_p_values, features, np.ones(len(losses), bool), losses > 0)


def compute_correction_p_value(losses: Scores) -> float:
    """Test whether the predictor prefers the new answers at more than `CORRECTION_WIN_RATE`."""
    win_count, decided_count = (losses < 0).sum(), (losses != 0).sum()
    return float(binom.sf(win_count - 1, decided_count, CORRECTION_WIN_RATE))


def _scan_windows(
    compute_p_values: Callable[[Mask], Scores],
    features: RowFeatures,
    is_tested: Mask,
    is_disputed: Mask,
) -> Anomaly:
    """Return the most significant window. Rows outside `is_tested` serve only as the reference."""
    best_anomaly = Anomaly(1.0, np.ones(len(is_tested), bool))
    if not is_disputed.any():
        return best_anomaly
    for windows, test_count in _build_window_families(features, is_tested, is_disputed):
        if len(windows):
            p_values = compute_p_values(windows)
            p_value = float(p_values.min()) * test_count * WINDOW_FAMILY_COUNT
            if p_value < best_anomaly.p_value:
                best_anomaly = Anomaly(p_value, windows[p_values.argmin()])
    return best_anomaly


def _build_window_families(
    features: RowFeatures, is_tested: Mask, is_disputed: Mask
) -> Iterator[tuple[Mask, int]]:
    """Yield each family's windows, one mask in each row, and the number of tests that it counts."""
    row_count, tested_count = len(is_tested), int(is_tested.sum())
    yield np.ones((1, row_count), bool), 1

    class_names = sorted({name for name in features.classes if name is not None})
    classes = np.array(features.classes, object)
    yield np.array([classes == name for name in class_names], bool), len(class_names)

    # Only disputed rows are tried as centers, so count the windows that would cover all rows.
    centers = np.flatnonzero(is_disputed)[:MAX_NEIGHBORHOOD_CENTERS]
    similarities = features.vectors[centers] @ features.vectors.T
    neighbor_ranks = np.argsort(np.argsort(-similarities, axis=1), axis=1)
    sizes = _list_window_sizes(row_count)
    neighborhoods = [window for size in sizes for window in neighbor_ranks < size]
    yield np.array(neighborhoods, bool), sum(WINDOW_OVERLAP * row_count // size for size in sizes)

    file_ranks = np.zeros(row_count, np.intp)
    file_ranks[is_tested] = np.argsort(np.argsort(features.file_positions[is_tested]))
    ranges = [
        ~is_tested | ((start <= file_ranks) & (file_ranks < start + size))
        for size in _list_window_sizes(tested_count)
        for start in (*range(0, tested_count - size, size // WINDOW_OVERLAP), tested_count - size)
    ]
    yield np.array(ranges, bool), len(ranges)


def _list_window_sizes(row_count: int) -> list[int]:
    sizes = (MIN_WINDOW_ROWS * 2**exponent for exponent in range(row_count.bit_length()))
    return [size for size in sizes if size < row_count]
