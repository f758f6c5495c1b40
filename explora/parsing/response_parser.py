"""Parsing of a model response into its answer and its explanation.

An answer goes through three stages, each once: normalization (reasoning, end tokens, characters),
unwrapping (a JSON object, markup, a field name) and extraction by the answer format.
"""

import re
from dataclasses import dataclass
from typing import Literal

from explora.parsing.answer_extraction import (
    AnswerSpan,
    MarkerPatterns,
    find_answer_spans,
    find_first_answer_offset,
    find_tagged_spans,
    is_prose,
)
from explora.parsing.base import AnswerFormat
from explora.parsing.characters import (
    strip_trailing_end_tokens,
    truncate_at_end_token,
)
from explora.parsing.normalization import strip_reasoning
from explora.parsing.wrappers import find_json_wrapper, strip_confidence_lines, strip_field_name

ExplanationPosition = Literal["none", "before", "after"]

_BECAUSE = re.compile(r"(?<=\S),? because\b")
_SINGLE_ITEM_LIST = re.compile(r'\A\[\s*"([^"]*)"\s*\]\Z')
_MAX_BARE_ANSWER_WORDS = 3


@dataclass(frozen=True)
class ResponseParser:
    """Parses the responses to one prompt template."""

    answer_format: AnswerFormat
    markers: MarkerPatterns
    explanation_position: ExplanationPosition
    is_multiline: bool
    answer_pattern: str | None
    answer_template: str | None
    question_prefix: str
    """The start of a rendered question, used to detect one that the model generates."""
    answer_prefix: str
    """The text that follows a question in a plain-text prompt."""

    def parse_answer(self, response: str, truncated: bool) -> str | None:
        """Return the answer in `response`, or None if it cannot be parsed with certainty.

        If `truncated` is true, only an answer that is known to be complete is accepted.
        """
        if self.answer_pattern:
            return self._parse_with_pattern(
                self.answer_pattern, strip_reasoning(response, self.answer_pattern), truncated
            )
        answer_format = self.answer_format
        if not answer_format.is_bare_answer(response):
            response, truncated = self._normalize_response(response, truncated)
        response = response.lstrip()
        if answer_format.uses_full_response:
            response, truncated = self._strip_explanation(response, truncated)
            if truncated and not answer_format.is_self_delimiting:
                return None
            return self._parse_full_response(response)
        if not truncated and answer_format.is_bare_answer(response):
            return answer_format.extract_answer(response.strip(), is_explicit=True)
        if (end := self._find_next_question(response)) > 0:
            response, truncated = response[:end], False
        if (wrapped_text := self._find_wrapped_text(response)) is not None:
            return self._extract_answer(wrapped_text, truncated=False, is_wrapped=True)
        return self._extract_answer(response, truncated, is_wrapped=False)

    def parse_explanation(self, response: str) -> str:
        """Return the explanation in `response`, or "" if the template requests none."""
        if self.explanation_position == "none":
            return ""
        if self.answer_pattern:
            response = strip_reasoning(response, self.answer_pattern + (self.answer_template or ""))
            return re.sub(self.answer_pattern, "", response, count=1).strip()
        if self.explanation_position == "before":
            return self._extract_text_before_answer(strip_reasoning(response))
        head, remainder = self._split_explanation(strip_reasoning(response))
        later_lines = (
            "" if self.answer_format.uses_full_response else head.strip().partition("\n")[2]
        )
        return self._extract_text_before_answer(f"{later_lines} {remainder or ''}")

    def find_turn_end(self, response: str, truncated: bool) -> int | None:
        """Return the offset at which `response` continues past its own turn, or None.

        A plain-text completion has no end-of-turn token, so the model may generate further
        questions.
        """
        visible_text = strip_reasoning(response, self.answer_pattern or "").lstrip()
        if not visible_text or not response.endswith(visible_text):
            return None
        uses_full_response = self.answer_format.uses_full_response
        end_offsets = [] if uses_full_response else [self._find_next_question(visible_text)]
        is_heading = self.question_prefix.endswith(":")
        if is_heading or self.explanation_position == "before" or uses_full_response:
            question_start = f"\n\n{self.question_prefix}"
            answer_offset = visible_text.find(f"\n{self.answer_prefix}")
            if answer_offset >= 0:
                end_offsets.append(visible_text.rfind(question_start, 0, answer_offset))
            elif truncated and uses_full_response and self.question_prefix:
                end_offsets.append(visible_text.rfind(question_start))
        if self.explanation_position == "none" and not (self.is_multiline or self.answer_template):
            head, blank_line, _ = visible_text.partition("\n\n")
            if blank_line and self._is_standalone_answer(head):
                end_offsets.append(len(head))
        end = min((offset for offset in end_offsets if offset > 0), default=None)
        return end and len(response) - len(visible_text) + end

    def is_complete(self, response: str) -> bool:
        """Return whether `response` has an answer that cannot be the start of its reasoning."""
        if self.parse_answer(response, truncated=False) is None:
            return False
        visible_text = strip_reasoning(response, self.answer_pattern or "").strip()
        if self.answer_pattern or find_first_answer_offset(visible_text, self.markers) is not None:
            return True
        head = (
            self._split_explanation(visible_text)[0]
            if self.explanation_position == "after"
            else visible_text
        )
        if self.explanation_position == "before" or not self._is_standalone_answer(head):
            return False
        # A sentence may be reasoning whose opening marker the model left out.
        is_sentence = (
            head.strip().endswith((".", "?", "!"))
            and not self.answer_format.is_extractable_from_prose
        )
        return self.answer_format.is_bare_answer(head) or not is_sentence

    def _normalize_response(self, response: str, truncated: bool) -> tuple[str, bool]:
        """Remove reasoning and end tokens. A response that has an end token is not truncated."""
        response = strip_reasoning(response)
        if self.answer_format.uses_full_response:
            text = strip_trailing_end_tokens(response)
        else:
            text = truncate_at_end_token(response)
        return text, truncated and response.endswith(text)

    def _find_wrapped_text(self, response: str) -> str | None:
        """Return the answer field of a JSON wrapper ("" if unusable), or None without a wrapper."""
        answer_format = self.answer_format
        wrapper = find_json_wrapper(
            response, answer_format.phrases["answer"], answer_format.is_open_ended
        )
        if not wrapper or self.markers.answer_line.search(response, wrapper.end):
            return None
        if answer_format.is_multilabel or answer_format.is_open_ended:
            return wrapper.value or ""
        return _SINGLE_ITEM_LIST.sub(r"\1", wrapper.value or "")

    def _extract_answer(self, styled_text: str, truncated: bool, is_wrapped: bool) -> str | None:
        """Remove styling and a field name, then try each candidate span in order."""
        answer_format = self.answer_format
        response = answer_format.remove_styling(styled_text)
        text, truncated = self._strip_explanation(response.text.lstrip(), truncated)
        if not answer_format.is_bare_answer(text):
            text = strip_field_name(text if self.is_multiline else strip_confidence_lines(text))
        if not truncated and answer_format.is_bare_answer(text):
            return answer_format.extract_answer(text.strip(), is_explicit=True)
        if truncated:
            text, truncated = self._strip_incomplete_text(text)
        sentence_start_only = answer_format.is_open_ended and self.explanation_position != "before"
        for span in find_answer_spans(text, self.markers, sentence_start_only):
            # Unmarked truncated text may be an unfinished derivation, unless it is a short answer.
            if truncated and not span.is_explicit and not self._is_short_answer(span.text):
                break
            marked_span = span._replace(is_explicit=span.is_explicit or is_wrapped)
            span_text, is_explicit = self._trim_span(marked_span)
            bare_text = answer_format.unwrap_span(span_text)
            if not answer_format.is_bare_answer(bare_text):
                prose = response.select_part(span_text if is_explicit else self._select_prose(span))
                if answer := answer_format.extract_from_prose(prose):
                    return answer
            if (answer := answer_format.extract_answer(bare_text, is_explicit)) is not None:
                return answer
            if is_explicit and answer_format.has_answer_attempt(bare_text):
                break
        return None

    def _select_prose(self, span: AnswerSpan) -> str:
        """Return the part of an unmarked `span` that is not reasoning about the labels."""
        if self.explanation_position == "before" and self.answer_format.is_single_line:
            return span.text.rpartition("\n\n")[2]
        return span.text

    def _strip_explanation(self, response: str, truncated: bool) -> tuple[str, bool]:
        """Remove an explanation that follows the answer, which is then complete."""
        if self.explanation_position == "after":
            answer_text, explanation = self._split_explanation(response)
            if answer_text.strip():
                return answer_text, truncated and explanation is None
        return response, truncated

    def _parse_with_pattern(self, pattern: str, response: str, truncated: bool) -> str | None:
        answer_format = self.answer_format
        is_multiline = self.is_multiline or (
            answer_format.uses_full_response and answer_format.allows_multiline
        )
        match = re.search(pattern, response, re.DOTALL if is_multiline else 0)
        allows_multiline = (
            is_multiline or answer_format.uses_full_response or answer_format.allows_multiline
        )
        if allows_multiline:
            match = match or re.search(pattern, response, re.DOTALL)
        if not match:
            return None
        answer_group = 1 if match.groups() else 0
        if truncated and match.end(answer_group) == len(response):
            return None
        text = (match[answer_group] or "").strip()
        if text and not allows_multiline:
            text = text.splitlines()[0]
        return self.answer_format.parse_answer(text, is_explicit=True) if text else None

    def _parse_full_response(self, response: str) -> str | None:
        """Parse an answer that may contain any text, including text that resembles a marker."""
        response = response.strip()
        explains_first = self.explanation_position == "before"
        if explains_first and (answer_line := self.markers.answer_line.search(response)):
            return self._parse_after_marker(response[answer_line.end() :].strip())
        if self.answer_format.is_self_delimiting:
            return self._parse_after_marker(response)
        for text, is_explicit, _ in find_answer_spans(response, self.markers)[:1]:
            first_line = text.partition("\n")[0]
            if is_explicit and explains_first:
                return self._parse_after_marker(text)
            if (
                is_explicit
                and self.answer_format.find_label(first_line)
                and not self.answer_format.find_label(response)
            ):
                return first_line
        return self.answer_format.extract_answer(response, is_explicit=False) if response else None

    def _parse_after_marker(self, text: str) -> str | None:
        next_question = text.find(f"\n\n{self.question_prefix}") if self.question_prefix else -1
        if next_question > 0 and (
            self.answer_format.is_self_delimiting
            or self.markers.answer_line.search(text, next_question)
        ):
            text = text[:next_question]
        first_line, _, remainder = text.partition("\n")
        is_followed_by_remark = (
            remainder.startswith("\n")
            and len(first_line.split()) <= _MAX_BARE_ANSWER_WORDS
            and not first_line.endswith((",", ":", "!"))
            and "```" not in first_line
        )
        is_single_line = not (self.is_multiline or self.answer_format.allows_multiline)
        if is_single_line and (is_followed_by_remark or self.answer_format.find_label(first_line)):
            text = first_line
        text = text.strip()
        return self.answer_format.parse_answer(text, is_explicit=True) if text else None

    def _strip_incomplete_text(self, response: str) -> tuple[str, bool]:
        """Remove the last line of a truncated `response`; return whether more may be missing."""
        tags = find_tagged_spans(response, truncated=True)
        if tags:
            return response[: tags[-1].end], False
        separator = "\n\n" if self.answer_format.is_multilabel else "\n"
        return response.rpartition(separator)[0], True

    def _find_next_question(self, response: str) -> int:
        """Return the offset of a generated next question, or -1 if there is none.

        A derivation may quote its own question before the answer; that does not count.
        """
        if (
            not self.question_prefix
            or (question_offset := response.find(f"\n{self.question_prefix}")) < 0
        ):
            return -1
        is_heading = self.question_prefix.endswith(":")
        if self.explanation_position != "before" and (
            is_heading or self._is_standalone_answer(response[:question_offset])
        ):
            return question_offset
        answer_offset = find_first_answer_offset(response, self.markers)
        return (
            -1
            if answer_offset is None
            else response.find(f"\n{self.question_prefix}", answer_offset)
        )

    def _trim_span(self, span: AnswerSpan) -> tuple[str, bool]:
        """Return the part of `span` that can hold the answer, and whether it is explicit."""
        text, is_explicit, is_delimited = span
        lines = text.splitlines()
        if is_delimited or self.answer_format.allows_multiline:
            return text, is_explicit
        if self.is_multiline and not self.answer_format.is_extractable_from_prose:
            return text, is_explicit
        if (
            is_explicit
            and self.answer_format.is_extractable_from_prose
            and is_prose(text)
            and len(lines) > 1
        ):
            # The answer heading is followed by a derivation.
            paragraph = text.partition("\n\n")[0]
            return self.markers.explanation.split(paragraph, maxsplit=1)[0], True
        if is_explicit or self.answer_format.is_single_line or self.explanation_position == "after":
            uses_last_line = self.explanation_position == "before" and not is_explicit
            if not is_explicit and lines[0].endswith(":"):
                # An introduction is skipped, unless a list of candidates follows it.
                uses_last_line |= sum(map(bool, lines)) == 2
            return lines[-1 if uses_last_line else 0], is_explicit
        return text, is_explicit

    def _is_short_answer(self, text: str) -> bool:
        return self.explanation_position != "before" and len(text.split()) <= _MAX_BARE_ANSWER_WORDS

    def _is_standalone_answer(self, text: str) -> bool:
        """Return whether the leading `text` is an answer, not an introduction or a derivation."""
        text = text.strip()
        if self.answer_format.is_bare_answer(text):
            return True
        if (
            self.answer_format.uses_full_response
            or text.endswith(":")
            or self.answer_format.parse_answer(text, is_explicit=False) is None
        ):
            return False
        return self.answer_format.is_open_ended or len(text.split()) <= _MAX_BARE_ANSWER_WORDS

    def _split_explanation(self, response: str) -> tuple[str, str | None]:
        """Split `response` at `Explanation:` or "because"; without either, the rest is None."""
        match = self.markers.explanation.search(response)
        if self.answer_format.uses_full_response:
            marker_matches = self.markers.explanation.finditer(response)
            match = next(
                (marker for marker in marker_matches if response[marker.start() - 1] == "\n"), match
            )
        else:
            match = match or _BECAUSE.search(response)
        return (
            (response[: match.start()], response[match.end() :].strip())
            if match
            else (response, None)
        )

    def _extract_text_before_answer(self, response: str) -> str:
        response = response.strip()
        answer_line = self.markers.answer_line.search(response)
        explanation_marker = self.markers.explanation.match(response)
        start = explanation_marker.end() if explanation_marker else 0
        end = answer_line.start() if answer_line else None
        return response[start:end].strip()
