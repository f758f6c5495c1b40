"""Tests that reported usage equals the provider's charges, and published settings those sent."""

import shutil
import time

import pytest

import explora
from explora.core.errors import LimitReachedError
from explora.core.request import Request, RequestFailure, SamplingParams
from explora.engines.model import ModelChangedError, ModelManager
from explora.evaluation.cached_client import CachedClient
from explora.evaluation.run import Run

import replays
from replays import build_completion_response
from scripted import build_error_response

pytestmark = pytest.mark.usefixtures("without_prefect")

PRICE_OVERRIDE = "model.price={input: 1000, output: 10000, cached_input: 100}"
"""An input token costs 0.001, an output token 0.01 and a cached input token 0.0001."""
COMPLETION_LIMIT_OVERRIDE = "model.options={max_completion_tokens: 100}"


def build_requests(request_count):
    return [
        Request([{"role": "user", "content": f"item {index}"}], SamplingParams(5))
        for index in range(request_count)
    ]


def send_requests(project, request_count, *overrides):
    """Return the results or the limit error, and the usage report, which must match the store."""
    config = project.load_config(PRICE_OVERRIDE, *overrides)
    with Run(config, ModelManager(config), "test") as run:
        model = run.models.open_model(config.model)
        client = CachedClient(run.client_resources, model, "namespace", "search")
        try:
            outcome = client.generate(build_requests(request_count))
        except LimitReachedError as error:
            outcome = error
    report = run.usage_tracker.build_report()
    stored = project.run_sql(f"SELECT count(*), sum(cost) FROM calls WHERE run_id = '{run.id}'")
    expected_cost = pytest.approx(report["cost"]) if report["cost"] else None
    assert stored == [(report["calls"]["new"], expected_cost)]
    return outcome, report


def test_cached_tokens_have_their_own_price_and_reasoning_tokens_are_counted(project):
    usage = {"total_tokens": 24, "prompt_tokens_details": {"cached_tokens": 10}}
    project.server.inject_fault = lambda _: build_completion_response("red", **usage)
    _, report = send_requests(project, 2)
    assert report["tokens"] == {"prompt": 40, "completion": 8, "cached": 20}
    assert report["cost"] == pytest.approx(2 * (0.01 + 0.001 + 0.04))
    assert project.run_sql("SELECT cached_tokens, seconds > 0 FROM generations") == [(10, True)] * 2


def test_content_filtered_completion_is_billed_but_not_cached(project):
    project.server.inject_fault = lambda _: build_completion_response("re", "content_filter")
    results, report = send_requests(project, 3)
    assert all(isinstance(result, RequestFailure) for result in results)
    assert report["cost"] == pytest.approx(3 * 0.03)
    assert project.run_sql("SELECT count(*) FROM generations") == [(0,)]


@pytest.mark.parametrize(
    "overrides", [[], [COMPLETION_LIMIT_OVERRIDE]], ids=["unbounded", "bounded"]
)
def test_cost_limit_holds_when_reasoning_exceeds_max_tokens(project, overrides):
    charges = []

    def respond_with_long_reasoning(_):
        charges.append(1.02)
        return build_completion_response("red", total_tokens=120)

    project.server.inject_fault = respond_with_long_reasoning
    error, report = send_requests(project, 100, "limits.cost=10", *overrides)
    assert isinstance(error, LimitReachedError)
    assert 7 < report["cost"] == pytest.approx(sum(charges))
    assert report["cost"] <= 10


def test_completion_limit_in_options_is_priced_before_the_first_call(project):
    _, report = send_requests(project, 1, "limits.cost=0.5", COMPLETION_LIMIT_OVERRIDE)
    assert report["calls"]["new"] == len(project.server.requests) == 0


@pytest.mark.parametrize("limit", ["limits.cost=0.2", "limits.calls=3"])
def test_timed_out_attempts_are_billed_and_stop_at_the_limit(project, limit):
    attempts = []

    def delay_response(body):
        attempts.append(body)
        time.sleep(1)

    project.server.inject_fault = delay_response
    error, report = send_requests(project, 1, limit, "model.timeout=0.3", "model.retries=9")
    assert limit.partition("=")[0] in str(error)
    assert report["calls"]["new"] == len(attempts) == 3
    assert report["tokens"]["completion"] == 3 * 5


def test_model_replaced_during_server_downtime_is_detected(project):
    project.server.model_listing = {"id": "scripted", "root": "first"}
    send_requests(project, 1)
    project.server.model_listing = None
    config = project.load_config()
    model = ModelManager(config).open_model(config.model)
    project.server.model_listing = {"id": "scripted", "root": "second"}
    with pytest.raises(ModelChangedError):
        list(model.generate(build_requests(1)))


def test_sampling_parameter_that_the_server_rejects_is_not_published(project):
    overrides = ["search.budget=20", "data.caps.test=10"]
    project.server.inject_fault = replays.validate_claude_request
    project.select(*overrides)
    assert project.read_prompt_document()["sampling"] == {
        "max_tokens": 32,
        "stop": [],
        "logprobs": False,
    }
    assert explora.load(project.prompt_directory).sampling.temperature is None

    project.server.inject_fault = lambda _: build_error_response(401, "no call is needed")
    shutil.rmtree(project.prompt_directory)
    assert project.select(*overrides)["calls"]["new"] == 0
    assert "temperature" not in project.read_prompt_document()["sampling"]


def test_token_limit_is_published_under_the_parameter_that_the_server_accepts(project):
    overrides = ["search.budget=20", "data.caps.test=10", "data.caps.gate=10"]
    project.server.inject_fault = replays.validate_openai_reasoning_request
    project.select(*overrides)
    sampling = project.read_prompt_document()["sampling"]
    assert sampling["max_completion_tokens"] == 32
    assert replays.validate_openai_reasoning_request(sampling) is None
    assert explora.load(project.prompt_directory).sampling.max_tokens == 32

    project.server.inject_fault = lambda _: build_error_response(401, "no call is needed")
    project.save_rows([*project.rows, project.rows[0]])
    summary = project.select(*overrides)
    assert (summary["version"], summary["calls"]["new"]) == (1, 0)
    evaluation = explora.evaluate(project.config_path, overrides)[0]
    assert evaluation["accuracy"] == summary["test"]["accuracy"]
