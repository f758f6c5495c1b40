"""The parser's verdicts on RouteLLM's recorded GSM8K responses, against the recorded verdicts."""

import csv
import json
import re
from collections import Counter

from explora.prompt.template import PromptTemplate

TEMPLATE = PromptTemplate("", ["question"], (), "before", metric="numeric")


def classify_verdict(response, gold, is_recorded_correct):
    answer, answer_format = TEMPLATE.parse(response), TEMPLATE.answer_format
    is_correct = answer is not None and answer_format.is_match(answer, gold)
    # The recorded verdict compares the last run of digits, without its sign or decimal point.
    last_digits = re.findall(r"\d+", response.replace(",", ""))[-1:]
    if is_correct == is_recorded_correct:
        return "agreement"
    assert (last_digits == [gold]) == is_recorded_correct, response
    if answer is None:
        return "unparsed"
    if is_correct:
        return "correct with decimals" if "." in answer else "correct before another number"
    return "incorrect with the gold's digits"


def test_every_disagreement_has_a_known_cause(public_data):
    lines = (public_data / "gsm8k/test.jsonl").read_text().splitlines()
    golds = {
        row["question"].strip(): TEMPLATE.answer_format.parse_gold(row["answer"])
        for row in map(json.loads, lines)
    }
    with (public_data / "routellm/gsm8k_responses.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    models = [name for name in rows[0] if f"{name}_response" in rows[0]]
    counts = Counter(
        classify_verdict(
            row[f"{model}_response"], golds[row["prompt"].strip()], row[model] == "True"
        )
        for row in rows
        for model in models
    )
    assert counts == {
        "agreement": 2519,
        "correct before another number": 66,
        "correct with decimals": 46,
        "incorrect with the gold's digits": 6,
        "unparsed": 1,
    }
