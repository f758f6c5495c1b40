"""Tests of the factuality and consistency of explanations, and of ranking their combinations."""

from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from explora.dataset import synth
from explora.prompt.factuality import compute_factuality
from explora.prompt.template import PromptTemplate
from explora.scoring.scorer import is_explanation_consistent
from explora.search.baselines import find_best_combinations

INPUTS = {
    "context": "Ann visits Bob. Bob is a pilot. Cy visits Di. Di is a judge.",
    "question": "Who visits a pilot?",
}


@pytest.mark.parametrize(
    ("explanation", "expected_score"),
    [
        ("Ann visits Bob and Bob is a pilot.", 1),
        ("First, Ann visits Bob. So the answer is Zed.", 1),
        ("Ann visits Bob and Di is a pilot.", 1 / 2),
        ("Ann visits Di.", 2 / 3),
        ("Bob visits Ann.", 1 / 2 - 1 / 6),
        ("Bob is not a pilot.", 2 / 3),
        ("1. Ann visits Bob.\n**Step 2:** Bob is a pilot.", 1),
        ("", 0),
    ],
)
def test_factuality_is_score_of_weakest_claim(explanation, expected_score):
    assert compute_factuality(explanation, INPUTS) == pytest.approx(expected_score)


@given(st.integers(0, 10**6), st.data())
def test_synth_claim_is_factual_if_and_only_if_context_contains_it(seed, data):
    (record,) = synth.generate_dataset(1, seed)["data"]
    (paragraph,) = record["paragraphs"]
    (question,) = paragraph["qas"]
    inputs = {"context": paragraph["context"], "question": question["question"]}
    sentences = inputs["context"].removesuffix(".").split(". ")
    names = sorted({sentence.split()[0] for sentence in sentences})
    assert (len(sentences), len(names)) == (8, 8)
    entailed_names = [name for name in names if synth.entails(inputs, inputs["context"], name)]
    assert entailed_names == [question["answers"][0]["text"]]
    assert synth.entails(inputs, record["title"], entailed_names[0])

    predicate = data.draw(st.sampled_from(sentences)).partition(" ")[2]
    claim = f"{data.draw(st.sampled_from(names))} {predicate}"
    assert (compute_factuality(claim, inputs) >= 0.8) == (claim in sentences)


def test_synth_consistency_is_independent_of_factuality():
    assert synth.entails(INPUTS, "Cy visits Di and Di is a pilot.", "cy")
    assert not synth.entails(INPUTS, "Ann visits Bob and Bob is a pilot.", "Bob")
    assert not synth.entails(INPUTS, "Cy visits Di and Di is a judge.", "Cy")


@pytest.mark.parametrize(
    ("options", "explanation", "answer", "expected_verdict"),
    [
        ({"metric": "numeric"}, "3 + 4 = 7 hats.", "7", True),
        ({"metric": "numeric"}, "3 + 4 = 7 hats.", "4", False),
        ({"metric": "choice"}, "So option (B) fits.", "C", False),
        ({"labels": ["bug", "bill"]}, "It is no bill. This is a bug.", "bug", True),
        ({"labels": ["bug", "bill"]}, "This is a bug.", "bill", False),
        ({"labels": ["yes", "no"]}, "There is no doubt.", "yes", None),
        ({}, "She was born in Lima.", "lima", True),
        ({}, "She was born in Lima.", "peru", False),
    ],
)
def test_explanation_is_consistent_with_its_final_answer(
    options, explanation, answer, expected_verdict
):
    assert (
        is_explanation_consistent(PromptTemplate("", ["q"], **options), explanation, answer)
        is expected_verdict
    )


@given(st.integers(0, 1000))
def test_best_combinations_match_brute_force(seed):
    slots = [range(3), range(3, 4), range(4, 8), range(8, 10)]
    scores = np.random.default_rng(seed).normal(size=(10, 10))

    def compute_total_score(combination):
        pairs = [*permutations(combination, 2), *zip(combination, combination, strict=True)]
        return sum(scores[pair] for pair in pairs)

    assert (
        find_best_combinations(slots, scores, 5)
        == sorted(product(*slots), key=compute_total_score)[:-6:-1]
    )
