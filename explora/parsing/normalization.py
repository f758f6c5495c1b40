"""Text normalization: removal of reasoning, answer normalization and tokenization."""

import re

from explora.core.example import normalize_text
from explora.core.reasoning_markers import REASONING_MARKERS
from explora.parsing.characters import fold_characters
from explora.parsing.markup import strip_markup

_CLOSING_BY_OPENING = {
    markers.opening.lower(): markers.closing.lower() for markers in REASONING_MARKERS
}
# gpt-oss ends its reasoning with "assistantfinal" when its special tokens are removed.
_CLOSING_MARKERS = {*_CLOSING_BY_OPENING.values(), "assistantfinal"}
_REASONING_MARKER = re.compile(
    "|".join(map(re.escape, sorted({*_CLOSING_BY_OPENING, *_CLOSING_MARKERS}))),
    re.IGNORECASE | re.ASCII,
)
# The position after a lowercase word, where a marker is only being mentioned.
_MID_SENTENCE = re.compile(r"(?<=[a-z] )")
# The start of gpt-oss reasoning without special tokens: "analysisWe need".
_BARE_ANALYSIS_CHANNEL = re.compile(r"\s*(?:assistant)?analysis[A-Z]")
# Special tokens that enclose or end the final response.
_RESPONSE_DELIMITER = re.compile(
    r"<\|(?:return|end|(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>", re.ASCII
)

_NUMBER = r"(?<![\w.])-?\d+(?:[.,]\d+)*(?!\w)"
# A run of word characters other than kana and CJK ideographs, which are one token each.
_WORD = r"[^\W\u3040-\u9fff]+"
_TOKEN = re.compile(rf"{_NUMBER}|[\u3040-\u9fff]|{_WORD}")
# A token with its significant suffix: "C++", "C#", "A*", "B-".
_TERM = re.compile(
    rf"{_NUMBER}|[\u3040-\u9fff]|{_WORD}(?:(?:[+#]{{1,3}}|(?<=\b\w)[*-])(?![\w*-]))?"
)
# An integer (group 1) written as a float, as data frames export labels.
_INTEGRAL_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_ENCLOSING_PAIRS = {"**", "``", '""', "''", "“”", "‘’", "„“", "«»", "「」"}  # noqa: RUF001
# A final period, or exclamation marks after a word or a closing quote (not "5!").
_FINAL_PUNCTUATION = re.compile(r"(?:[.。]|(?<=[^\W\d]{2})!{1,9}|(?<=[*`\"'”])!)\Z")
_MAX_STRIP_PASSES = 12


def strip_reasoning(response: str, answer_pattern: str = "") -> str:
    """Return `response` without its reasoning, or "" if the reasoning is never closed.

    A closing marker suffices, since the chat template may contain the opening one. Markers that
    occur in `answer_pattern` belong to the user's response format and are kept.
    """
    start = 0
    is_reasoning = bool(_BARE_ANALYSIS_CHANNEL.match(response))
    answer_pattern = answer_pattern.lower()
    for match in _REASONING_MARKER.finditer(response):
        marker = match[0].lower()
        is_mentioned = marker in _CLOSING_BY_OPENING and _MID_SENTENCE.match(
            response, match.start()
        )
        if _CLOSING_BY_OPENING.get(marker, marker) not in answer_pattern and not is_mentioned:
            start, is_reasoning = match.end(), marker not in _CLOSING_MARKERS
    return "" if is_reasoning else _RESPONSE_DELIMITER.sub("", response[start:])


def normalize_answer(text: str) -> str:
    """Case-fold `text` and strip final punctuation and enclosing quotes or emphasis.

    An unpaired mark is part of the answer: `A*` differs from `A`, and `5!` from `5`.
    """
    text = normalize_text(text)
    for _ in range(_MAX_STRIP_PASSES):
        punctuation = _FINAL_PUNCTUATION.search(text, max(len(text) - 9, 0))
        if punctuation:
            stripped = text[: punctuation.start()].rstrip()
        else:
            stripped = text[1:-1].strip() if text[:1] + text[-1:] in _ENCLOSING_PAIRS else text
        if stripped == text or not stripped.strip("*`\"'. "):
            break
        text = stripped
    return text


def compute_answer_key(text: str) -> str:
    """Return a key that also ignores typographic variants, and equates `1.0` with `1`."""
    key = normalize_answer(fold_characters(text))
    return integer[1] if (integer := _INTEGRAL_FLOAT.fullmatch(key)) else key


def tokenize_words(text: str) -> list[str]:
    """Split `text` into case-folded words, unsplit numbers and single CJK characters."""
    return _TOKEN.findall(normalize_text(text))


def normalize_terms(text: str) -> str:
    """Return the terms of `text`, separated and enclosed by spaces.

    A term keeps the suffix that distinguishes `C++` from `C` and `A*` from `A`.
    """
    unstyled = normalize_text(strip_markup(fold_characters(text)).text)
    return f" {' '.join(_TERM.findall(unstyled))} "


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text` as a sequence of whole terms."""
    phrase_terms = normalize_terms(phrase)
    if phrase_terms.strip():
        return phrase_terms in normalize_terms(text)
    return normalize_text(phrase) in normalize_text(text).split()
