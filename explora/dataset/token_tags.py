"""Read CoNLL files, and decode per-token tags (IO, BIO, IOBES, BILOU) into entity spans."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from explora.core.errors import InputError
from explora.dataset.tables import iterate_lines

OUTSIDE_TAG = "O"
DETECTION_LINES = 2000
_PREFIXED_TAG_PATTERN = re.compile(r"(?P<position>[BIESLUM])(?:[-_](?P<label>\S+))?")
_SUFFIXED_TAG_PATTERN = re.compile(r"(?P<label>\S+)[-_](?P<position>[BIESLU])")
_CONLLU_COLUMNS = (
    "id",
    "tokens",
    "lemma",
    "upos",
    "xpos",
    "feats",
    "head",
    "deprel",
    "deps",
    "misc",
)
_NumberedFields = tuple[int, list[str]]


def is_positional_tag(tag: str) -> bool:
    """Return whether `tag` is `O` or marks a position in a span, as `B-city` does."""
    return tag == OUTSIDE_TAG or bool(_match_positional_tag(tag))


def decode_tags(tokens: Sequence[str | None], tags: Sequence[str | None]) -> str | None:
    """Return the spans that `tags` mark in `tokens` as JSON, or None unless each token has a tag.

    An inside tag that continues no span starts one, as in the IO and IOB1 schemes.
    """
    if len(tokens) != len(tags) or not all(tags):
        return None
    spans: list[dict[str, str]] = []
    open_label = None
    for token, tag in zip(tokens, map(str, tags), strict=True):
        if tag == OUTSIDE_TAG:
            open_label = None
            continue
        match = _match_positional_tag(tag)
        position, label = (match["position"], match["label"] or "entity") if match else ("I", tag)
        if label == open_label and position not in "BSU":
            spans[-1]["text"] += f" {token or ''}"
        else:
            spans.append({"text": token or "", "label": label})
        open_label = None if position in "ELSU" else label
    return json.dumps(spans, ensure_ascii=False)


def is_conll(text: str) -> bool:
    """Return whether `text` starts with blank-line-separated sentences of tagged tokens."""
    sentences = list(_split_sentences(islice(iterate_lines(text), DETECTION_LINES)))
    rows = [fields for sentence in sentences for _, fields in sentence]
    if len(sentences) < 2 or len(rows) < 2 * len(sentences):
        return False
    return any(
        OUTSIDE_TAG in column and sum(map(is_positional_tag, column)) >= 0.95 * len(rows)
        for column in ([fields[index] for fields in rows if fields[1:]] for index in (0, -1))
    )


def read_conll(file_name: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each sentence with its first line number, as one list per column.

    The lists are `tokens` and either `tags` or, if there are several, `tags_<column number>`.
    CoNLL-U columns have their standard names. Raise `InputError` if the lines differ in width.
    """
    sentences = list(_split_sentences(iterate_lines(text)))
    if not (rows := [row for sentence in sentences for row in sentence]):
        return
    width = Counter(len(fields) for _, fields in rows).most_common(1)[0][0]
    for line_number, fields in rows:
        if len(fields) != width:
            raise InputError(
                f"{file_name}, row {line_number}: {len(fields)} fields, but most lines have "
                f"{width}; a CoNLL line is one token and its tags"
            )
    names = _name_columns(list(zip(*(fields for _, fields in rows[:DETECTION_LINES]), strict=True)))
    for sentence in sentences:
        # A CoNLL-U range (`1-2`) or decimal id marks a line that is not a syntactic word.
        words = [fields for _, fields in sentence if names[0] != "id" or fields[0].isdigit()]
        columns = zip(names, zip(*words, strict=True), strict=False)
        yield sentence[0][0], {name: list(values) for name, values in columns if name != "id"}


def _match_positional_tag(tag: str) -> re.Match[str] | None:
    return _PREFIXED_TAG_PATTERN.fullmatch(tag) or _SUFFIXED_TAG_PATTERN.fullmatch(tag)


def _split_sentences(lines: Iterable[str]) -> Iterator[list[_NumberedFields]]:
    rows = [(number, _split_fields(line)) for number, line in enumerate(lines, 1)]
    widths = Counter(len(fields) for _, fields in rows if fields and fields[0][:1] != "#")
    width = max(widths, key=widths.__getitem__, default=0)
    # `#` and hashtags are tokens too, so a comment must also lack the shape of a token line.
    tags = {fields[-1] for _, fields in rows if fields and fields[0][:1] != "#"}

    def is_comment(fields: list[str]) -> bool:
        is_token_line = len(fields) == width and (
            fields[-1] in tags or is_positional_tag(fields[-1])
        )
        return fields[0] == "-DOCSTART-" or (fields[0].startswith("#") and not is_token_line)

    for is_sentence, group in groupby(rows, key=lambda row: bool(row[1])):
        if is_sentence and (sentence := [row for row in group if not is_comment(row[1])]):
            yield sentence


def _split_fields(line: str) -> list[str]:
    """Split at tabs if `line` has any, since a token may then contain a space."""
    if not line.strip():
        return []
    return re.split(r" *\t *" if "\t" in line.strip() else " +", line.strip(" \t\n"))


def _name_columns(columns: Sequence[Sequence[str]]) -> list[str]:
    """Name a leading counter `id`, and the first other column that is not all tags `tokens`."""
    has_id = len(columns) > 2 and all(re.fullmatch(r"\d+([-.]\d+)?", cell) for cell in columns[0])
    if has_id and len(columns) == len(_CONLLU_COLUMNS):
        return list(_CONLLU_COLUMNS)
    indices = range(has_id, len(columns))
    token_index = next(
        (index for index in indices if not all(map(is_positional_tag, columns[index]))), indices[0]
    )
    names = [f"tags_{index + 1}" if len(indices) > 2 else "tags" for index in range(len(columns))]
    names[0] = "id" if has_id else names[0]
    names[token_index] = "tokens"
    return names
