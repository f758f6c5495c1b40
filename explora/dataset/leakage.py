"""Detect data that invalidates the measured accuracy: target leakage and hidden test labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from explora.config import Config
from explora.core.errors import InputError, mark_private
from explora.core.example import normalize_text
from explora.dataset.sources import redact_url
from explora.dataset.splits import Dataset

LEAKAGE_SAMPLE_ROWS = 500
MIN_LEAKAGE_FRACTION = 0.9
MIN_ROWS_PER_VALUE = 5
_LIST_MARKER_PATTERN = re.compile(r"^(\(?\w[).:]|-) ?")


def check_held_out_answers(dataset: Dataset, config: Config) -> None:
    """Raise `InputError` if no prompt could score on `data.validation` or `data.test`.

    Publishers often replace the answers of a test file by one placeholder, such as -1.
    """
    answer_format = config.task.build_answer_format(dataset.labels)
    for role in dataset.held_out_row_counts:
        rows = dataset.splits[role]
        golds = {row.answer for row in rows}
        if dataset.labels:
            is_unusable = not any(
                answer_format.find_label(label)
                for gold in golds
                for label in answer_format.split_labels(gold)
            )
            cause = "none of its answers is among the labels"
        else:
            is_unusable = len(golds) == 1 and golds.isdisjoint(
                row.answer for row in dataset.splits["candidates"]
            )
            cause = "all of its rows have one answer"
        if is_unusable:
            raise InputError(
                f"{redact_url(config.data.file_locations[role])}: {cause} ({rows[0].source} has "
                f"{mark_private(repr(rows[0].answer[:60]))}), so no prompt could score on it; "
                f"correct them, or leave out data.{role} to hold out training rows"
            )


def find_leakage_warnings(dataset: Dataset, config: Config) -> list[str]:
    """Return a warning for each input that reveals the answer. No warning quotes a row."""
    rows = dataset.splits["validation"][:LEAKAGE_SAMPLE_ROWS]
    answer_format = config.task.build_answer_format(dataset.labels)
    golds = [next(iter(answer_format.split_labels(row.answer)), "") for row in rows]
    warnings = []
    for name in config.task.inputs:
        values = [row.inputs[name] for row in rows]
        if _reveals_answers(values, golds):
            cause = "contains the answer in nearly every row, which is valid only for extraction"
        elif is_answer_determined(values, golds):
            cause = "has few distinct values, and each determines the answer"
        else:
            continue
        warnings.append(f"Warning: the input {name!r} may leak the answer: it {cause}.")
    return warnings


def is_answer_determined(values: Sequence[str], answers: Sequence[str]) -> bool:
    """Return whether `values` has few distinct values, which almost determine `answers`."""
    answer_counts_by_value: dict[str, Counter[str]] = defaultdict(Counter)
    for value, answer in zip(values, answers, strict=True):
        answer_counts_by_value[value][answer] += 1
    error_count = sum(
        counts.total() - max(counts.values()) for counts in answer_counts_by_value.values()
    )
    majority_error_count = len(answers) - max(Counter(answers).values())
    return (
        len(answer_counts_by_value) * MIN_ROWS_PER_VALUE <= len(answers)
        and error_count < 0.05 * majority_error_count
    )


def _reveals_answers(values: Sequence[str], answers: Sequence[str]) -> bool:
    """Return whether most `values` contain their own answer, and few contain another row's.

    A list of options contains its answer as one of several lines, which is not leakage.
    """
    pairs = [(value, answer) for value, answer in zip(values, answers, strict=True) if answer]
    pairs = pairs[:: len(pairs) // LEAKAGE_SAMPLE_ROWS + 1]
    own_match_count = sum(_contains_answer(value, answer) for value, answer in pairs)
    other_matches = [
        _contains_answer(value, other_answer)
        for (value, answer), (_, other_answer) in zip(pairs, reversed(pairs), strict=True)
        if other_answer != answer
    ]
    return (
        bool(other_matches)
        and own_match_count >= MIN_LEAKAGE_FRACTION * len(pairs)
        and sum(other_matches) < len(other_matches) / 2
    )


def _contains_answer(text: str, answer: str) -> bool:
    lines, answer = [normalize_text(line) for line in text.splitlines()], normalize_text(answer)
    if len(lines) > 1 and answer in (
        *lines,
        *(_LIST_MARKER_PATTERN.sub("", line) for line in lines),
    ):
        return False
    return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", " ".join(lines)))
