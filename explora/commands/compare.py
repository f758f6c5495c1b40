"""The `compare` command: a paired comparison of search methods on the test split."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from explora.core.errors import LimitReachedError, OptimizerError
from explora.core.results import ComparisonRow
from explora.evaluation.evaluator import Evaluator
from explora.evaluation.leaderboard import Leaderboard, compute_tokens_per_query
from explora.evaluation.records import ExampleResult
from explora.evaluation.usage_tracker import UsageTracker
from explora.prompt.prompt import PromptSpec

FOLD_COUNT = 10


@dataclass(frozen=True)
class ComparisonEntry:
    """The state of one method in a comparison: its prompt, test results, calls and time."""

    method: str
    status: Literal["done", "stopped", "failed"] = "done"
    reason: str | None = None
    prompt: PromptSpec | None = None
    results: Sequence[ExampleResult] = ()
    call_count: int = 0
    test_call_count: int = 0
    elapsed_seconds: float = 0.0

    def run_step[R](
        self, step: Callable[[], R], usage_tracker: UsageTracker
    ) -> tuple[ComparisonEntry, R | None, int]:
        """Call `step`, and return the updated entry, the result and the number of requests.

        A limit or an `OptimizerError` ends only this method: it is recorded in the entry's status,
        and the result is None.
        """
        entry, result, start_time = self, None, time.perf_counter()
        with usage_tracker.collect_request_keys() as request_keys:
            try:
                result = step()
            except LimitReachedError as error:
                entry = replace(self, status="stopped", reason=str(error))
            except OptimizerError as error:
                entry = replace(self, status="failed", reason=str(error))
        elapsed_seconds = self.elapsed_seconds + time.perf_counter() - start_time
        return replace(entry, elapsed_seconds=elapsed_seconds), result, len(request_keys)


def build_comparison_rows(
    final_evaluator: Evaluator, entries: Sequence[ComparisonEntry]
) -> list[ComparisonRow]:
    """Return a row for each entry, paired with the first entry that has test results."""
    leaderboard = Leaderboard(
        [final_evaluator.exclude_rejected(entry.results) for entry in entries]
    )
    reference_index = next((index for index, entry in enumerate(entries) if entry.results), 0)
    rows = []
    for index, entry in enumerate(entries):
        row: ComparisonRow = {
            "method": entry.method,
            "status": entry.status,
            "reason": entry.reason,
            "accuracy": None,
            "interval": None,
            "calls": entry.call_count,
            "seconds": round(entry.elapsed_seconds, 1),
        }
        if results := leaderboard.results[index]:
            comparison = leaderboard.compare_entries(index, reference_index)
            row = {
                **row,
                **leaderboard.metrics[index],
                **comparison.estimate_gain(),
                "fold_deviation": _compute_fold_deviation(results),
                "tokens_per_query": compute_tokens_per_query(results),
                "reference": entries[reference_index].method,
                "p": comparison.compute_two_sided_p_value(),
                "test_calls": entry.test_call_count,
            }
        rows.append(row)
    return rows


def _compute_fold_deviation(results: Sequence[ExampleResult]) -> float:
    """Return the standard deviation of the accuracy over up to `FOLD_COUNT` consecutive folds."""
    scores = [1 - result.loss for result in results]
    folds = np.array_split(scores, min(FOLD_COUNT, len(scores)))
    return float(np.std([fold.mean() for fold in folds]))
