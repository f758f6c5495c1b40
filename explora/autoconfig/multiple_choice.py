"""Detect multiple-choice options, and build the SQL that labels them with letters."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from explora.autoconfig.columns import ColumnSample, quote_sql_literal
from explora.autoconfig.presets import is_role_name
from explora.core.errors import InputError
from explora.core.example import format_value

OPTION_LETTER_PATTERN = r"\(?[A-Ja-j][).]?"
OPTION_REFERENCE_PATTERN = rf"{OPTION_LETTER_PATTERN}|\d"
_NUMBERED_OPTIONS_PATTERN = r"(?s).*(?<!\w)1[).:].*(?<!\w)2[).:].*"
_LETTERED_OPTIONS_PATTERN = r"(?s).*(?<!\w)[Aa] ?['\"]?[).:].*(?<!\w)[Bb] ?['\"]?[).:].*"
_TEXT_KEYS = ("text", "value", "content", "option")
_LABEL_KEYS = ("label", "key", "letter", "id")


@dataclass(frozen=True)
class LetteredOptionsSql:
    """SQL for the lettered options, and for the answer's letter if the answer needs conversion."""

    options_sql: str
    answer_sql: str | None


@dataclass(frozen=True)
class _OptionList:
    """The options as a SQL list, their sampled texts per row, and SQL for their own labels."""

    sql: str
    rows: list[list[str]]
    labels_sql: str | None = None


def find_option_columns(
    columns: Sequence[ColumnSample], answer: ColumnSample
) -> list[ColumnSample]:
    """Return the one column with all options, one column per option, or an empty list."""
    is_reference = answer.matches_value_pattern(OPTION_REFERENCE_PATTERN)
    if named_columns := [
        column
        for column in columns
        if column.has_role_name("options") and (column.has_multiple_values or is_reference)
    ]:
        return named_columns[:1]
    columns_by_prefix: dict[str, dict[str, ColumnSample]] = defaultdict(dict)
    for column in columns:
        name_match = re.fullmatch(r"(.*?)_?([a-j\d])", column.normalized_name)
        if name_match and is_role_name("option", name_match[1]):
            columns_by_prefix[name_match[1]][name_match[2]] = column
    for columns_by_suffix in columns_by_prefix.values():
        suffixes = "".join(sorted(columns_by_suffix))
        if len(suffixes) > 1 and suffixes in "0123456789 abcdefghij" and suffixes[0] in "01a":
            return [columns_by_suffix[suffix] for suffix in suffixes]
    list_columns = [
        column
        for column in columns
        if all(len(items) > 1 for items in column.list_values) and not column.has_role_name("input")
    ]
    return (
        list_columns
        if len(list_columns) == 1 and answer.matches_value_pattern(OPTION_LETTER_PATTERN)
        else []
    )


def has_option_letters(inputs: Sequence[ColumnSample]) -> bool:
    """Return whether the names or values of `inputs` already label options with letters."""
    suffixes = {
        column.normalized_name[-1:]
        for column in inputs
        if is_role_name("option", column.normalized_name[:-1].rstrip("_"))
    }
    return {"a", "b"} <= suffixes or any(
        column.matches_value_pattern(_LETTERED_OPTIONS_PATTERN, 0.9) for column in inputs
    )


def build_lettered_options_sql(
    options: Sequence[ColumnSample], answer: ColumnSample
) -> LetteredOptionsSql | None:
    """Return the SQL that letters `options` and `answer`, or None if they need no conversion.

    Raise `InputError` if the options cannot be separated, or if it is ambiguous whether `answer` is
    a 0-based or a 1-based index.
    """
    option_list = _build_option_list(options)
    if (
        answer.matches_value_pattern(OPTION_LETTER_PATTERN)
        and has_option_letters(options)
        and not (option_list and option_list.labels_sql)
    ):
        return None
    if option_list is None:
        is_keyed = any(isinstance(cell, dict) for cell in options[0].cells)
        if answer.matches_value_pattern(OPTION_REFERENCE_PATTERN) and not (
            is_keyed or options[0].matches_value_pattern(_NUMBERED_OPTIONS_PATTERN)
        ):
            raise InputError(
                f"{options[0].name!r} is not a list, so the options that {answer.name!r} indexes "
                "cannot be separated; save them as a JSON list, or in one column each"
            )
        return None
    options_sql = f"[chr(64 + i::INT) || ') ' || o for o, i in {option_list.sql} if o <> '']"
    if option_list.labels_sql and answer.matches_value_pattern(OPTION_REFERENCE_PATTERN):
        return LetteredOptionsSql(
            options_sql,
            f"chr(64 + list_position({option_list.labels_sql}, {answer.sql_expression}))",
        )
    if answer.matches_value_pattern(OPTION_LETTER_PATTERN):
        if answer.matches_value_pattern("[A-J]", 1):
            return LetteredOptionsSql(options_sql, None)
        return LetteredOptionsSql(options_sql, f"upper(trim({answer.sql_expression}, ' ().'))")
    pairs = [
        (text, row)
        for text, row in zip(answer.texts, option_list.rows, strict=True)
        if text and row
    ]
    if not answer.matches_value_pattern(r"-1|\d") or all(text in row for text, row in pairs):
        return None
    is_zero_based = any(text == "0" for text, _ in pairs)
    is_one_based = any(text == str(len(row)) for text, row in pairs)
    if is_zero_based == is_one_based:
        raise InputError(
            f"{answer.name!r} indexes the options, but could count from 0 or from 1; "
            "write the answers as letters"
        )
    letters_sql = quote_sql_literal(ascii_uppercase[: max(map(len, option_list.rows))])
    position_sql = f"try_cast({answer.sql_expression} AS INT){' + 1' * is_zero_based}"
    return LetteredOptionsSql(
        options_sql,
        f"if({position_sql} > 0, {letters_sql}[{position_sql}], {answer.sql_expression})",
    )


def _build_option_list(options: Sequence[ColumnSample]) -> _OptionList | None:
    """Accept one column per option, a list, a list of objects, or an object of parallel lists."""
    if len(options) > 1:
        rows = [list(row) for row in zip(*(column.texts for column in options), strict=True)]
        return _OptionList(f"[{', '.join(column.sql_expression for column in options)}]", rows)
    column = options[0]
    first_cell = next((cell for cell in column.cells if cell), None)
    first_item = next((items[0] for items in column.list_values if items), None)
    has_parallel_lists = isinstance(first_cell, dict)
    first_object = first_cell if has_parallel_lists else first_item
    if not isinstance(first_object, dict):
        rows = [list(map(format_value, items)) for items in column.list_values]
        if not any(len(row) > 1 for row in rows):
            return None
        return _OptionList(f"{column.sql_expression}::VARCHAR[]", rows)
    text_key = next((key for key in _TEXT_KEYS if key in first_object), None)
    label_key = next((key for key in _LABEL_KEYS if key in first_object), None)
    if text_key is None:
        return None

    def build_field_sql(key: str) -> str:
        json_path = f"$.{key}[*]" if has_parallel_lists else f"$[*].{key}"
        return f"({column.sql_expression}->>'{json_path}')"

    def extract_texts(cell: object, items: Sequence[object]) -> list[str]:
        if isinstance(cell, dict):
            return list(map(format_value, cell.get(text_key) or ()))
        return [format_value(item.get(text_key)) for item in items if isinstance(item, dict)]

    rows = list(map(extract_texts, column.cells, column.list_values, strict=True))
    return _OptionList(build_field_sql(text_key), rows, label_key and build_field_sql(label_key))
