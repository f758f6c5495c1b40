"""The leaf fields of a JSON answer, and its field signature, which a classifier can predict."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

FieldPath = tuple[str | int, ...]
"""The object keys and array indexes that lead to a field."""

MAX_CATEGORICAL_FIELDS = 20
MAX_SINGLETON_VALUE_RATE = 0.03
MAX_SINGLETON_SIGNATURE_RATE = 0.05
_EMPTY_JSON_VALUES = {"null", '""', "[]", "{}"}


def iter_json_fields(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, str]]:
    """Yield the path and the JSON text of each leaf field of `value`.

    As JSON text, `true` differs from `1`. A nested array that contains no object is one field.
    """
    is_root = not path
    if isinstance(value, dict) and (is_root or value):
        for key, item in value.items():
            yield from iter_json_fields(item, (*path, key))
    elif isinstance(value, list) and (is_root or any(isinstance(item, dict) for item in value)):
        for index, item in enumerate(value):
            yield from iter_json_fields(item, (*path, index))
    else:
        yield path, json.dumps(value, ensure_ascii=False)


def compute_field_signature(answer: str, categorical_fields: Collection[str]) -> str:
    """Return the names of the non-empty fields of `answer`, with the categorical ones' values."""
    return _format_signature(_parse_non_empty_fields(answer), categorical_fields)


def find_categorical_fields(answers: Sequence[str]) -> list[str]:
    """Return the names of the fields whose values recur across `answers`.

    Fields are added greedily, by ascending number of distinct values. A field is skipped if it
    would make too many signatures unique.
    """
    records = list(map(_parse_non_empty_fields, answers))
    values_by_field = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values_by_field[name].append(value)
    by_frequency = sorted(values_by_field, key=lambda name: (-len(values_by_field[name]), name))
    by_cardinality = sorted(
        by_frequency[:MAX_CATEGORICAL_FIELDS],
        key=lambda name: (len(set(values_by_field[name])), name),
    )
    categorical_fields: list[str] = []
    for name in by_cardinality:
        signatures = (_format_signature(record, [*categorical_fields, name]) for record in records)
        if (
            compute_singleton_rate(values_by_field[name]) <= MAX_SINGLETON_VALUE_RATE
            and compute_singleton_rate(signatures) <= MAX_SINGLETON_SIGNATURE_RATE
        ):
            categorical_fields.append(name)
    return categorical_fields


def compute_singleton_rate(texts: Iterable[str]) -> float:
    """Return the fraction of `texts` that occur exactly once.

    This is the Good-Turing estimate of the probability that the next text is unseen.
    """
    counts = Counter(texts)
    return sum(count == 1 for count in counts.values()) / counts.total()


def _parse_non_empty_fields(answer: str) -> dict[str, str]:
    return {
        ".".join(map(str, path)): value
        for path, value in iter_json_fields(json.loads(answer))
        if value not in _EMPTY_JSON_VALUES
    }


def _format_signature(record: Mapping[str, str], categorical_fields: Collection[str]) -> str:
    terms = (
        f"{name}={value}" if name in categorical_fields else name for name, value in record.items()
    )
    return ", ".join(sorted(terms))
