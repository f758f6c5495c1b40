"""Test a judge on correct and on mismatched answers before its verdicts are used."""

import heapq
from collections.abc import Sequence
from statistics import fmean

from rapidfuzz import fuzz

from explora.core.errors import RunError
from explora.core.example import Example
from explora.core.request import RequestFailure
from explora.scoring.metrics import ScorerInput
from explora.scoring.scorer import Scorer

JUDGE_CHECK_STAGES = ((6, 0.8), (24, 0.3))
"""Each stage's row count, and the difference in acceptance rates at which a judge passes."""
MAX_JUDGE_CHECK_CALLS = 2 * JUDGE_CHECK_STAGES[-1][0]
MISMATCH_CANDIDATE_COUNT = 4
UNRELATED_ANSWER = "The ferry timetable is printed on recycled paper."


def check_judge(scorer: Scorer, examples: Sequence[Example]) -> None:
    """Raise `RunError` unless the judge accepts gold answers clearly more often than other rows'.

    Do nothing if the metric has no judge. The rows are those with the lowest keys, so that later
    runs find the verdicts in the cache.
    """
    if not scorer.metric.judge:
        return
    rows = heapq.nsmallest(JUDGE_CHECK_STAGES[-1][0], examples, key=lambda row: row.key)
    golds = list(map(scorer.parse_gold, rows))
    correct_cases = list(map(ScorerInput, rows, golds, golds, strict=True))
    mismatched_cases = [
        ScorerInput(row, _select_mismatched_answer(golds, index), golds[index])
        for index, row in enumerate(rows)
    ]
    for row_count, min_difference in JUDGE_CHECK_STAGES:
        correct = _request_verdicts(scorer, correct_cases[:row_count])
        mismatched = _request_verdicts(scorer, mismatched_cases[:row_count])
        # If the judge rejects every request, the evaluation reports that with its cause.
        if not (correct and mismatched) or fmean(correct) - fmean(mismatched) >= min_difference:
            return
    raise RunError(
        f"the judge cannot tell right from wrong: it accepted {sum(mismatched):.0f} of "
        f"{len(mismatched)} mismatched answers and {sum(correct):.0f} of {len(correct)} gold "
        f"answers, starting at {rows[0].source}; make task.rubric require agreement with the "
        "reference answer, or choose another judge"
    )


def _select_mismatched_answer(golds: Sequence[str], index: int) -> str:
    """Return the least similar of the next few other answers, since a similar one may be right."""
    gold = golds[index]
    other_golds = [other for other in (*golds[index:], *golds[:index]) if other != gold]
    return min(
        other_golds[:MISMATCH_CANDIDATE_COUNT],
        key=lambda other: fuzz.token_set_ratio(gold, other),
        default=UNRELATED_ANSWER,
    )


def _request_verdicts(scorer: Scorer, cases: Sequence[ScorerInput]) -> list[float]:
    """Return the verdicts on `cases`, without those whose request the judge rejects."""
    metric = scorer.metric
    assert metric.judge
    verdicts = metric.judge.ask(list(filter(None, map(metric.build_judge_query, cases))))
    return [verdict for verdict in verdicts if not isinstance(verdict, RequestFailure)]
