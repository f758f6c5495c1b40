"""Extraction of rules from a teacher's response. A rule is one line, and quotes no training row."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from explora.core.example import Example
from explora.core.quotes import MIN_QUOTE_WORDS, Phrase, PhraseMatcher, iter_phrases
from explora.parsing.normalization import tokenize_words
from explora.prompt.template import PromptTemplate

MIN_RULE_WORDS = 2
MAX_RULE_CHARS = 500
QUOTE_NGRAM_SIZE = 4
MIN_COMMON_PHRASE_ROWS = 3
"""A phrase, name or number that occurs in this many rows does not identify a single row."""

_LIST_MARKER = re.compile(
    r"^(?:[-*+>\u2022]\s+|(?:rule )?\d{1,2}[.):]\s+|rule:\s+)+", re.IGNORECASE
)
_ENCLOSING_MARKS = re.compile(r"""(\*\*|["'`])((?:(?!\1).)*)\1""")
_SENTENCE_SEPARATOR = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)\s+(?=[^\Wa-z])|(?<=\u3002)")
# A word with a digit, a capitalized word within a sentence, or an e-mail address's local part.
_IDENTIFIER = re.compile(r"\w*\d[\w.,]*|(?<=[\w,:] )[A-Z]\w+|\w+(?=@)")


class RuleExtractor:
    """Splits a response into rules, and drops those that quote a row or add nothing to `template`.

    `training_rows` determine which phrases are common. A line that starts with one of
    `request_phrases` is dropped, since a small teacher repeats parts of its request.
    """

    def __init__(
        self,
        template: PromptTemplate,
        training_rows: Sequence[Example],
        request_phrases: Iterable[str] = (),
    ) -> None:
        self._template = template
        self._training_rows = training_rows
        self._request_phrases = tuple(request_phrases)
        self._template_words = tokenize_words(" ".join([template.instruction, *template.labels]))
        self._source_examples: set[Example] = set()
        self._source_phrases: set[Phrase] = set()
        self._whole_inputs: set[Phrase] = set()

    def add_source_examples(self, examples: Iterable[Example]) -> None:
        """Register rows that the author of a later response may have seen."""
        for example in set(examples) - self._source_examples:
            self._source_examples.add(example)
            for value in self._list_values(example):
                self._source_phrases.update(iter_phrases(tokenize_words(value), QUOTE_NGRAM_SIZE))
                identifiers = tokenize_words(" ".join(_IDENTIFIER.findall(value)))
                self._source_phrases.update((word,) for word in identifiers)
            if len(words := tokenize_words(example.text)) >= MIN_QUOTE_WORDS:
                self._whole_inputs.add(tuple(words))

    def extract_rules(self, response: str) -> list[str]:
        """Return the distinct usable lines of `response`, or sentences if it is one paragraph."""
        lines = list(filter(None, map(_strip_markup, response.splitlines())))
        if len(lines := [line for line in lines if not line.endswith(":")]) == 1:
            lines = list(map(_strip_markup, _SENTENCE_SEPARATOR.split(lines[0])))
        return [
            line for line in dict.fromkeys(lines) if self._is_new(line) and not self._is_quote(line)
        ]

    def _is_new(self, line: str) -> bool:
        """Reject fragments, bare answers, and repetitions of the request or the instruction."""
        word_count = sum(any(map(str.isalpha, word)) for word in tokenize_words(line))
        return (
            word_count >= MIN_RULE_WORDS
            and len(line) <= MAX_RULE_CHARS
            and not line.startswith(self._request_phrases)
            and line.casefold() not in self._template.instruction.casefold()
            and not self._template.answer_format.is_bare_answer(line)
        )

    def _is_quote(self, line: str) -> bool:
        """Return whether `line` has a source row's whole input, or a rare phrase or name of it."""
        if PhraseMatcher(self._whole_inputs, tokenize_words).has_match(line):
            return True
        words = tokenize_words(line)
        phrases = {
            phrase
            for size in range(1, QUOTE_NGRAM_SIZE + 1)
            for phrase in set(iter_phrases(words, size))
            - set(iter_phrases(self._template_words, size))
        }
        return not all(map(self._is_common, phrases & self._source_phrases))

    def _is_common(self, phrase: Phrase) -> bool:
        """Rows of one cluster, such as near-duplicates or one customer's, count once."""
        joined_phrase = f" {' '.join(phrase)} "
        clusters = {cluster_id for cluster_id, text in self._row_texts if joined_phrase in text}
        return len(clusters) >= MIN_COMMON_PHRASE_ROWS

    @cached_property
    def _row_texts(self) -> list[tuple[str, str]]:
        return [
            (row.cluster_id, f" {' '.join(tokenize_words(' '.join(self._list_values(row))))} ")
            for row in self._training_rows
        ]

    def _list_values(self, example: Example) -> list[str]:
        """Include the kept columns, which a metric's feedback may repeat."""
        values = [*example.inputs.values(), example.answer, *map(str, example.columns.values())]
        if example.rationale and not example.rationale_model:
            values.append(example.rationale)
        return [value for value in dict.fromkeys(values) if value not in self._template.labels]


def _strip_markup(line: str) -> str:
    """Remove a list marker and enclosing quotes. A heading or a code fence becomes empty."""
    line = _LIST_MARKER.sub("", line.strip())
    if line.startswith(("#", "```")):
        return ""
    match = _ENCLOSING_MARKS.fullmatch(line)
    return match[2].strip() if match else line
