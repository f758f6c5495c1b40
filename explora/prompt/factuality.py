"""A lexical score of how well an explanation is grounded in the inputs (Ye and Durrett, 2022)."""

import re
from collections.abc import Mapping

from explora.parsing.normalization import tokenize_words

SENTENCE_END_PATTERN = re.compile(r"\n|(?<=[.!?])\s|(?<=[。;])")

_STOP_WORDS = frozenset(
    "a also an and are as at be because been being but by did do does finally first for from had "  # noqa: SIM905
    "has have he hence her him his in into is it its of on or out s second she since so than that "
    "the their them then there therefore these they third this those thus to was were which who "
    "with".split()
)
_LIST_MARKER_PATTERN = re.compile(
    r"^[ \t*#-]{0,8}(?:step \d+|\d{1,2}(?=[.)][ *]))[.):]?", re.IGNORECASE | re.MULTILINE
)
_CONJUNCTION_PATTERN = re.compile(r"\b(?:and|but|because|so)\b", re.IGNORECASE)
_FINAL_ANSWER_PATTERN = re.compile(r"\banswer is\b|\banswer:", re.IGNORECASE)


def compute_factuality(explanation: str, inputs: Mapping[str, str]) -> float:
    """Return the support, from 0 to 1, of the least supported claim in `explanation`.

    A claim's support is the fraction of its content words in its longest common subsequence with
    any one sentence of `inputs`. An explanation without claims scores 0.
    """
    from rapidfuzz.distance import LCSseq

    input_sentences = [
        extract_content_words(sentence)
        for text in inputs.values()
        for sentence in SENTENCE_END_PATTERN.split(text)
    ]
    support_scores = (
        max(LCSseq.similarity(claim, sentence) for sentence in input_sentences) / len(claim)
        for claim in extract_claims(explanation)
    )
    return min(support_scores, default=0.0)


def extract_claims(explanation: str) -> list[list[str]]:
    """Return the content words of each clause that has any and does not state the final answer."""
    sentences = SENTENCE_END_PATTERN.split(_LIST_MARKER_PATTERN.sub("", explanation))
    claims = (
        extract_content_words(clause)
        for sentence in sentences
        for clause in _CONJUNCTION_PATTERN.split(sentence)
        if not _FINAL_ANSWER_PATTERN.search(clause)
    )
    return list(filter(None, claims))


def extract_content_words(text: str) -> list[str]:
    """Return the words of `text` that are not English stop words."""
    return [word for word in tokenize_words(text) if word not in _STOP_WORDS]
