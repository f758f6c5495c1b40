"""Error analysis of a prompt's test results: by row, by label and by JSON field."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from explora.core.results import LabelMetrics
from explora.parsing import AnswerFormat
from explora.parsing.entity_lists import align_fields
from explora.report.page.queries import StoredTestResult

UNPARSED_TAG = "no readable answer"
TRUNCATED_TAG = "cut off"
OMITTED_LABEL_TAG = "left out"
UNLISTED_LABEL_TAG = "no listed label"


@dataclass(frozen=True)
class FieldMismatch:
    """A field in which a JSON answer differs from the gold answer. None means it is absent."""

    field: str
    expected: str | None
    predicted: str | None


@dataclass(frozen=True)
class IncorrectPrediction:
    """A test result with a positive loss, with both answers formatted for display."""

    result: StoredTestResult
    expected: str
    predicted: str | None
    mismatches: list[FieldMismatch]
    tags: list[str]
    """The values by which the page filters the predictions."""


@dataclass(frozen=True)
class LabelErrorSummary:
    """The test metrics of one label."""

    label: str
    row_count: int
    recall: float
    precision: float | None
    """None if the label was never predicted."""
    confusions: list[tuple[str, int]]
    """What was predicted instead, with the row count, most frequent first."""

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall, or 0 without a correct prediction."""
        if not self.precision:
            return 0
        return 2 * self.precision * self.recall / (self.precision + self.recall)


def list_incorrect_predictions(
    test_results: Sequence[StoredTestResult], answer_format: AnswerFormat
) -> list[IncorrectPrediction]:
    """Analyze the `test_results` that have a positive loss, preserving their order."""
    return [_analyze_result(result, answer_format) for result in test_results if result.loss > 0]


def rank_labels_by_f1(
    metrics_by_label: Mapping[str, LabelMetrics],
    incorrect_predictions: Sequence[IncorrectPrediction],
    answer_format: AnswerFormat,
) -> list[LabelErrorSummary]:
    """Summarize each label that has test rows, in ascending order of F1."""
    confusions: dict[str, Counter[str]] = defaultdict(Counter)
    for prediction in incorrect_predictions:
        gold_labels, predicted_labels = _extract_label_sets(prediction.result, answer_format)
        if false_positives := predicted_labels - gold_labels:
            substitutes = sorted(false_positives)
        elif prediction.predicted is None:
            substitutes = [UNPARSED_TAG]
        else:
            substitutes = [OMITTED_LABEL_TAG if predicted_labels else UNLISTED_LABEL_TAG]
        for label in gold_labels - predicted_labels:
            confusions[label].update(substitutes)
    summaries = [
        LabelErrorSummary(
            label=label,
            row_count=metrics["examples"],
            recall=metrics["recall"] or 0,
            precision=metrics.get("precision"),
            confusions=confusions[label].most_common(),
        )
        for label, metrics in metrics_by_label.items()
        if metrics["examples"]
    ]
    return sorted(summaries, key=lambda summary: (summary.f1, -summary.row_count, summary.label))


def count_field_errors(
    incorrect_predictions: Sequence[IncorrectPrediction],
) -> list[tuple[str, int]]:
    """Return each JSON field with the number of rows in which it is wrong, most frequent first."""
    return Counter(
        field
        for prediction in incorrect_predictions
        for field in _list_distinct_fields(prediction.mismatches)
    ).most_common()


def _analyze_result(result: StoredTestResult, answer_format: AnswerFormat) -> IncorrectPrediction:
    answer = result.predicted_answer
    mismatches = []
    if answer_format.supports_schema and answer and answer_format.parse_gold(answer):
        mismatches = _find_field_mismatches(json.loads(result.gold_answer), json.loads(answer))
    gold_labels, predicted_labels = _extract_label_sets(result, answer_format)
    tags = [f"expected {label}" for label in sorted(gold_labels - predicted_labels)]
    tags += [f"wrong {field}" for field in _list_distinct_fields(mismatches)]
    if answer is None:
        tags.append(UNPARSED_TAG)
    if result.is_truncated:
        tags.append(TRUNCATED_TAG)
    return IncorrectPrediction(
        result=result,
        expected=answer_format.format_answer(result.gold_answer),
        predicted=None if answer is None else answer_format.format_answer(answer),
        mismatches=mismatches,
        tags=tags,
    )


def _extract_label_sets(
    result: StoredTestResult, answer_format: AnswerFormat
) -> tuple[frozenset[str], frozenset[str]]:
    """Return the gold and the predicted labels. Both are empty for a task without labels."""
    if not answer_format.labels_by_key:
        return frozenset(), frozenset()
    return (
        answer_format.extract_labels(answer_format.parse_gold(result.gold_answer) or ""),
        answer_format.extract_labels(result.predicted_answer or ""),
    )


def _find_field_mismatches(expected: object, predicted: object) -> list[FieldMismatch]:
    predicted_values, expected_values = align_fields(predicted, expected)
    return [
        FieldMismatch(
            field=".".join(key for key in path if isinstance(key, str)) or "item",
            expected=_unescape_json(expected_values.get(path)),
            predicted=_unescape_json(predicted_values.get(path)),
        )
        for path in expected_values | predicted_values
        if expected_values.get(path) != predicted_values.get(path)
    ]


def _list_distinct_fields(mismatches: Sequence[FieldMismatch]) -> list[str]:
    return list(dict.fromkeys(mismatch.field for mismatch in mismatches))


def _unescape_json(json_text: str | None) -> str | None:
    return json_text and json.dumps(json.loads(json_text), ensure_ascii=False)
