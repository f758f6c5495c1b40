"""The alternative gold answers of a row, from the column that `task.accepted_answers` names."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from explora.core.errors import InputError
from explora.core.example import Example, normalize_text
from explora.parsing import AnswerFormat

_MISSING = object()


def expand_accepted_answers(
    example: Example, column: str | None, answer_format: AnswerFormat
) -> list[Example]:
    """Return `example`, followed by a copy of it for each other accepted answer in `column`.

    The cell is a list, a list as JSON text, or one answer. Empty items are no answers.
    """
    cell = _find_cell(example.columns, column) if column else None
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    items = cell if isinstance(cell, list) else [cell]
    answers = dict.fromkeys(
        answer_format.convert_cell(item) for item in items if item not in (None, "")
    )
    others = (answer for answer in answers if answer and answer != example.answer)
    return [example, *(replace(example, answer=answer) for answer in others)]


def validate_accepted_answers(examples: Sequence[Example], column: str | None) -> None:
    """Raise `InputError` if `column` is set and none of `examples` has it."""
    if not (column and examples):
        return
    if all(_find_cell(example.columns, column, _MISSING) is _MISSING for example in examples):
        raise InputError(
            f"task.accepted_answers: none of {len(examples)} rows, starting at "
            f"{examples[0].source}, has a column {column!r}"
        )


def _find_cell(columns: Any, name: str, default: object = None) -> Any:
    """Return the value at the dotted `name`. `Example.columns` nests only objects on that path."""
    if not isinstance(columns, dict):
        return default
    values = {normalize_text(key): value for key, value in columns.items()}
    if (name := normalize_text(name)) in values:
        return values[name]
    parent_name, _, child_name = name.partition(".")
    return _find_cell(values.get(parent_name), child_name, default)
