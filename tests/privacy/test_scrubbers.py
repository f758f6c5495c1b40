"""Tests of the removal of quotes from prompt templates."""

import pytest

from explora.core.example import Example
from explora.privacy.scrubbers import scrub_template
from explora.privacy.text_matcher import ErasedTextMatcher
from explora.prompt.template import PromptTemplate

SECRET = "Zofia Quist owes 4815162342 for her kidney operation"


@pytest.mark.parametrize(
    ("suffix", "expected_suffix"),
    [
        (f"Be brief.\n{SECRET} is red.\nBe exact.", "Be brief.\n[erased]\nBe exact."),
        ("Be brief.\nZofia Quist\nand her kidney", "Be brief.\nZofia Quist\nand her kidney"),
        ("Be brief.\nfor her\nkidney operation today", "Be brief.\n[erased]\n"),
    ],
)
def test_only_lines_that_quote_erased_row_are_removed_from_suffix(suffix, expected_suffix):
    erased_row = Example.create({"text": f"{SECRET} today"}, "red")
    matcher = ErasedTextMatcher([erased_row], [erased_row.key], [erased_row.id])
    template = PromptTemplate("", ["text"], instruction_suffix=suffix)
    assert scrub_template(template, matcher).instruction_suffix == expected_suffix
