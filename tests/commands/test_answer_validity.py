"""Tests that `predict` and the runtime agree on answers, and of requests that get HTTP 500."""

import csv
import json
import random
from types import SimpleNamespace

import pytest

import explora
from explora.core.errors import InputError, RunError
from explora.core.request import Completion, Request, SamplingParams
from explora.engines.openai import OpenAIEngine
from explora.prompt.answers import is_valid_answer
from explora.prompt.template import PromptTemplate

from scripted import LABELS, build_error_response, make_row, write_csv

TEXTS = [make_row(number)[0] for number in range(1000, 1070)]
SERVER_ERROR = build_error_response(500, "internal error")


@pytest.fixture
def run_prediction(project, without_prefect):
    """Return a function that predicts `TEXTS`, and returns the summary and the predictions."""
    project.select("search.method=zero-shot")
    input_path, output_path = project.directory / "new.csv", project.directory / "out.csv"
    write_csv(input_path, [[text] for text in TEXTS], ["text"])

    def run(*overrides, **options):
        summary = explora.predict(
            project.config_path, input_path, output_path, overrides, **options
        )
        if not summary["out"]:
            return summary, []
        with output_path.open(newline="") as file:
            return summary, [row["prediction"] or None for row in csv.DictReader(file)]

    return run


def test_runtime_and_predict_give_the_same_answers(project, server, run_prediction):
    responses = [("purple", "stop"), ("red", "length"), (None, "stop"), ("**Red**.", "stop")]
    responses += [(LABELS[index % 3], "stop") for index in range(len(TEXTS) - len(responses))]

    def generate_response(body):
        query = body["messages"][-1]["content"]
        pairs = zip(TEXTS, responses, strict=True)
        return next((response for text, response in pairs if text in query), "red")

    server.generate_response = generate_response
    _, predictions = run_prediction()
    assert predictions[:4] == [None, None, None, "red"]
    prompt = explora.load(project.prompt_directory)
    for (text, finish_reason), expected in zip(responses[:6], predictions, strict=False):
        is_truncated = finish_reason == "length"
        choice = SimpleNamespace(message=SimpleNamespace(content=text), finish_reason=finish_reason)
        assert prompt.parse(text, is_truncated) == expected
        for value in (text, is_truncated), (text, finish_reason), SimpleNamespace(choices=[choice]):
            assert prompt.answer(lambda _, value=value: value, text="x") == expected
    assert prompt.answer(lambda _: None, text="x") is None
    with pytest.raises(InputError, match="has type dict"):
        prompt.answer(lambda _: {}, text="x")


@pytest.mark.parametrize("metric", ["exact", "contains"])
def test_answer_outside_the_labels_is_invalid(metric):
    template = PromptTemplate("", ["text"], LABELS, metric=metric)
    assert is_valid_answer(template, template.parse("Red."))
    assert not is_valid_answer(template, template.parse("purple"))


def test_row_that_always_gets_http_500_is_named_and_not_cached(server, run_prediction):
    server.inject_fault = lambda body: TEXTS[5] in json.dumps(body) and SERVER_ERROR
    summary, predictions = run_prediction("model.retries=null")
    assert [index for index, value in enumerate(predictions) if value is None] == [5]
    assert summary["unanswered"]["refused"]["rows"] == 1
    assert "row 7: " in summary["unanswered"]["refused"]["first"]
    assert "HTTP 500" in summary["unanswered"]["refused"]["first"]
    assert run_prediction()[1] == predictions
    server.inject_fault = lambda body: None
    summary, predictions = run_prediction()
    assert (all(predictions), summary["calls"]["new"]) == (True, 1)


def test_outage_stops_predict_and_is_not_cached(project, server, run_prediction):
    max_request_count = len(server.requests) + 55
    server.inject_fault = lambda body: len(server.requests) >= max_request_count and SERVER_ERROR
    with pytest.raises(RunError, match=r"HTTP 500.*tried 3 times"):
        run_prediction()
    assert not (project.directory / "out.csv").exists()
    server.inject_fault = lambda body: None
    assert all(run_prediction()[1])


def test_random_server_errors_are_not_attributed_to_a_request(project, server):
    rng = random.Random(0)
    server.inject_fault = lambda body: rng.random() < 0.5 and SERVER_ERROR
    engine = OpenAIEngine(project.load_config("model.retries=null", "model.concurrency=32").model)
    requests = [Request(f"item {number}", SamplingParams(8)) for number in range(60)]
    results = dict(result for batch in engine.generate(requests) for result in batch)
    assert all(isinstance(result, Completion) for result in results.values())


def test_estimate_respects_the_token_limit_in_model_options(run_prediction):
    summary, _ = run_prediction("model.options.max_tokens=1000", estimate=True)
    assert summary["estimate"]["completion_tokens"] == 1000 * len(TEXTS)
