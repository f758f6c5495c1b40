"""Tests of quote detection."""

import pytest

from explora.core.quotes import PhraseMatcher, build_input_matcher, iter_phrases, redact_quotes


@pytest.mark.parametrize(
    ("text", "expected_phrases"),
    [("", []), ("a", [("a",)]), ("a b c", [("a", "b"), ("b", "c")])],
)
def test_text_shorter_than_max_size_is_one_phrase(text, expected_phrases):
    assert list(iter_phrases(text.split(), 2)) == expected_phrases


def test_phrase_matcher_requires_consecutive_whole_words():
    matcher = PhraseMatcher([("red", "apple"), ("4815",)], str.split)
    assert matcher.has_match("a red apple")
    assert not matcher.has_match("red ripe apple 48151")
    assert matcher.find_absent_phrases(["red", "apple 4815"]) == {("red", "apple")}


@pytest.mark.parametrize(
    ("input_values", "expected_match"),
    [
        (["my card was lost"], True),
        (["my card was lost", "another field"], False),
        (["tickets"], True),
        (["sort"], False),
        ([""], False),
    ],
)
def test_inputs_match_across_lines_but_short_inputs_only_at_line_end(input_values, expected_match):
    is_quoted = build_input_matcher(["sort these tickets", "my card", "was lost"], str.split)
    assert is_quoted(input_values) is expected_match


def test_redaction_removes_quoted_ngrams_and_rare_words():
    message = "HTTP 400: cannot process 'my card was lost' for Zofia"
    redacted = redact_quotes(message, ["Zofia says my card was lost"])
    assert redacted == "HTTP 400: cannot process '…' for …"
