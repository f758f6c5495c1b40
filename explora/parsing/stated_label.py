"""Extraction of the one listed label that a response states among other text."""

import re
from collections.abc import Callable, Iterator

from explora.parsing.markup import PlainText

MAX_RESPONSE_CHARS = 4000
_SENTENCE = re.compile(r"(?:[^\n.!?]|[.!?](?=\S))++[.!?]?")
_BULLET = re.compile(r"\s*(?:[-*+•>]|#{1,6}) ")
# The boundary between a label and a remark on it: "billing (charged twice)", "billing - ...".
_REMARK_START = re.compile(
    r" ?[(\[]| -{1,2} |[,;:] | (?:because|since|as)\b| is the (?:best|right|correct|most)\b"
)
# The end of an introduction: a field name, or a verb that assigns a label.
_INTRODUCTION_END = re.compile(
    r"(?::| =| -{1,2}>?| →|\b(?:is(?: about)?|be|as|under|say|choose|pick|select|go with|it's"
    r"|(?:belongs?|go(?:es)?|routed?|assigned|sent|it|this) (?:to|in))(?: the)?) ?(?<!\w)",
    re.IGNORECASE,
)
_CATEGORY_NOUN = re.compile(r" (?:team|category|class|label|department|queue)\b")
_CLAUSE_START = re.compile(r" but |, so ")
# The end of the text before a word that names a thing, not a label: "the account was charged".
_DETERMINER = re.compile(r"\b(?:the|your|my|their|his|her) \Z", re.IGNORECASE)
_QUOTATION = re.compile(r"(?<!\w)([\"'])(.{1,100}?)\1(?!\w)")
# A word before a label that negates it or makes it hypothetical.
_DOUBT = re.compile(
    r"\b(?:not|never|neither|nor|cannot|unlike|than|instead of|except|if|whether|either|or|maybe"
    r"|hardly|far from"
    r"|perhaps|possibly|might|could|unlikely|wrong|incorrect|excluded?|ruled? out)\b|n't\b",
    re.IGNORECASE,
)
# The start of the text after a label that retracts, rejects or hedges it.
_RETRACTION = re.compile(
    r"\W{0,6}(?:(?:or|and|maybe|perhaps|possibly|wait|actually|but|though|although|unlikely)\b"
    r"|(?:no|false|n/a)\b(?! \w)|(?:is|does|would)(?: not|n't)|is (?:wrong|incorrect)"
    r"|not (?:applicable|relevant|sure|likely)|\?)",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|also|wait|actually|be)\b", re.IGNORECASE)
_MAX_LABEL_WORDS = 6


def find_stated_label(response: PlainText, find_label: Callable[[str], str | None]) -> str | None:
    """Return the only label that `response` states, or None.

    A label is stated if it fills a sentence, precedes a remark, follows an introduction, or is
    emphasized or quoted. A label that is merely a word of a sentence is not.
    """
    text = response.text
    if len(text) > MAX_RESPONSE_CHARS:
        return None
    labels, first_end = set(), len(text)
    for sentence in _SENTENCE.finditer(text):
        for start, end in _iter_candidate_ranges(response, sentence):
            label = find_label(text[start:end])
            if not label or sentence[0].endswith("?"):
                continue
            clause = _CLAUSE_START.split(text[sentence.start() : start])[-1]
            if _DOUBT.search(clause):
                continue
            if _RETRACTION.match(text, end):
                return None
            labels.add(label)
            first_end = min(first_end, end)
    if len(labels) != 1:
        return None
    return None if _offers_other_label(text[first_end:], labels, find_label) else labels.pop()


def _iter_candidate_ranges(
    response: PlainText, sentence: re.Match[str]
) -> Iterator[tuple[int, int]]:
    text, (start, end) = response.text, sentence.span()
    bullet = _BULLET.match(text, start, end)
    starts = [bullet.end() if bullet else start]
    starts += [match.end() for match in _INTRODUCTION_END.finditer(text, start, end)]
    for label_start in starts[:20]:
        yield label_start, end
        if suffix := _CATEGORY_NOUN.search(text, label_start, end):
            yield label_start, suffix.start()
        if remark := _REMARK_START.search(text, label_start, end):
            yield label_start, remark.start()
            if remark[0] == ", ":  # "billing, shipping" states both.
                yield remark.end(), end
    yield from (match.span() for match in _QUOTATION.finditer(text, start, end))
    for emphasis_start, emphasis_end in response.emphases:
        if start <= emphasis_start < end and (
            not _DETERMINER.search(text, start, emphasis_start)
            or _CATEGORY_NOUN.match(text, emphasis_end)
        ):
            yield emphasis_start, emphasis_end


def _offers_other_label(
    remainder: str, labels: set[str], find_label: Callable[[str], str | None]
) -> bool:
    """Return whether `remainder` has an alternative such as "it could also be shipping"."""
    for cue in _ALTERNATIVE.finditer(remainder):
        words = [word.strip("(),;") for word in remainder[cue.end() :][:200].split()]
        phrases = (" ".join(words[:count]) for count in range(1, _MAX_LABEL_WORDS + 1))
        if set(filter(None, map(find_label, phrases))) - labels:
            return True
    return False
