"""Extraction of candidate answer spans from a response. Every pattern runs in linear time."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

_COLONS = ":\N{FULLWIDTH COLON}"
# A colon, possibly after spaces or closing Markdown emphasis.
_COLON = rf"[ *_]{{0,4}}[{_COLONS}]"

MAX_BOXED_CHARS = 2000
_BOX_OPENING = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
# An <answer> tag or a box token; group 1 or 2 is set for a closing one.
_ANSWER_TAG = re.compile(
    r"<(/?)(?:final[_ -]?)?answer>|<\|(?:begin|(end))_of_box\|>", re.IGNORECASE
)

# The heading of another question: "Q:", "Problem 2.".
_QUESTION_HEADING = re.compile(
    r"^[ #*]{0,6}(?:q|question|problem|example|exercise|task|input) ?\d{0,3}[*]{0,2}[:.]",
    re.IGNORECASE | re.MULTILINE,
)
# A question mark, or the first words of a question without a heading.
_QUESTION_CUE = re.compile(
    r"[?\N{FULLWIDTH QUESTION MARK}]|^(?:Next|Compute|Calculate|Solve|Find|What)\b|\bHow m",
    re.MULTILINE,
)
# Words that retract an earlier statement: "Wait", "Actually", "mistake".
_SELF_CORRECTION = re.compile(
    r"(?:^|[.!?] )[ *]{0,3}(?:(?:but|oh),? )?(?:wait|actually|hmm+|oops|sorry|correction|no,)"
    r"|\b(?:mistake|re-?check|double-check|reconsider|second thought)",
    re.IGNORECASE | re.MULTILINE,
)
# The end of the text before an answer phrase that is not the model's answer: "a common wrong ".
_ALTERNATIVE_QUALIFIER = re.compile(
    r"\b(?:another|other|tempting|wrong|incorrect|alternative|second|next|common|worst|naive)"
    r"(?:[ -](?:best|likely|possible|plausible))? $"
    r"|\b(?:if|whether|suppose|assume|assuming)(?: that)? the(?: correct)? $",
    re.IGNORECASE,
)
# The end of the text before "option is" that makes it the answer: "the correct ".
_ENDORSING_QUALIFIER = re.compile(r"\b(?:correct|right|best|final) $", re.IGNORECASE)
_NEGATION = re.compile(r" (?:not|wrong|incorrect)\b")
# The end of the text before an answer phrase that starts a line or a conclusion: "so the ".
_SENTENCE_START = re.compile(
    r"(?:^|\n|\b(?:so|therefore|thus|hence),? )[*_]{0,2}(?:I think )?(?:(?:the|my) )?"
    r"(?:(?:final|correct) )?\Z",
    re.IGNORECASE,
)
# The text between two alternative answers: ", ", " or ".
_ALTERNATIVE_SEPARATOR = re.compile(r"[ $,/\\()]{0,8}(?:(?:or|and)[ $\\(]{1,6})?")
# The start of a sentence of at least four words, or a long left side of an equation.
_PROSE = re.compile(r"(?:[A-Za-z]{2}\S{0,20}|A [a-z]\S{0,20})(?: \S{1,40}){3}|[^\n=]{20,200}=")
_MAX_ANSWER_PHRASES = 8
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?\n])(?=\s|[A-Z])")
_MAX_ANSWER_LINES = 100
_MAX_BOXES = 4


class MarkerPatterns(NamedTuple):
    """Regular expressions for the markers of an answer and an explanation."""

    answer_line: re.Pattern[str]
    """A marker that starts a line: "Answer:", "**Final answer**", or GSM8K's "#### "."""
    answer_phrase: re.Pattern[str]
    """A marker anywhere in a sentence: "answer is", "option would be", "answer:"."""
    explanation: re.Pattern[str]
    """The marker "Explanation:", with optional Markdown emphasis."""


@cache
def compile_marker_patterns(
    answer: str = "Answer:", explanation: str = "Explanation:"
) -> MarkerPatterns:
    """Compile the patterns for the configured `answer` and `explanation` markers.

    The English markers always match too, because models fall back on them.
    """
    answer, explanation = _build_marker_regex(answer), _build_marker_regex(explanation)
    return MarkerPatterns(
        re.compile(
            rf"^[ \t>#*_-]{{0,8}}(?:(?:(?:the|my) )?(?P<final>final|correct(?:ed)?|revised) )?"
            rf"(?:answer{_COLON}|{answer}|answer[ *]{{0,4}}$)"
            r"(?:\*\*|__)?|^#### (?=\S+$)",
            re.IGNORECASE | re.MULTILINE,
        ),
        re.compile(
            r"\b(?:answer|(?P<option>option|choice)) (?:is|will be|(?P<might>would be|should be))\b"
            rf":?|\b(?:answer|correct option){_COLON}|(?<![a-z]){answer}"
            rf"|答案(?:[是为]|{_COLON}){{1,2}}",
            re.IGNORECASE,
        ),
        re.compile(
            rf"[*_]{{0,4}}(?:\bexplanation{_COLON}|(?<![a-z]){explanation})(?:\*\*|__)?",
            re.IGNORECASE,
        ),
    )


def _build_marker_regex(marker: str) -> str:
    """Escape `marker`, letting its final colon match any style of colon."""
    word = marker.rstrip(f"{_COLONS} ")
    return re.escape(word) + (_COLON if word != marker.rstrip() else "")


DEFAULT_MARKER_PATTERNS = compile_marker_patterns()


class MarkupSpan(NamedTuple):
    """The offsets of a box or a pair of tags, and the text that it encloses."""

    start: int
    end: int
    content: str


def find_last_boxed_spans(text: str) -> list[MarkupSpan]:
    r"""Return the closed, non-empty boxes among the last `_MAX_BOXES` `\boxed{}` commands."""
    boxes = []
    for opening in list(_BOX_OPENING.finditer(text))[-_MAX_BOXES:]:
        depth = 1
        for brace in _BRACE_OR_ESCAPE.finditer(
            text, opening.end(), opening.end() + MAX_BOXED_CHARS
        ):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                content = text[opening.end() : brace.start()].strip()
                boxes.append(MarkupSpan(opening.start(), brace.end(), content))
                break
    return [box for box in boxes if box.content]


def find_tagged_spans(text: str, truncated: bool) -> list[MarkupSpan]:
    """Return the spans enclosed by `<answer>` tags.

    If there is no closed pair and `truncated` is false, an unclosed tag extends to the end of
    `text`.
    """
    spans, opening = [], None
    for tag in _ANSWER_TAG.finditer(text):
        if not (tag[1] or tag[2]):
            opening = tag
        elif opening:
            spans.append(MarkupSpan(opening.start(), tag.end(), text[opening.end() : tag.start()]))
            opening = None
    if opening and not (truncated or spans):
        spans.append(MarkupSpan(opening.start(), len(text), text[opening.end() :]))
    return spans


def unwrap_boxes(text: str) -> str:
    r"""Replace the last `\boxed{}` commands of `text` with their contents."""
    for _ in range(_MAX_BOXES):
        for box in find_last_boxed_spans(text)[-1:]:
            text = text[: box.start] + box.content + text[box.end :]
    return text


class AnswerSpan(NamedTuple):
    """A part of a response that may contain the answer."""

    text: str
    is_explicit: bool
    """Whether the response marks this text as its answer."""
    is_delimited: bool = False
    """Whether the response also marks where the answer ends."""


def strip_final_answer(explanation: str) -> str:
    """Remove the last sentence of `explanation` if it only announces the answer."""
    *sentences, last_sentence = _SENTENCE_BOUNDARY.split(explanation)
    is_announcement = (
        DEFAULT_MARKER_PATTERNS.answer_phrase.search(last_sentence)
        and len(last_sentence.split()) <= 8
    )
    return "".join(sentences).strip() if is_announcement else explanation


def find_first_answer_offset(response: str, markers: MarkerPatterns) -> int | None:
    """Return the offset of the first answer marker in `response`, or None if it has none."""
    matches = [markers.answer_line.search(response), markers.answer_phrase.search(response)]
    offsets = [match.start() for match in matches if match]
    offsets += [response.find(markup) for markup in ("\\boxed", "<answer>") if markup in response]
    return min(offsets, default=None)


def find_answer_spans(
    response: str,
    markers: MarkerPatterns = DEFAULT_MARKER_PATTERNS,
    sentence_start_only: bool = False,
) -> list[AnswerSpan]:
    """Return the candidate answer spans of `response`, the most explicit first.

    With `sentence_start_only`, "the answer is" in the middle of a sentence is part of the answer
    and not a marker. The result is empty if the last two answer tags conflict.
    """
    answer_line, response = _find_final_answer_line(response, markers)
    if tags := find_tagged_spans(response, truncated=False):
        if _has_conflicting_spans(response, tags):
            return []
        content = tags[-1].content.strip()
        inner_spans = [
            span
            for span in _iter_answer_spans(content, None, markers, sentence_start_only)
            if span.is_explicit
        ]
        spans = [
            *inner_spans,
            AnswerSpan(content, is_explicit=True, is_delimited="\n" not in content),
        ]
    else:
        spans = list(_iter_answer_spans(response, answer_line, markers, sentence_start_only))
    return [span._replace(text=text) for span in spans if (text := span.text.strip())]


def is_prose(text: str) -> bool:
    """Return whether `text` starts like a sentence or a derivation rather than an answer."""
    return bool(_PROSE.match(text))


def _find_final_answer_line(
    response: str, markers: MarkerPatterns
) -> tuple[re.Match[str] | None, str]:
    """Return the decisive answer line, and `response` up to the start of another question."""
    answer_lines = markers.answer_line.finditer(response)
    answer_line = next(answer_lines, None)
    for next_line in islice(answer_lines, _MAX_ANSWER_LINES):
        assert answer_line
        stated_answer, _, between = (
            response[answer_line.end() : next_line.start()].lstrip().partition("\n")
        )
        is_revision = _SELF_CORRECTION.search(between) or (
            next_line["final"] and not answer_line["final"]
        )
        is_settled = stated_answer and not _PROSE.match(stated_answer)
        question = _QUESTION_HEADING.search(between) or (
            is_settled and not is_revision and _QUESTION_CUE.search(between)
        )
        if question:
            return answer_line, response[: next_line.start() - len(between) + question.start()]
        if response[next_line.end() : next_line.end() + 200].strip():
            answer_line = next_line
    return answer_line, response


def _iter_answer_spans(
    response: str,
    answer_line: re.Match[str] | None,
    markers: MarkerPatterns,
    sentence_start_only: bool,
) -> Iterator[AnswerSpan]:
    boxes = find_last_boxed_spans(response)
    if _has_conflicting_spans(response, boxes):
        last_line_start = response.rfind("\n", 0, boxes[-1].start)
        joined_content = ", ".join(box.content for box in boxes if box.end > last_line_start)
        yield AnswerSpan(joined_content, is_explicit=True, is_delimited=True)
        return
    last_box_spans = [
        AnswerSpan(box.content, is_explicit=True, is_delimited=True) for box in boxes[-1:]
    ]
    if not answer_line:
        yield from last_box_spans
        yield from _iter_phrase_spans(response, markers, sentence_start_only)
        yield AnswerSpan(response, is_explicit=False)
        return
    remainder = response[answer_line.end() :]
    first_line, _, later_lines = remainder.strip().partition("\n")
    is_derivation = bool(_PROSE.match(first_line))
    correction = _SELF_CORRECTION.search(later_lines)
    is_settled = not correction and first_line.strip("$").isalnum()
    if boxes and boxes[-1].start >= answer_line.end() and not is_settled:
        yield from last_box_spans
    if correction:
        yield from _iter_phrase_spans(
            later_lines[correction.start() :], markers, sentence_start_only
        )
    elif is_derivation:
        yield from _iter_phrase_spans(later_lines, markers, sentence_start_only=True)
    if answer_line[0].count("**") == 1:  # The whole line is bold, in free text that keeps markup.
        remainder = remainder.replace("**", "", 1)
    yield AnswerSpan(remainder, is_explicit=True)
    yield from _iter_phrase_spans(remainder, markers, sentence_start_only)
    yield from last_box_spans
    yield AnswerSpan(remainder, is_explicit=False)


def _iter_phrase_spans(
    text: str, markers: MarkerPatterns, sentence_start_only: bool
) -> Iterator[AnswerSpan]:
    """Yield the text after each answer phrase, the last phrase first.

    "The answer is" outranks "the answer would be" and "an option is".
    """
    ranked_phrases = []
    for phrase in list(markers.answer_phrase.finditer(text))[-_MAX_ANSWER_PHRASES:]:
        prefix = text[max(phrase.start() - 60, 0) : phrase.start()]
        if _ALTERNATIVE_QUALIFIER.search(prefix) or _NEGATION.match(text, phrase.end()):
            continue
        if sentence_start_only and (phrase["option"] or not _SENTENCE_START.search(prefix)):
            continue
        is_weak = phrase["might"] or (phrase["option"] and not _ENDORSING_QUALIFIER.search(prefix))
        correction = _SELF_CORRECTION.search(text, max(phrase.start() - 200, 0), phrase.start())
        remainder = text[phrase.end() :].rstrip().removesuffix("!")
        if prefix.rpartition("\n")[2].count("**") % 2:
            remainder = remainder.replace("**", "", 1)
        ranked_phrases.append((bool(correction or not is_weak), phrase.start(), remainder))
    return (
        AnswerSpan(remainder, is_explicit=True)
        for *_, remainder in sorted(ranked_phrases, reverse=True)
    )


def _has_conflicting_spans(response: str, spans: list[MarkupSpan]) -> bool:
    """Return whether the last two `spans` are adjacent and differ in content."""
    if len(spans) < 2 or spans[-2].content == spans[-1].content or spans[-2].end > spans[-1].start:
        return False
    return bool(_ALTERNATIVE_SEPARATOR.fullmatch(response, spans[-2].end, spans[-1].start))
