"""Stop a run whose chosen prompt gives one answer to everything, or no correct answer at all."""

from collections import Counter
from collections.abc import Sequence

from explora.core.errors import RunError, mark_private
from explora.core.example import Example
from explora.evaluation.checks import invalidate_suspect_responses
from explora.evaluation.evaluator import Evaluator
from explora.evaluation.records import EvaluationTags, ExampleResult

MIN_CONSTANT_FRACTION = 0.95
MIN_DOMINANT_ANSWER_FRACTION = 0.9
"""An answer that is correct for this fraction of the rows may be given to all of them."""
CONFIRMATION_ROWS = 20
_REMEDY = "nothing was published. Check task.instruction, task.answer, task.metric and the model"


def check_not_degenerate(
    results: Sequence[ExampleResult], evaluator: Evaluator, other_rows: Sequence[Example]
) -> None:
    """Raise `RunError` if one prompt's test `results` all score 0, or nearly all have one answer.

    A small test split may lack the rarer answers, so a constant answer is first confirmed on those
    of `other_rows` for which it is wrong. A server's repeated responses are invalidated.
    """
    if not results:
        return
    if (answer := _find_constant_answer(results, evaluator, other_rows)) is not None:
        count = sum(result.answer == answer for result in results)
        problem = (
            f"gives one answer to everything ({mark_private(repr(answer[:60]))} on {count} of "
            f"{len(results)} test rows), although the gold answers vary"
        )
    elif all(result.loss >= 1 for result in results):
        first = results[0]
        comparison = f"{(first.answer or '')[:60]!r} instead of {first.example.answer[:60]!r}"
        problem = (
            f"scores 0% on {len(results)} test rows (on {first.example.source} it answers "
            f"{mark_private(comparison)})"
        )
    else:
        return
    if model_results := [result for result in results if result.generations]:
        invalidate_suspect_responses(model_results, evaluator)
    raise RunError(f"the chosen prompt {problem}, so {_REMEDY}")


def _find_constant_answer(
    results: Sequence[ExampleResult], evaluator: Evaluator, other_rows: Sequence[Example]
) -> str | None:
    """Return the answer that the prompt gives to nearly every row, unless the data justifies it."""
    ((answer, count),) = Counter(result.answer for result in results).most_common(1)
    if answer is None or count < MIN_CONSTANT_FRACTION * len(results):
        return None
    scorer = evaluator.scorer

    def is_wrong(row: Example) -> bool:
        return not scorer.metric.answer_format.is_match(answer, scorer.parse_gold(row))

    rows = [*other_rows, *(result.example for result in results)]
    wrong_rows = list(filter(is_wrong, rows))
    # A custom metric or a judge may accept an answer that differs from the gold one.
    mean_score = sum(1 - result.loss for result in results) / len(results)
    accuracy = max(1 - len(wrong_rows) / len(rows), mean_score)
    if accuracy >= MIN_DOMINANT_ANSWER_FRACTION:
        return None
    confirmations = evaluator.evaluate_prompt(
        results[0].prompt, wrong_rows[:CONFIRMATION_ROWS], EvaluationTags("search")
    )
    repeat_count = sum(result.answer == answer for result in confirmations)
    return answer if repeat_count >= MIN_DOMINANT_ANSWER_FRACTION * len(confirmations) else None
