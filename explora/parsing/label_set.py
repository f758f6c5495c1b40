"""The `set` answer format for multi-label tasks."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from explora.core.example import format_value
from explora.parsing.base import AnswerFormat
from explora.parsing.markup import strip_markup
from explora.parsing.normalization import normalize_answer

EMPTY_LABEL_SET = "[]"
# A newline, semicolon, "|", or a "#" between labels (not that of "C#").
_UNAMBIGUOUS_SEPARATOR_REGEX = r"[\n;|\uff1b]|#(?=[^\s#,;|])| # "
_UNAMBIGUOUS_SEPARATOR = re.compile(_UNAMBIGUOUS_SEPARATOR_REGEX)
# An unambiguous separator or a comma, captured so that `split` keeps it.
_SEPARATOR = re.compile(rf"({_UNAMBIGUOUS_SEPARATOR_REGEX}|[,\u3001\uff0c])")
_CONJUNCTION = re.compile(r"(?:^| )(?:and|&|\+) | ?/ ?")
_BULLET = re.compile(r"(?:[-*•]|\d{1,2}[.)]) ")
_REMARK = re.compile(r" \([^()]{1,200}\)\.?\Z")
_HEDGE = re.compile(r"\b(?:or|not|maybe)\b")
_EMPTY_SET_SPELLINGS = {"none", "no label", "no labels", "nothing", "n/a", "-", "{}", "[]"}
_MAX_ITEMS = 2000
_MAX_ANSWER_CHARS = 100 * _MAX_ITEMS
# A field name or an introduction before the labels: "Topics: ".
_INTRODUCTION = re.compile(r"(?![^:]{0,60}\b(?:not|no|except)\b)[^:\n]{1,60}: ", re.IGNORECASE)


class LabelSetFormat(AnswerFormat):
    """Any number of labels in any order, represented internally as a sorted JSON list."""

    allows_multiline = True
    is_multilabel = True
    description = "a set of labels"

    def render_instruction(self, show_labels: bool) -> str:
        label_list = self.label_separator.join(self.labels_by_key.values()) if show_labels else ""
        label_instruction = (
            self.phrases.format_phrase("label_set", label_list) if label_list else ""
        )
        empty_set_instruction = self.phrases.format_phrase(
            "if_no_label", self.format_answer(EMPTY_LABEL_SET)
        )
        return f"{label_instruction} {empty_set_instruction}".strip()

    def convert_cell(self, cell: object) -> str:
        if isinstance(cell, list | tuple):
            return self._serialize_labels(map(format_value, cell))
        return format_value(cell) or EMPTY_LABEL_SET

    def normalize_golds(self, golds: set[str]) -> Mapping[str, str]:
        """Map each of `golds` to its JSON list.

        A comma is part of a label if the data delimits that label with another separator.
        """
        label_format = (
            self
            if self.labels_by_key
            else type(self)(_infer_atomic_labels(golds), phrases=self.phrases)
        )
        return {
            gold: label_format._serialize_labels(label_format.split_labels(gold)) for gold in golds
        }

    def split_labels(self, gold: str) -> list[str]:
        if (items := _parse_list_literal(gold)) is not None:
            return items
        if label := self.find_label(gold):
            return [label]
        return [] if self._denotes_empty_set(gold) else self._split_items(gold)

    def normalize_spelling(self, gold: str) -> str:
        return self._serialize_labels(
            self.find_label(label) or label for label in self.split_labels(gold)
        )

    def format_answer(self, gold: str) -> str:
        """Return `gold` as a plain list, or as JSON if that would parse as a different set."""
        labels = self.split_labels(gold)
        text = self.label_separator.join(labels) or self.phrases["no_label"]
        parsed = self.parse_answer(text, is_explicit=True) or '["?"]'
        return text if self.is_match(parsed, gold) else self._serialize_labels(labels)

    def extract_answer(self, text: str, is_explicit: bool) -> str | None:
        """Return the labels in `text` as a JSON list, or None if an item is prose.

        A short unlisted item is kept and counts as a wrong label.
        """
        text = text.strip()
        if len(text) > _MAX_ANSWER_CHARS:
            return None
        first_line, _, remainder = text.partition("\n")
        if first_line.endswith(":") and remainder and not self.find_label(first_line):
            text = remainder.strip()
        elif (introduction := _INTRODUCTION.match(text)) and self.labels_by_key:
            first_items = [
                *self._split_items(first_line)[:1],
                *self._split_items(introduction[0][:-2]),
            ]
            if not any(map(self.find_label, first_items)):
                text = text[introduction.end() :]
        paragraph, *later_paragraphs = text.split("\n\n")
        while later_paragraphs and all(
            map(self.find_label, self._split_items(later_paragraphs[0]))
        ):
            paragraph += f"\n{later_paragraphs.pop(0)}"
        if (items := _parse_list_literal(paragraph)) is not None:
            return self._serialize_labels(self.find_label(item) or item for item in items)
        if not self.find_label(paragraph) and self._denotes_empty_set(paragraph):
            return EMPTY_LABEL_SET
        labels = [
            label for item in self.split_labels(paragraph) for label in self._parse_item(item)
        ]
        unlisted_labels = [label for label in labels if not self.find_label(label)]
        if not labels or len(labels) > _MAX_ITEMS or any(map(self._is_prose, unlisted_labels)):
            return None
        return self._serialize_labels(labels)

    def has_answer_attempt(self, text: str) -> bool:
        return True

    def parse_gold(self, gold: str) -> str | None:
        return self.normalize_spelling(gold)

    def is_match(self, answer: str, gold: str) -> bool:
        return self.canonicalize_answer(answer) == self.canonicalize_answer(gold)

    def canonicalize_answer(self, answer: str) -> str:
        return json.dumps(
            sorted(set(map(self.compute_key, self.split_labels(answer)))), ensure_ascii=False
        )

    def deserialize_answer(self, answer: str) -> list[str]:
        return self.split_labels(answer)

    def extract_labels(self, answer: str) -> frozenset[str]:
        return frozenset(filter(None, map(self.find_label, self.split_labels(answer))))

    def convert_to_gold(self, answer: str) -> str | None:
        if self.labels_by_key and not all(map(self.find_label, self.split_labels(answer))):
            return None
        return answer

    def _serialize_labels(self, labels: Iterable[str]) -> str:
        labels_by_key = {self.compute_key(label): label for label in sorted(labels) if label}
        return json.dumps([labels_by_key[key] for key in sorted(labels_by_key)], ensure_ascii=False)

    def _denotes_empty_set(self, text: str) -> bool:
        return normalize_answer(text) in {
            *_EMPTY_SET_SPELLINGS,
            normalize_answer(self.phrases["no_label"]),
        }

    def _split_items(self, text: str) -> list[str]:
        """Split `text` at every separator that is not inside a listed label."""
        segments = _SEPARATOR.split(text, _MAX_ITEMS)  # Odd indices hold the separators.
        items = []
        start = 0
        while start < len(segments):
            candidate_ends = range(
                min(start + self._max_label_segments, len(segments)), start + 1, -2
            )
            end = next(
                (
                    candidate_end
                    for candidate_end in candidate_ends
                    if self._find_decorated_label("".join(segments[start:candidate_end]))
                ),
                start + 1,
            )
            item = "".join(segments[start:end]).strip()
            items.append(self._find_decorated_label(item) or self.find_label(f"#{item}") or item)
            start = end + 1
        return list(filter(None, items))

    @cached_property
    def _max_label_segments(self) -> int:
        return max(
            (len(_SEPARATOR.split(label)) for label in self.labels_by_key.values()), default=1
        )

    def _find_decorated_label(self, item: str) -> str | None:
        item = item.strip()
        return self.find_label(item) or self.find_label(_strip_item_markup(item))

    def _parse_item(self, item: str) -> list[str]:
        if label := self._find_decorated_label(item):
            return [label]
        remark = _REMARK.search(item)
        head = item[: remark.start()] if remark and not _HEDGE.search(remark[0]) else ""
        if head and (label := self._find_decorated_label(head)):
            return [label]
        parts = [
            self._find_decorated_label(part)
            for part in _CONJUNCTION.split(_strip_item_markup(item))
            if part
        ]
        if parts and all(parts):
            return list(filter(None, parts))
        return [normalize_answer(_strip_item_markup(item))] if _strip_item_markup(item) else []

    def _is_prose(self, item: str) -> bool:
        if not self.labels_by_key:
            return False
        return self.is_longer_than_labels(item) or bool(_HEDGE.search(item))


def _strip_item_markup(item: str) -> str:
    bullet = _BULLET.match(item)
    return strip_markup(item[bullet.end() if bullet else 0 :]).text.strip("[]{} ")


def _parse_list_literal(text: str) -> list[str] | None:
    """Return the items of a flat JSON or Python list, or None if `text` is not one."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    for literal in (text, text.replace("'", '"')):
        try:
            items = json.loads(literal)
            json.dumps(items, ensure_ascii=False).encode()
        except ValueError, RecursionError:
            continue
        if not any(isinstance(item, list | dict) for item in items):
            return [label for item in items if (label := format_value(item))]
    return None


def _infer_atomic_labels(golds: set[str]) -> list[str]:
    """Return the labels that must not be split: list items, and labels that contain a comma."""
    atomic_labels: set[str] = set()
    unseparated_golds: set[str] = set()
    for gold in golds:
        segments = _parse_list_literal(gold)
        if segments is None:
            segments = [
                segment.strip() for segment in _UNAMBIGUOUS_SEPARATOR.split(gold) if segment.strip()
            ]
            if len(segments) == 1:
                unseparated_golds.update(segments)
                continue
        atomic_labels.update(segments)
    known_keys = set(map(normalize_answer, atomic_labels | unseparated_golds))
    for segment in unseparated_golds if atomic_labels else ():
        parts = [normalize_answer(part) for part in segment.split(",")]
        if len(parts) > 1 and not any(part in known_keys for part in parts):
            atomic_labels.add(segment)
    return list({normalize_answer(label): label for label in sorted(atomic_labels)}.values())
