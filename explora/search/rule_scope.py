"""An estimate of the rows that a rule can affect, from the terms that it shares with them.

Most rules affect few rows, so testing a rule on those takes far fewer calls than a random sample.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from explora.core.quotes import TextIndex
from explora.parsing.normalization import tokenize_words

RARE_TERM_PSEUDOCOUNT = 3
"""Shrinks the weight of a term that occurs in few rows."""
MIN_SCOPE_RELEVANCE = 0.3
PEAK_RANK = 3
SCOPE_RELEVANCE_FRACTION = 0.6
"""A scope's rows have at least this fraction of the `PEAK_RANK`-th highest relevance."""


class RuleScope(NamedTuple):
    """How a rule relates to each row."""

    relevance: NDArray[np.float64]
    """The sum, over the shared terms, of the information that each gives about the answer."""
    overlap: NDArray[np.float64]
    """The sum of the shared terms' inverse document frequencies, which ignores the answers."""
    rows: frozenset[int]
    """The most relevant rows. Empty if the rule shares no informative term with any row."""


class ScopeIndex:
    """The terms, gold answers and unit-length embeddings of the rows of a rule search."""

    def __init__(
        self, texts: Sequence[str], answers: Sequence[str], embeddings: NDArray[np.floating]
    ) -> None:
        self.row_count = len(texts)
        self.answers = answers
        self._embeddings = embeddings
        self._row_terms = list(map(_extract_terms, texts))
        self._rows_by_term: dict[str, list[int]] = defaultdict(list)
        for row, terms in enumerate(self._row_terms):
            for term in terms:
                self._rows_by_term[term].append(row)
        self._answer_counts = Counter(answers)
        self._scopes: dict[str, RuleScope] = {}

    def estimate_scope(self, rule: str) -> RuleScope:
        """Return the scope of `rule`."""
        if rule not in self._scopes:
            relevance, overlap = np.zeros(self.row_count), np.zeros(self.row_count)
            for term in sorted(_extract_terms(rule) & self._rows_by_term.keys()):
                rows = self._rows_by_term[term]
                relevance[rows] += self._compute_information(rows)
                overlap[rows] += math.log(self.row_count / len(rows))
            self._scopes[rule] = RuleScope(relevance, overlap, _select_scope_rows(relevance))
        return self._scopes[rule]

    def estimate_row_scope(self, fixed_row: int) -> RuleScope:
        """Return the scope of a rule that fixes `fixed_row` but does not use its words.

        A row's relevance is that of the most informative term that it shares with `fixed_row`.
        """
        relevance = np.zeros(self.row_count)
        for term in self._row_terms[fixed_row]:
            if len(rows := self._rows_by_term[term]) > PEAK_RANK:
                relevance[rows] = np.maximum(relevance[rows], self._compute_information(rows))
        return RuleScope(relevance, relevance, _select_scope_rows(relevance))

    def compute_similarities(self, row: int) -> NDArray[np.float64]:
        """Return each row's cosine similarity to `row`, plus 1 if it has the same answer."""
        same_answer = [answer == self.answers[row] for answer in self.answers]
        return np.asarray(self._embeddings @ self._embeddings[row] + same_answer, float)

    def mentions_answer(self, rule: str, row: int) -> bool:
        """Return whether `rule` contains the gold answer of `row`."""
        return TextIndex([tokenize_words(rule)]).has_phrase(tokenize_words(self.answers[row]))

    def _compute_information(self, rows: Sequence[int]) -> float:
        """Return the KL divergence of the answers of `rows` from those of all rows, shrunk.

        If all answers are distinct, the divergence equals the inverse document frequency.
        """
        divergence = 0.0
        for answer, count in Counter(self.answers[row] for row in rows).items():
            probability, prior = count / len(rows), self._answer_counts[answer] / self.row_count
            divergence += probability * math.log(probability / prior)
        return divergence * len(rows) / (len(rows) + RARE_TERM_PSEUDOCOUNT)


def _select_scope_rows(relevance: NDArray[np.float64]) -> frozenset[int]:
    peak = np.sort(relevance)[-PEAK_RANK:][0]
    threshold = max(SCOPE_RELEVANCE_FRACTION * peak, MIN_SCOPE_RELEVANCE)
    return frozenset(np.flatnonzero(relevance >= threshold).tolist())


def _extract_terms(text: str) -> set[str]:
    """Return the words of `text`, without a plural suffix, and their bigrams."""
    words = [word.removesuffix("s") for word in tokenize_words(text)]
    return {*words, *map(" ".join, pairwise(words))}
