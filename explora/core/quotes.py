"""Quote detection: whether one text repeats the words of another.

Texts are compared as sequences of words, so punctuation and spacing never hide a quote. The caller
supplies the tokenizer, which decides what a word is and whether case matters.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

Phrase = tuple[str, ...]
Tokenizer = Callable[[str], Sequence[str]]

MIN_QUOTE_WORDS = 3
"""The length of the shortest phrase that is unlikely to occur in another text by chance."""
MIN_RARE_WORD_LENGTH = 4
MAX_RARE_WORD_FREQUENCY = 2
# The letter of an escape sequence such as `\n` is not part of the word that follows it.
_MESSAGE_WORD = re.compile(r"(?<!\\)\w+|(?<=\\\w)\w+")


def iter_ngrams(words: Sequence[str], size: int) -> Iterator[Phrase]:
    """Yield every run of `size` consecutive words, or nothing if there are fewer words."""
    return zip(*(words[start:] for start in range(size)), strict=False)


def iter_phrases(words: Sequence[str], max_size: int) -> Iterator[Phrase]:
    """Yield the n-grams of `max_size` words, or all of `words` as one phrase if there are fewer."""
    return iter_ngrams(words, min(max_size, len(words)))


class PhraseMatcher:
    """A fixed set of phrases to search for in many texts, in time linear in each text's length."""

    def __init__(self, phrases: Iterable[Phrase], tokenize: Tokenizer) -> None:
        self._phrases = set(phrases)
        self._phrase_sizes = {len(phrase) for phrase in self._phrases}
        self._tokenize = tokenize

    def has_match(self, text: str) -> bool:
        """Return whether `text` contains any of the phrases."""
        return not self._phrases.isdisjoint(self._iter_candidates(text))

    def find_absent_phrases(self, texts: Iterable[str]) -> set[Phrase]:
        """Return the phrases that none of `texts` contains."""
        return self._phrases.difference(chain.from_iterable(map(self._iter_candidates, texts)))

    def _iter_candidates(self, text: str) -> Iterator[Phrase]:
        words = self._tokenize(text)
        for size in self._phrase_sizes:
            yield from iter_ngrams(words, size)


class TextIndex:
    """A fixed set of tokenized texts in which to search for many phrases of any length."""

    def __init__(self, tokenized_texts: Iterable[Iterable[str]]) -> None:
        self._joined_texts = "|".join(f" {' '.join(words)} " for words in tokenized_texts)

    def has_phrase(self, words: Iterable[str]) -> bool:
        """Return whether `words` occur consecutively in one of the texts."""
        return f" {' '.join(words)} " in self._joined_texts

    def has_substring(self, substring: str) -> bool:
        """Return whether `substring` occurs in a text, even as a part of a word."""
        return substring in self._joined_texts


def build_input_matcher(
    lines: Sequence[str], tokenize: Tokenizer
) -> Callable[[Iterable[str]], bool]:
    """Return a predicate that tests whether `lines` quote all of a row's input values.

    If every value has fewer than `MIN_QUOTE_WORDS` words, the row could occur in an instruction by
    chance, so it matches only if its longest value ends a line.
    """
    tokenized_lines = [tokenize(line) for line in lines]
    text_index = TextIndex([chain.from_iterable(tokenized_lines)])
    line_endings = {
        tuple(words[-size:]) for words in tokenized_lines for size in range(1, MIN_QUOTE_WORDS)
    }

    def is_quoted(input_values: Iterable[str]) -> bool:
        tokenized_values = [tokenize(value) for value in input_values]
        longest_value = max(tokenized_values, key=len)
        if len(longest_value) < MIN_QUOTE_WORDS:
            return bool(longest_value) and tuple(longest_value) in line_endings
        return all(text_index.has_phrase(words) for words in tokenized_values if words)

    return is_quoted


def redact_quotes(message: str, source_texts: Iterable[str]) -> str:
    """Replace with an ellipsis each part of an error `message` that quotes one of `source_texts`.

    A quote is a run of `MIN_QUOTE_WORDS` words, a word that few source texts contain (probably a
    name), or any non-ASCII word. Case matters.
    """
    matches = list(_MESSAGE_WORD.finditer(message))
    words = [match[0] for match in matches]
    tokenized_texts = [_MESSAGE_WORD.findall(text) for text in set(source_texts)]
    text_index = TextIndex(tokenized_texts)
    text_counts = Counter(chain.from_iterable(map(set, tokenized_texts)))

    quoted_indices: set[int] = set()
    for start, ngram in enumerate(iter_ngrams(words, MIN_QUOTE_WORDS)):
        if text_index.has_phrase(ngram):
            quoted_indices.update(range(start, start + MIN_QUOTE_WORDS))
    prefix_end = message.find(": ")  # The server's own text follows the first colon.
    for index, word in enumerate(words):
        is_rare = (
            matches[index].start() > prefix_end
            and len(word) >= MIN_RARE_WORD_LENGTH
            and 0 < text_counts[word] <= MAX_RARE_WORD_FREQUENCY
        )
        # In a script without spaces a whole sentence is one word, so substrings must match too.
        if is_rare or (not word.isascii() and text_index.has_substring(word)):
            quoted_indices.add(index)

    for index in sorted(quoted_indices, reverse=True):
        suffix = message[matches[index].end() :]
        if index - 1 in quoted_indices:
            message = message[: matches[index - 1].end()] + suffix
        else:
            message = message[: matches[index].start()] + "…" + suffix
    return message
