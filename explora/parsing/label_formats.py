"""The `exact` and `contains` answer formats, whose answer is one label or phrase."""

import re

from explora.parsing.answer_extraction import unwrap_boxes
from explora.parsing.base import AnswerFormat, strip_answer_prefix
from explora.parsing.choice_format import has_multiple_options
from explora.parsing.markup import PlainText, strip_markup
from explora.parsing.normalization import contains_phrase, normalize_answer, normalize_terms
from explora.parsing.stated_label import find_stated_label

# Text (group 1) in brackets.
_BRACKETED_TEXT = re.compile(r"[(\[<](.{1,200}?)[)\]>]")
# A normalized label that is an option letter: "a", "(a)", "a.".
_LETTER_LABEL = re.compile(r"\(?([a-z])[).]?")
# A normalized letter that is delimited or stands alone: "(c) a square", "option c".
_LEADING_OPTION = re.compile(r"(?:option )?\(?([a-z])(?:[).:]\W{0,2}(?: |$)|$)")

# The "no" of "there is no doubt", which is not the label "no".
_NO_AS_DETERMINER = re.compile(
    r"(?<=\S )no (?=\w)(?!(?:because|since|as|and|or|but)\b)", re.IGNORECASE
)
# The end of the normalized terms before a negated label: " not a", " rather than".
_TRAILING_NEGATION = re.compile(r"(?: not|n t| rather than| instead of)(?: an?| the| about)?\Z")


class LabelFormat(AnswerFormat):
    """A short answer that must match as a whole, optionally from a closed set of labels."""

    is_single_line = True

    @property
    def is_single_label(self) -> bool:
        return bool(self.labels_by_key)

    def extract_answer(self, text: str, is_explicit: bool) -> str | None:
        """Return the label in `text`, a short unlisted answer normalized, or None for prose."""
        if label := self.find_label(text):
            return label
        if not self.labels_by_key:
            return normalize_answer(_strip_text_command(text)) or None
        if label := self._find_enclosed_label(text) or self._find_option_label(text):
            return label
        answer = normalize_answer(text)
        return answer if answer.split() and not self.is_longer_than_labels(answer) else None

    def extract_from_prose(self, span: PlainText) -> str | None:
        if not self.labels_by_key:
            return None
        return find_stated_label(span, self._find_enclosed_label)

    def parse_gold(self, gold: str) -> str | None:
        return self.compute_key(gold) or None

    def is_match(self, answer: str, gold: str) -> bool:
        """Compare keys. An open-ended `gold` loses the marker and styling that a response does."""
        answer_key = self.compute_key(answer)
        if answer_key == gold or self.find_label(gold):
            return answer_key == gold
        parsed_gold = self.parse_answer(strip_answer_prefix(gold), is_explicit=True) or gold
        plain_key = self.compute_key(strip_markup(answer).text)
        return self.compute_key(parsed_gold) in (answer_key, plain_key)

    def _find_enclosed_label(self, text: str) -> str | None:
        if label := self.find_label(text):
            return label
        text = normalize_answer(text)
        bracketed = _BRACKETED_TEXT.fullmatch(text)
        return self.find_label(bracketed[1] if bracketed else text.strip("!"))

    def _find_option_label(self, text: str) -> str | None:
        """If all labels are option letters, map `C` or `(C) a square` to the label `(C)`."""
        labels_by_letter = {
            letter[1]: label
            for key, label in self.labels_by_key.items()
            if (letter := _LETTER_LABEL.fullmatch(key))
        }
        match = _LEADING_OPTION.match(normalize_answer(text))
        if (
            not match
            or len(labels_by_letter) < len(self.labels_by_key)
            or has_multiple_options(text)
        ):
            return None
        return labels_by_letter.get(match[1])


class ContainsFormat(AnswerFormat):
    """Free text that is correct if it contains the gold answer."""

    def extract_answer(self, text: str, is_explicit: bool) -> str | None:
        """Return the only label that `text` mentions, or `text` if it mentions none.

        Return None if it mentions several labels or only negates one.
        """
        if not self.labels_by_key:
            return text
        if label := self.find_label(text):
            return label
        if len(mentioned_labels := self._find_mentioned_labels(text)) == 1:
            return mentioned_labels.pop()
        return None if self.has_answer_attempt(text) else text

    def has_answer_attempt(self, text: str) -> bool:
        terms = normalize_terms(text)
        return any(normalize_terms(label) in terms for label in self.labels_by_key.values())

    def is_match(self, answer: str, gold: str) -> bool:
        if self.find_label(answer) and self.find_label(gold):
            return self.compute_key(answer) == self.compute_key(gold)
        if contains_phrase(answer, gold):
            return True
        return self.compute_key(answer) == self.compute_key(strip_answer_prefix(gold))

    def extract_labels(self, answer: str) -> frozenset[str]:
        label = self.find_label(self.parse_answer(answer, is_explicit=True) or "")
        return frozenset([label] if label else [])

    def _find_mentioned_labels(self, text: str) -> set[str]:
        """Match longer labels first, so that "very good" does not also mention "good"."""
        if self.find_label("no") and not any(key.startswith("no ") for key in self.labels_by_key):
            text = _NO_AS_DETERMINER.sub("", text)
        mentioned_labels, terms = set(), normalize_terms(text)
        for label in sorted(self.labels_by_key.values(), key=len, reverse=True):
            if (label_terms := normalize_terms(label)).strip():
                segments = terms.split(label_terms)
                if any(not _TRAILING_NEGATION.search(prefix[-30:]) for prefix in segments[:-1]):
                    mentioned_labels.add(label)
                terms = " | ".join(segments)
        return mentioned_labels


def _strip_text_command(text: str) -> str:
    r"""Unwrap `\text{Paris}`, unless `text` has other LaTeX, which is part of the answer."""
    unstyled = strip_markup(unwrap_boxes(text.strip("$."))).text if "\\text" in text else text
    return text if "\\" in unstyled else unstyled
