"""Tests of the perturbations and of the redaction of trial names."""

from explora.core.example import Example
from explora.explanations.probes import (
    ProbeTrial,
    corrupt_trace,
    mask_trace,
    redact_probe_result,
    strip_natural_language,
)


def test_result_and_trial_names_redact_kinds_with_same_indices():
    names = ["mixture", "only Ann Lee", "only Bo Ek"]
    trials = [ProbeTrial("format", "none", [], None)]
    trials += [
        ProbeTrial("complementarity", name, [], None, index) for index, name in enumerate(names)
    ]
    probe_result = {
        "status": "done",
        "trials": [{"group": trial.group, "name": trial.name} for trial in trials],
    }
    redacted_rows = redact_probe_result(probe_result)["trials"]
    assert [row["name"] for row in redacted_rows] == [
        "none",
        "mixture",
        "only kind 1",
        "only kind 2",
    ]
    assert [f"{row['group']}: {row['name']}" for row in redacted_rows] == [
        trial.redacted_name for trial in trials
    ]
    assert probe_result["trials"][2]["name"] == "only Ann Lee"


def test_perturbations_of_calculation_and_of_factual_rationale():
    calculation = Example.create(
        {"q": "Ann has 32, Bob 42."}, "74", "Both have 32 + 42 = 74 well-made hats."
    )
    assert mask_trace(calculation) == "Both have _ + _ = _ well-made hats."
    assert strip_natural_language(calculation) == "32 + 42 = 74"
    _, _, left_operand, _, right_operand, _, total, *_ = corrupt_trace(calculation).split()
    assert int(left_operand) + int(right_operand) != int(total)

    inputs = {
        "context": "Ann visits Bob. Bob is a pilot. Cy visits Di. Di is a judge.",
        "question": "Who visits a pilot?",
    }
    factual_example = Example.create(inputs, "Ann", "We read that Ann visits Bob, a pilot.")
    assert mask_trace(factual_example) == "We read that _ _ _, a _."
    assert strip_natural_language(factual_example) == "Ann, visits, Bob, pilot"
    word_pairs = zip(
        corrupt_trace(factual_example).split(), factual_example.rationale.split(), strict=True
    )
    assert sum(new != old for new, old in word_pairs) == 4
