"""Inference strategies, run against stubbed responses."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from explora.core.request import Completion, RequestFailure, SamplingParams
from explora.prompt.strategies import (
    Generation,
    PlanAndSolve,
    RejectionSampling,
    RequestContext,
    SelfConsistency,
    SingleCall,
    deserialize_strategy,
)
from explora.prompt.template import PromptTemplate

QUERY = ((), {"question": "2 + 2?"})


def run_strategy(strategy, generate_response, prompt_format="chat", queries=(QUERY,)):
    """Return the results of `strategy` for `queries`, and the requests that it sent."""
    sent_requests = []

    def generate_completions(requests):
        sent_requests.extend(requests)
        return [
            response
            if isinstance(response, RequestFailure)
            else Generation("k", Completion(response, False, 1, 1))
            for response in map(generate_response, requests)
        ]

    template = PromptTemplate("Add.", ["question"], metric="numeric")
    context = RequestContext(template, prompt_format, SamplingParams(8), generate_completions)
    return strategy.run_queries(context, queries), sent_requests


@given(st.lists(st.sampled_from(["1", "2", "3", "no idea"]), min_size=10, max_size=10))
def test_early_stopping_agrees_with_full_vote(responses):
    (prediction,), requests = run_strategy(
        SelfConsistency(SingleCall()), lambda request: responses[request.sample_index]
    )
    vote_counts = Counter(response for response in responses if response != "no idea")
    assert prediction.answer == (vote_counts.most_common(1)[0][0] if vote_counts else None)
    sample_indexes = [request.sample_index for request in requests]
    assert sample_indexes == list(range(len(prediction.generations)))


def test_unanimous_vote_of_equivalent_numbers_stops_after_six_samples():
    (prediction,), requests = run_strategy(
        SelfConsistency(SingleCall()), lambda request: ["4", "4.0", "8/2"][request.sample_index % 3]
    )
    assert (prediction.answer, len(requests)) == ("4", 6)
    assert {request.sampling.temperature for request in requests} == {0.5}


def test_plan_and_solve_parses_answer_from_second_call():
    def generate_response(request):
        if "secret" in request.prompt:
            return RequestFailure("no")
        return " 4" if "Plan: 17" in request.prompt else " Plan: 17 steps."

    queries = [((), {"question": "secret"}), QUERY]
    results, requests = run_strategy(PlanAndSolve(), generate_response, "text", queries)
    failure, prediction = results
    assert failure == RequestFailure("no")
    assert (prediction.answer, len(prediction.generations)) == ("4", 2)
    assert "make a plan" in requests[1].prompt
    assert requests[2].prompt == requests[1].prompt + " Plan: 17 steps.\nAnswer:"


@pytest.mark.parametrize(
    ("factual_index", "expected_answer", "call_count"), [(0, "4", 1), (2, "4", 3), (9, "10", 4)]
)
def test_rejection_sampling_retries_until_explanation_is_factual(
    factual_index, expected_answer, call_count
):
    def generate_response(request):
        if request.sample_index == factual_index:
            return "Ann has 4 hats.\nAnswer: 4"
        return f"Ann has 10 hats.\nAnswer: {10 + request.sample_index}"

    query = ((), {"question": "Ann has 4 hats. Bob has 10 hats. How many has Ann?"})
    strategy = RejectionSampling(
        SingleCall(forces_reasoning=True), sample_count=4, temperature=0.5, min_factuality=0.8
    )
    (prediction,), requests = run_strategy(strategy, generate_response, queries=[query])
    assert prediction.answer == prediction.generations[-1].answer == expected_answer
    assert len(prediction.generations) == call_count
    assert [request.sampling.temperature for request in requests] == [0] + [0.5] * (call_count - 1)


@pytest.mark.parametrize(
    "strategy",
    [
        SingleCall(),
        SingleCall(forces_reasoning=True),
        SelfConsistency(PlanAndSolve(), 3, 0.7),
        RejectionSampling(SingleCall(), 3, 0.7, 1),
    ],
)
def test_serialization_round_trip_preserves_strategy(strategy):
    assert deserialize_strategy(strategy.to_dict()) == strategy
