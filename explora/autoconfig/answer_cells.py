"""Interpret answer cells that hold a list of answers, or a placeholder for no answer."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from explora.autoconfig.columns import ColumnSample, quote_sql_literal
from explora.autoconfig.roles import AmbiguityError
from explora.autoconfig.table_sample import TableSample
from explora.core.example import format_value
from explora.dataset.readers import Record

_DASH_PATTERN = re.compile(r"[-\u2010-\u2015\u2212]{1,3}")
_ALTERNATIVE_SEPARATORS = ("|", ";")
MIN_JOINED_FRACTION = 0.3


@dataclass(frozen=True)
class AcceptedAnswers:
    """The values of `task.answer` and `task.accepted_answers`."""

    answer_name: str
    list_name: str
    list_sql: str | None = None
    """The expression that produces the list, if the file stores it in another form."""

    def has_aliases(self, records: Sequence[Record]) -> bool:
        """Return whether a list in `records` has an item that is no record's answer."""
        answers = set(ColumnSample.from_records(self.answer_name, records).texts)
        lists = ColumnSample.from_records(self.list_name, records).list_values
        return any(format_value(item) not in answers for items in lists for item in items)


def find_accepted_answers(answer: ColumnSample, sample: TableSample) -> AcceptedAnswers | None:
    """Return the columns to use if a row has several answers, any one of which is correct.

    Raise `AmbiguityError` if a list in `answer` could equally be one answer with several parts.
    """
    if answer.name.endswith(".0"):
        return _describe_answer_list(sample.get_column(answer.name.removesuffix(".0")))
    accepted_answers = _describe_answer_list(answer)
    if not accepted_answers or not (has_list_answers(answer) or _find_separator(answer)):
        aliases = (
            column
            for column in sample.columns
            if column.has_role_name("accepted_answers") and any(column.list_values)
        )
        return next((AcceptedAnswers(answer.name, column.name) for column in aliases), None)
    is_label_set = answer.is_categorical and _are_items_recombined(answer)
    if answer.has_role_name("accepted_answers") or (
        answer.has_role_name("likely_accepted_answers") and not is_label_set
    ):
        return accepted_answers
    is_ambiguous = answer.has_role_name("likely_accepted_answers") or (
        any(len(items) > 1 for items in answer.list_values)
        and not any(_has_duplicates_or_objects(items) for items in answer.list_values)
        and (not answer.is_categorical or (answer.normalized_name == "answer" and not is_label_set))
    )
    if is_ambiguous and not sample.overrides.answer:
        question = (
            f"Is {answer.name!r} a complete set, or is any one of its items enough "
            f"({answer.name}.0)?"
        )
        raise AmbiguityError("answer", question, [answer.name, f"{answer.name}.0"])
    return None


def has_list_answers(answer: ColumnSample) -> bool:
    """Return whether `answer` holds lists, unlike text of which a few values resemble one."""
    lists = list(filter(None, answer.list_values))
    if 2 * len(lists) >= len(answer.non_empty_texts) or not lists:
        return bool(lists)
    if answer.has_role_name("accepted_answers", "likely_accepted_answers"):
        return True
    items, single_answers = [item for row in lists for item in row], set(answer.texts)
    return 2 * sum(format_value(item) in single_answers for item in items) >= len(items)


def find_placeholders(answer: ColumnSample) -> list[str]:
    """Return the dashes that stand for no label, unlike the class `-` beside `+` or one label."""
    values = {line for text in answer.non_empty_texts for line in text.split("\n")}
    if not answer.is_categorical:
        values = set(answer.non_empty_texts)
    dashes = set(filter(_DASH_PATTERN.fullmatch, values))
    labels = values - dashes
    has_symbol_labels = answer.is_categorical and not all(
        any(map(str.isalnum, label)) for label in labels
    )
    return [] if len(labels) < 2 or has_symbol_labels else sorted(dashes)


def build_placeholder_sql(answer: ColumnSample, placeholders: list[str]) -> str:
    """Return SQL for `answer` without `placeholders`."""
    placeholders_sql = ", ".join(map(quote_sql_literal, placeholders))
    if all(isinstance(cell, list | None) for cell in answer.cells):
        items_sql = f"{answer.sql_expression}::VARCHAR[]"
        return f"[a for a in {items_sql} if trim(a) NOT IN ({placeholders_sql})]"
    value_sql = answer.sql_expression
    return f"if(trim({value_sql}) IN ({placeholders_sql}), NULL, {value_sql})"


def _describe_answer_list(column: ColumnSample) -> AcceptedAnswers | None:
    """Return how to read `column` as a list of text, or None if it is no such list."""
    items = [item for row in column.list_values for item in row]
    value_sql = column.sql_expression
    if items and all(isinstance(item, dict) for item in items):
        if not all(item.keys() - {"answer_start", "answer_end"} == {"text"} for item in items):
            return None
        list_sql = f"{value_sql}->>'$[*].text'"
    elif any(isinstance(item, list | dict) for item in items):
        return None
    elif items and all(isinstance(cell, list | None) for cell in column.cells):
        return AcceptedAnswers(f"{column.name}.0", column.name)
    elif items:
        list_sql = f"coalesce(try_cast({value_sql} AS VARCHAR[]), [{value_sql}])"
    elif separator := _find_separator(column):
        list_sql = f"[trim(a) for a in split({value_sql}, '{separator}') if trim(a) <> '']"
    else:
        return None
    name = "accepted_answers" if column.is_nested else column.name
    return AcceptedAnswers(f"{name}.0", name, list_sql)


def _find_separator(column: ColumnSample) -> str | None:
    """Return the separator of a table cell such as `Split|City of Split` under a plural name."""
    if not (
        column.normalized_name.endswith(("answers", "aliases")) and column.mean_word_count < 15
    ):
        return None
    texts = column.non_empty_texts
    separators = (
        separator
        for separator in _ALTERNATIVE_SEPARATORS
        if sum(separator in text for text in texts) > MIN_JOINED_FRACTION * len(texts)
    )
    return next(separators, None)


def _has_duplicates_or_objects(items: list[object]) -> bool:
    return len(set(map(str, items))) < len(items) or any(
        isinstance(item, list | dict) for item in items
    )


def _are_items_recombined(answer: ColumnSample) -> bool:
    """Return whether most items occur in several combinations, as labels do and aliases do not."""
    combinations = {frozenset(map(str, items)) for items in answer.list_values if items[1:]}
    combination_counts = Counter(item for items in combinations for item in items)
    return 2 * sum(count > 1 for count in combination_counts.values()) > len(combination_counts)
