"""Replay searches on tables of recorded outcomes, and report each search's gain for its budget.

Each seed shuffles the examples and splits them in half. A search sees only the first half. Its gain
is its best subset's accuracy on the second half, minus the mean over all subsets, in points.
"""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from explora.search import (
    SEARCH_CLASSES,
    RowFeatures,
    Search,
    SearchProblem,
    Subset,
    SubsetExamplePair,
    SubsetOutcome,
)
from explora.search.exemplar_sensitivity import has_low_exemplar_sensitivity

DEFAULT_BUDGET = 800
PLOT_BUDGETS = [200, 400, 800, 1600]


class Replay(NamedTuple):
    """The result of one search on one table."""

    gain: float
    tokens: int
    """The prompt tokens of all calls, with each subset's exemplars counted once per round."""
    outcomes: list[SubsetOutcome]
    problem: SearchProblem


class Table:
    """One model's outcome for every subset on every example, as `record_outcomes.py` writes it.

    The constructor raises `KeyError` for a missing array, and `ValueError` for a missing subset.
    """

    def __init__(self, path: Path) -> None:
        self.name = path.stem
        with np.load(path) as arrays:
            self.correct = arrays["correct"]
            self.answer_ids = arrays["prediction"]
            self.vocabulary: list[str] = arrays["vocab"].tolist()
            subsets = arrays["subsets"]
            self.candidates, self.examples = (
                RowFeatures(
                    arrays[f"{prefix}_embeddings"].astype(np.float32),
                    arrays[f"{prefix}_answers"].tolist(),
                    arrays[f"{prefix}_tokens"].tolist(),
                )
                for prefix in ("candidate", "example")
            )
        self.index_by_subset: dict[Subset, int] = {
            tuple(subset): index for index, subset in enumerate(subsets.tolist())
        }
        self.slots: list[list[int]] = [np.unique(column).tolist() for column in subsets.T]
        subset_count, expected_count = len(self.index_by_subset), math.prod(map(len, self.slots))
        if subset_count != expected_count:
            raise ValueError(f"{path} has {subset_count} subsets; expected all {expected_count}")

    def replay(self, search_class: type[Search], budget: int, seed: int) -> Replay:
        """Run a search on half of the examples, and score its best subset on the other half."""
        # A separate random stream makes the split independent of the search's draws.
        example_order = np.random.default_rng([seed, 1]).permutation(len(self.examples))
        search_indices, held_out_indices = np.split(example_order, [len(example_order) // 2])
        examples = RowFeatures(
            self.examples.embeddings[search_indices],
            [self.examples.answers[index] for index in search_indices],
            [self.examples.lengths[index] for index in search_indices],
        )
        token_count = 0

        def evaluate_pairs(pairs: list[SubsetExamplePair]) -> list[SubsetOutcome]:
            nonlocal token_count
            for subset in {subset for subset, _ in pairs}:
                token_count += sum(self.candidates.lengths[index] for index in subset)
            example_indices = [example_index for _, example_index in pairs]
            token_count += sum(examples.lengths[index] for index in example_indices)
            subset_indices = [self.index_by_subset[subset] for subset, _ in pairs]
            cells = subset_indices, search_indices[example_indices]
            scores, answer_ids = self.correct[cells].tolist(), self.answer_ids[cells].tolist()
            return [
                SubsetOutcome(*pair, 1.0 - score, self.vocabulary[answer_id] or None)
                for pair, score, answer_id in zip(pairs, scores, answer_ids, strict=True)
            ]

        search = search_class(SearchProblem(self.slots, self.candidates, examples, budget, seed))
        best_index = self.index_by_subset[search.run(evaluate_pairs)[0].subset]
        held_out_scores = self.correct[:, held_out_indices]
        gain = 100 * float(held_out_scores[best_index].mean() - held_out_scores.mean())
        return Replay(gain, token_count, search.outcomes, search.problem)


@dataclass(frozen=True)
class MethodResult:
    """The replays of one method at one budget. Each array is indexed [table, seed]."""

    gains: NDArray[np.float64]
    token_counts: NDArray[np.float64]
    low_sensitivity_flags: NDArray[np.float64]

    @property
    def mean_gain(self) -> float:
        return float(self.gains.mean())

    @property
    def standard_error(self) -> float:
        # Tables share a seed's split and draws, so seeds are the independent unit.
        return compute_standard_error(self.gains.mean(axis=0))


def compute_standard_error(values: NDArray[np.float64]) -> float:
    """Return the standard error of the mean, or NaN for fewer than two values."""
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def evaluate_method(
    tables: Sequence[Table], method: str, budget: int, seed_count: int, test_sensitivity: bool
) -> MethodResult:
    """Replay `method` on every table with every seed."""
    metrics = np.zeros((3, len(tables), seed_count))
    for (table_index, table), seed in product(enumerate(tables), range(seed_count)):
        replay = table.replay(SEARCH_CLASSES[method], budget, seed)
        has_low_sensitivity = test_sensitivity and has_low_exemplar_sensitivity(
            replay.problem, replay.outcomes
        )
        metrics[:, table_index, seed] = replay.gain, replay.tokens, has_low_sensitivity
    return MethodResult(*metrics)


def format_results(
    tables: Sequence[Table], results_by_method: dict[str, MethodResult], show_sensitivity: bool
) -> str:
    """Return a Markdown table with one column for each method."""
    results = results_by_method.values()
    rows = [["table", *results_by_method], ["---"] * (len(results) + 1)]
    for table_index, table in enumerate(tables):
        cells = [
            f"{gains.mean():.1f} ± {compute_standard_error(gains):.1f}"
            for gains in (result.gains[table_index] for result in results)
        ]
        rows.append([table.name, *cells])
    cells = [f"{result.mean_gain:.2f} ± {result.standard_error:.2f}" for result in results]
    rows.append(["mean", *cells])
    rows.append(["prompt tokens", *(f"{result.token_counts.mean():,.0f}" for result in results)])
    if show_sensitivity:
        for index, table in enumerate(tables):
            cells = [f"{result.low_sensitivity_flags[index].mean():.0%}" for result in results]
            rows.append([f"matter little: {table.name}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot_gains(results_by_budget: dict[int, dict[str, MethodResult]], path: Path) -> None:
    """Save a plot of each method's mean gain against the budget to `path`."""
    from matplotlib.figure import Figure  # only --plot requires matplotlib

    budgets = sorted(results_by_budget)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, marker in zip(results_by_budget[budgets[0]], cycle("osD^v")):
        results = [results_by_budget[budget][method] for budget in budgets]
        gains = [result.mean_gain for result in results]
        errors = [result.standard_error for result in results]
        axes.errorbar(budgets, gains, errors, marker=marker, capsize=3, label=method)
    table_count, seed_count = results[0].gains.shape
    axes.set_xscale("log")
    axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    axes.minorticks_off()
    axes.set_xlabel("model calls")
    axes.set_ylabel("held-out accuracy over a random subset (points)")
    axes.set_title(
        f"Replayed from recorded outcomes: {table_count} tables, {seed_count} seeds, "
        "± one standard error",
        fontsize=10,
    )
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def _parse_positive_integer(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def _parse_budgets(text: str) -> list[int]:
    return list(map(_parse_positive_integer, text.split(",")))


def _parse_methods(text: str) -> list[str]:
    methods = text.split(",")
    if unknown_methods := [method for method in methods if method not in SEARCH_CLASSES]:
        raise argparse.ArgumentTypeError(
            f"unknown method {unknown_methods[0]!r}; choose from {', '.join(SEARCH_CLASSES)}"
        )
    return methods


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory of .npz outcome tables")
    parser.add_argument(
        "--budget",
        type=_parse_budgets,
        help=f"calls, or a list such as 400,800 ({DEFAULT_BUDGET}; with --plot, {PLOT_BUDGETS})",
    )
    parser.add_argument(
        "--seeds", type=_parse_positive_integer, default=100, help="number of seeds, from 0 (100)"
    )
    parser.add_argument(
        "--methods", type=_parse_methods, default=list(SEARCH_CLASSES), help="A,B (all)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print {method: mean gain}, by budget if several"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot gain against calls")
    parser.add_argument(
        "--spread", action="store_true", help="report how often exemplar sensitivity is low"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    try:
        tables = [Table(path) for path in sorted(arguments.directory.glob("*.npz"))]
    except (KeyError, ValueError) as error:
        parser.error(f"not an outcome table: {error}")
    if not tables:
        parser.error(f"no .npz tables in {arguments.directory}")

    results_by_budget: dict[int, dict[str, MethodResult]] = {}
    for budget in arguments.budget or (PLOT_BUDGETS if arguments.plot else [DEFAULT_BUDGET]):
        results_by_budget[budget] = results = {
            method: evaluate_method(tables, method, budget, arguments.seeds, arguments.spread)
            for method in arguments.methods
        }
        if not arguments.json:
            print(f"Gain in points ± standard error: {budget:,} calls, {arguments.seeds} seeds\n")
            print(format_results(tables, results, arguments.spread), end="\n\n", flush=True)
    if arguments.json:
        gains_by_budget = {
            budget: {method: round(result.mean_gain, 3) for method, result in results.items()}
            for budget, results in results_by_budget.items()
        }
        print(json.dumps(gains_by_budget if len(gains_by_budget) > 1 else gains_by_budget[budget]))
    if arguments.plot:
        plot_gains(results_by_budget, arguments.plot)


if __name__ == "__main__":
    main()
