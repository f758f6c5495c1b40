"""Which lines of a teacher's response become rules."""

import pytest

from explora.core.example import Example
from explora.optimizers.auto.rule_extraction import MAX_RULE_CHARS, RuleExtractor
from explora.prompt.template import PromptTemplate

SOURCE_TEXT = (
    "Hello, my card was charged twice for order 88231, says Okonkwo (ada@example.org). "
    "I would like to cancel my Premium plan."
)


@pytest.mark.parametrize(
    ("response", "expected_rules"),
    [
        ("Here is my rule:\n- Refunds go to billing.", ["Refunds go to billing."]),
        (
            "```\n1. **Be brief.**\n2) Be exact. Always so.\n```",
            ["Be brief.", "Be exact. Always so."],
        ),
        ('"Refund" means "billing"\n## Rules', ['"Refund" means "billing"']),
        (
            "Sure! Fees, e.g. VAT, are billing. Be brief.",
            ["Fees, e.g. VAT, are billing.", "Be brief."],
        ),
        ("If it says my card was charged twice, say billing. Be brief.", ["Be brief."]),
        ("Tickets from Okonkwo are billing. Be brief.", ["Be brief."]),
        ("Order 88231 is billing. Mail to ada@example.org too. Be brief.", ["Be brief."]),
        ("Account zx-secret-77 is billing.\nBe brief.", ["Be brief."]),
        ("To cancel my Premium plan is billing.", ["To cancel my Premium plan is billing."]),
        ("billing", []),
        ("Its answer: Yes\nIts answer: No", []),
        ("Route the ticket. Be brief. Be brief.", ["Be brief."]),
        ("word " * MAX_RULE_CHARS, []),
    ],
)
def test_rule_is_short_and_quotes_no_row(response, expected_rules):
    """A phrase that several rows share identifies none of them, so a rule may use it."""
    source = Example.create({"text": SOURCE_TEXT}, "billing", columns={"account": "zx-secret-77"})
    rows = [
        Example.create({"text": f"{verb} to cancel my Premium plan"}, "billing") for verb in "ab"
    ]
    template = PromptTemplate("Route the ticket.", ["text"], ["billing"])
    extractor = RuleExtractor(template, [source, *rows], ["Its answer:"])
    extractor.add_source_examples([source])
    assert extractor.extract_rules(response) == expected_rules
