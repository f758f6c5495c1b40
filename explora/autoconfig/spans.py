"""Recognize entities that are stored as character offsets or per-token tags, and convert them.

Either way the answer becomes a list of objects with `text` and `label`, in the order of the text.
"""

import glob
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from explora.autoconfig.columns import ColumnSample, quote_sql_literal
from explora.autoconfig.presets import ExportPreset
from explora.autoconfig.roles import AmbiguityError
from explora.autoconfig.table_sample import TableSample
from explora.core.example import format_value
from explora.dataset.labels import MAX_LABELS
from explora.dataset.readers import quote_sql_identifier
from explora.dataset.token_tags import OUTSIDE_TAG, decode_tags, is_positional_tag

MIN_VALID_FRACTION = 0.9
_START_KEYS = ("start", "start_offset", "startOffset", "start_char", "start_index", "begin", "from")
_END_KEYS = ("end", "end_offset", "endOffset", "end_char", "end_index", "stop", "to")
_LABEL_KEYS = ("label", "labels", "type", "tag", "entity_type", "entity_group", "entity")
_CHUNK_TAGS = {"B-NP", "I-NP", "B-VP", "I-VP", "B-PP"}


@dataclass(frozen=True)
class _SpanKeys:
    """The keys of a span object, or the indices of a span triple."""

    start: str | int
    end: str | int
    label: str | int

    def parse_span(self, span: Any) -> tuple[int, int, str] | None:
        """Return the start, end and label of `span`, or None if it has another form."""
        try:
            label = format_value(span[self.label]).partition("\n")[0]
            return int(span[self.start]), int(span[self.end]), label
        except LookupError, TypeError, ValueError:
            return None


def convert_offset_spans(sample: TableSample) -> ExportPreset | None:
    """Replace a column of character offsets by the trimmed text that they select."""
    for column in sample.answer_candidates:
        if not (keys := _find_span_keys(column)):
            continue
        spans = [list(filter(None, map(keys.parse_span, row))) for row in column.list_values]
        # Some tools store the index of a span's last character as its end.
        alignment, text, end_shift = max(
            (
                (_compute_alignment(text, spans, end_shift), text, end_shift)
                for end_shift in (0, 1)
                for text in sample.columns
                if text.name != column.name and not text.is_metadata
            ),
            key=lambda candidate: candidate[0],
            default=(0, column, 0),
        )
        if alignment:
            name = "entities" if column.is_nested else column.name
            query = sample.extend_query({name: _build_spans_sql(column, keys, text, end_shift)})
            labels = (label for row in spans for *_, label in row)
            return _build_preset(sample, query, text.name, column, name, labels)
    return None


def convert_token_tags(sample: TableSample) -> ExportPreset | None:
    """Replace a column of tokens and one of their tags by the sentence and its entities.

    Raise `AmbiguityError` if several columns tag entities.
    """
    tags_by_column = {
        column: tags
        for column in sample.answer_candidates
        if _are_span_tags(tags := _split_cells(column, sample.class_names.get(column.name, ())))
    }
    if len(tags_by_column) > 1:
        tags_by_column = {
            column: rows
            for column, rows in tags_by_column.items()
            if not any(_CHUNK_TAGS.intersection(row) for row in rows)
        }
    if len(tags_by_column) > 1:
        names = [column.name for column in tags_by_column]
        raise AmbiguityError("answer", "Which column tags the entities?", names)
    for column, tag_rows in tags_by_column.items():
        if not (tokens := _find_token_column(sample, column, tag_rows)):
            return None
        tokens_sql = _build_list_sql(tokens)
        tags_sql = _build_list_sql(column)
        if class_names := sample.class_names.get(column.name):
            names_sql = ", ".join(map(quote_sql_literal, class_names))
            tags_sql = f"[[{names_sql}][if(n::INT < 0, NULL, n::INT + 1)] for n in {tags_sql}]"
        name = column.name if sample.overrides.answer and not column.is_nested else "entities"
        query = sample.extend_query(
            {
                "text": f"array_to_string({tokens_sql}, ' ')",
                name: f"decode_tags({tokens_sql}, {tags_sql})::JSON",
            }
        )
        all_tags = sorted({tag for row in tag_rows for tag in row} - {""})
        labels = (span["label"] for span in json.loads(decode_tags(all_tags, all_tags) or "[]"))
        return _build_preset(sample, query, "text", column, name, labels)
    return None


def _build_preset(
    sample: TableSample,
    query: str,
    text_name: str,
    original_column: ColumnSample,
    answer_name: str,
    labels: Iterable[str],
) -> ExportPreset:
    """Return the preset for the converted spans, and for any label of the whole text."""
    other_answers = [
        column.name
        for column in sample.answer_candidates
        if column.name != original_column.name
        and column.has_role_name("answer", "likely_answer")
        and column.is_categorical
        and column.mean_word_count < 3
    ]
    instruction = "List the entities in the text, each with its text and label."
    if len(distinct_labels := sorted(set(labels))) <= MAX_LABELS:
        instruction += f" The labels are: {', '.join(distinct_labels)}."
    return sample.preset.with_updates(
        name=sample.preset.name or "entity annotations",
        query=query,
        inputs=[glob.escape(text_name)],
        required_inputs=[text_name],
        answers=[glob.escape(name) for name in dict.fromkeys([answer_name, *other_answers])],
        renamed_answers={original_column.name: answer_name},
        instruction=instruction,
    )


def _find_span_keys(column: ColumnSample) -> _SpanKeys | None:
    spans = [span for row in column.list_values for span in row]
    if spans and isinstance(spans[0], dict):
        start, end, label = (
            next((key for key in keys if key in spans[0]), "")
            for keys in (_START_KEYS, _END_KEYS, _LABEL_KEYS)
        )
        candidates = [_SpanKeys(start, end, label)]
    elif spans and isinstance(spans[0], list | tuple) and len(spans[0]) >= 3:
        candidates = [_SpanKeys(0, 1, 2), _SpanKeys(1, 2, 0)]
    else:
        return None
    for keys in candidates:
        valid_count = sum(
            span[0] < span[1] + 1 and not span[2].replace(".", "").isdigit()
            for span in map(keys.parse_span, spans)
            if span
        )
        if valid_count >= MIN_VALID_FRACTION * len(spans):
            return keys
    return None


def _compute_alignment(
    text: ColumnSample, spans: Sequence[Sequence[tuple[int, int, str]]], end_shift: int
) -> int:
    """Count the span edges that split no word of `text`, plus 1; or 0 if the spans do not fit."""
    edges = [
        (cell if isinstance(cell, str) else "", offset)
        for cell, row in zip(text.cells, spans, strict=True)
        for start, end, _ in row
        for offset in (start, end + end_shift)
    ]
    if sum(offset <= len(cell) for cell, offset in edges) < MIN_VALID_FRACTION * len(edges):
        return 0
    pairs = (cell[offset - 1 : offset + 1] for cell, offset in edges)
    # Words in a script without spaces have no visible boundary, so only ASCII is evidence.
    return 1 + sum(not (len(pair) == 2 and pair.isascii() and pair.isalnum()) for pair in pairs)


def _build_spans_sql(
    column: ColumnSample, keys: _SpanKeys, text: ColumnSample, end_shift: int
) -> str:
    spans_sql = column.sql_expression
    if any(isinstance(cell, str) and "'" in cell and '"' not in cell for cell in column.cells):
        spans_sql = f"""translate({spans_sql}, '''()', '"[]')"""  # Python literals in a table
    spans_sql = f"nullif({spans_sql}, '')::JSON::JSON[]"
    if "[]" not in map(str, column.cells):  # the file omits the spans of a text that has none
        spans_sql = f"coalesce({spans_sql}, [])"
    start_sql, end_sql, label_sql = (f"s->>{key!r}" for key in (keys.start, keys.end, keys.label))
    if keys.label == "labels":
        label_sql = "s->>'$.labels[0]'"
    slice_sql = f"{text.sql_expression}[s.start + 1 : s.stop{' + 1' * end_shift}]"
    return (
        rf"to_json([{{'text': regexp_replace({slice_sql}, '^\s+|\s+$', '', 'g'), 'label': s.label}}"
        f"\n    for s in list_sort([{{'start': ({start_sql})::INT, 'stop': ({end_sql})::INT, "
        f"'label': {label_sql}}}\n    for s in {spans_sql}])])"
    )


def _split_cells(column: ColumnSample, class_names: Sequence[str] = ()) -> list[list[str]]:
    """Return the items of each cell, which is a list or space-separated text."""
    names_by_index = {str(index): name for index, name in enumerate(class_names)}
    rows = column.list_values if any(column.list_values) else map(str.split, column.texts)
    return [[names_by_index.get(item, item) for item in map(format_value, row)] for row in rows]


def _build_list_sql(column: ColumnSample) -> str:
    if any(isinstance(cell, list) for cell in column.cells) and not column.is_nested:
        return f"{quote_sql_identifier(column.name)}::VARCHAR[]"
    if any(column.list_values):
        return f"try_cast({column.sql_expression} AS VARCHAR[])"
    return rf"regexp_extract_all({column.sql_expression}, '\S+')"


def _are_span_tags(rows: Sequence[Sequence[str]]) -> bool:
    """Accept positional tags, and bare labels between which `O` is the most common tag."""
    tags = [tag for row in rows for tag in row]
    if len(tags) < 2 * len(rows) or set(tags) <= {OUTSIDE_TAG}:
        return False
    outside_count = tags.count(OUTSIDE_TAG)
    return outside_count > len(tags) / 3 or (
        outside_count > 0 and sum(map(is_positional_tag, tags)) >= MIN_VALID_FRACTION * len(tags)
    )


def _find_token_column(
    sample: TableSample, tags: ColumnSample, tag_rows: Sequence[Sequence[str]]
) -> ColumnSample | None:
    """Return the column with one item per tag, preferring an input's name, then more words."""
    scores = {}
    for column in sample.columns:
        rows = _split_cells(column)
        match_count = sum(len(row) == len(tags) for row, tags in zip(rows, tag_rows, strict=True))
        if column.name != tags.name and match_count >= MIN_VALID_FRACTION * len(rows):
            vocabulary = {token for row in rows for token in row}
            scores[column] = (column.has_role_name("input"), match_count, len(vocabulary))
    return max(scores, key=scores.__getitem__, default=None)
