"""Tests of provider-specific behavior, replayed by the scripted server."""

import itertools
import logging
import threading
import time
from dataclasses import replace

import pytest

from explora.config import ModelConfig
from explora.core.errors import RunError
from explora.core.request import Request, RequestFailure, SamplingParams
from explora.engines import openai, providers
from explora.engines.retry import ConcurrencyLimiter, build_retry_policy

import replays
from engine_helpers import create_openai_engine, generate_results
from replays import (
    build_completion_response,
    build_gemini_error,
    build_gemini_quota_error,
    load_documented_model_config,
)
from scripted import LABELS, ScriptedRequestHandler, build_error_response, generate_answer

GREEDY_REQUEST = Request([{"role": "user", "content": "item 1"}], SamplingParams(5))
SAMPLED_REQUEST = replace(
    GREEDY_REQUEST, sampling=SamplingParams(5, temperature=0.7, logprobs=True)
)


@pytest.fixture
def retry_delays(monkeypatch):
    """The recorded delays between retries, which advance `time.monotonic` without sleeping."""
    real_monotonic, delays = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + sum(delays))
    monkeypatch.setattr(
        openai,
        "build_retry_policy",
        lambda config, error_type, _sleep: build_retry_policy(config, error_type, delays.append),
    )
    return delays


@pytest.mark.parametrize(
    ("provider", "validate_request", "path", "header"),
    [
        (
            "OpenAI",
            replays.validate_openai_reasoning_request,
            "/v1/chat/completions",
            "Authorization",
        ),
        ("Anthropic", replays.validate_claude_request, "/v1/chat/completions", "Authorization"),
        (
            "Gemini",
            replays.validate_gemini_request,
            "/v1beta/openai/chat/completions",
            "Authorization",
        ),
        (
            "Azure",
            replays.validate_openai_reasoning_request,
            "/openai/deployments/my-deployment/chat/completions?api-version=2024-10-21",
            "api-key",
        ),
        (
            "OpenRouter",
            replays.validate_legacy_claude_request,
            "/api/v1/chat/completions",
            "Authorization",
        ),
    ],
)
def test_documented_config_works(server, monkeypatch, provider, validate_request, path, header):
    config, paths_and_keys = load_documented_model_config(provider, server.url), set()
    monkeypatch.setenv(ModelConfig(**config).api_key_env, "the-key")
    handle_post = ScriptedRequestHandler.do_POST

    def record_post(handler):
        paths_and_keys.add((handler.path, handler.headers[header].removeprefix("Bearer ")))
        handler.path = handler.path.partition("?")[0]
        handle_post(handler)

    monkeypatch.setattr(ScriptedRequestHandler, "do_POST", record_post)
    server.inject_fault = validate_request
    greedy, sampled = generate_results(
        create_openai_engine(server, **config), GREEDY_REQUEST, SAMPLED_REQUEST
    )
    assert greedy.text == generate_answer(GREEDY_REQUEST.prompt)
    assert sampled.text in LABELS
    assert paths_and_keys == {(path, "the-key")}


@pytest.mark.parametrize(
    ("validate_request", "owner", "top_p", "expected_top_p"),
    [
        (replays.validate_tgi_request, None, 1, None),
        (replays.validate_tgi_request, None, 0.9, 0.9),
        (replays.validate_legacy_claude_request, None, 0.9, None),
        (lambda _: None, "llamacpp", 1, 1),
        (lambda _: None, "vllm", 1, 1),
    ],
)
def test_top_p_is_sent_only_if_supported_and_not_the_default(
    server, validate_request, owner, top_p, expected_top_p
):
    server.inject_fault = validate_request
    server.model_listing["owned_by"] = owner
    engine = create_openai_engine(server)
    engine.fetch_listing()
    generate_results(engine, replace(GREEDY_REQUEST, sampling=SamplingParams(5, 0.7, top_p)))
    assert [(body["temperature"], body.get("top_p")) for body in server.requests] == [
        (0.7, expected_top_p)
    ]


def test_settings_ignored_by_the_provider_are_omitted_with_a_warning(server, monkeypatch, caplog):
    anthropic = providers.get_provider_for_url("https://api.anthropic.com/v1")
    monkeypatch.setattr(providers, "get_provider_for_url", lambda _: anthropic)
    with caplog.at_level(logging.WARNING):
        generate_results(
            create_openai_engine(server),
            replace(GREEDY_REQUEST, sampling=SamplingParams(5, 0, 1, 0.5, schema="{}")),
        )
    assert server.requests[0].keys() == {"model", "messages", "max_tokens", "temperature"}
    assert "task.schema" in caplog.text
    assert "frequency_penalty" in caplog.text


def test_prompt_quoted_in_an_error_does_not_affect_its_classification(server):
    rows = ["my credit balance is too low", "unknown temperature"]
    server.inject_fault = lambda body: (
        body["prompt"] in rows and build_error_response(400, f"bad: {body['prompt']}")
    )
    requests = [Request(text, SamplingParams(5)) for text in (*rows, "item 1")]
    results = generate_results(create_openai_engine(server, concurrency=1), *requests)
    assert [isinstance(result, RequestFailure) for result in results] == [True, True, False]
    assert server.requests[0]["temperature"] == 0


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (
            build_error_response(400, "Your credit balance is too low to access the API."),
            "400: Your credit",
        ),
        (
            build_error_response(
                400, "You have reached your specified workspace API usage limits."
            ),
            "400: You",
        ),
        (
            build_error_response(429, "Over the limit", error_code="enforced_spend_limit_reached"),
            "429: Over",
        ),
        ((403, {"error": "Your newly created team doesn't have any credits yet."}), "403: Your"),
        ((429, {"error": "Your team has either used all available credits or"}), "429: Your"),
        (build_error_response(500, "model requires more system memory (9.0 GiB)"), "500: model"),
        (build_error_response(402, "Insufficient credits"), "402: Insufficient"),
        (build_error_response(403, "Key limit exceeded"), "403: Key limit"),
        ((200, {"error": {"code": 402, "message": "Add credits"}}), "402: Add credits"),
        (build_gemini_error(400, "API key not valid."), r"400: API key not valid\.; check \$"),
        (build_gemini_error(404, "models/x is not found"), "404: models/x is not found$"),
        (build_gemini_quota_error("PerDay", "5s"), "429: You exceeded"),
    ],
)
def test_invalid_key_or_exhausted_credit_fails_without_retries(server, fault, expected_message):
    engine, attempts = create_openai_engine(server), []
    generate_results(engine, GREEDY_REQUEST)
    server.inject_fault = lambda _: attempts.append(1) or fault
    with pytest.raises(RunError, match=expected_message):
        generate_results(engine, GREEDY_REQUEST)
    assert len(attempts) == 1


def test_error_in_a_200_response_is_retried_and_its_message_reported(server):
    embedded_error = {
        "code": 502,
        "message": "Provider returned error",
        "metadata": {"raw": "no capacity"},
    }
    server.inject_fault = lambda _: (
        200,
        {"choices": [{"finish_reason": "error", "error": embedded_error}]},
    )
    with pytest.raises(RunError, match=r"502: Provider returned error: no capacity \(tried 2"):
        generate_results(create_openai_engine(server, retries=1), GREEDY_REQUEST)


@pytest.mark.parametrize(
    "fault",
    [
        build_completion_response(None, "content_filter: PROHIBITED_CONTENT"),
        build_completion_response("re", "content_filter: RECITATION"),
        build_error_response(
            403, "this model requires moderation on OpenRouter. Your input was flagged"
        ),
        build_error_response(400, "The response was filtered", code="content_filter"),
    ],
)
def test_filtered_response_is_a_request_failure(server, fault):
    server.inject_fault = lambda _: fault
    assert isinstance(
        generate_results(create_openai_engine(server), GREEDY_REQUEST)[0], RequestFailure
    )


@pytest.mark.parametrize(
    "fault",
    [
        build_error_response(
            400, "Could not finish because max_tokens or model output limit was reached."
        ),
        build_completion_response(None, "length", completion_tokens=0, total_tokens=25),
    ],
)
def test_reasoning_that_exhausts_max_tokens_yields_a_truncated_completion(server, fault):
    server.inject_fault = lambda _: fault
    (completion,) = generate_results(create_openai_engine(server), GREEDY_REQUEST)
    assert (completion.text, completion.truncated, completion.completion_tokens) == ("", True, 5)


@pytest.mark.parametrize(
    "fault", [build_error_response(429, "slow down"), build_error_response(503, "down")]
)
def test_retries_outlast_a_ten_minute_outage_but_not_a_twenty_minute_one(
    server, retry_delays, monkeypatch, fault
):
    send_header = ScriptedRequestHandler.send_header

    def omit_retry_after(handler, name, value):
        if name != "Retry-After":
            send_header(handler, name, value)

    monkeypatch.setattr(ScriptedRequestHandler, "send_header", omit_retry_after)
    server.inject_fault = lambda _: sum(retry_delays) < 600 and fault
    assert generate_results(create_openai_engine(server), GREEDY_REQUEST)[
        0
    ].text == generate_answer(GREEDY_REQUEST.prompt)
    assert len(retry_delays) < 100
    server.inject_fault = lambda _: sum(retry_delays) < 1800 and fault
    with pytest.raises(RunError, match="tried"):
        generate_results(create_openai_engine(server), GREEDY_REQUEST)


def test_google_retry_delay_is_honored(server, retry_delays):
    faults = iter([build_gemini_quota_error("PerMinute", "41s")])
    server.inject_fault = lambda _: next(faults, None)
    generate_results(create_openai_engine(server), GREEDY_REQUEST)
    assert retry_delays == [pytest.approx(41, abs=0.2)]


def test_concurrency_converges_to_the_server_limit(server):
    semaphore, rejection_counter = threading.Semaphore(3), itertools.count()

    def limit_concurrency(_):
        if not semaphore.acquire(blocking=False):
            next(rejection_counter)
            return build_error_response(429, "too many at once")
        time.sleep(0.02)
        return semaphore.release()

    server.inject_fault = limit_concurrency
    engine = create_openai_engine(server, concurrency=32)
    generate_results(engine, *[GREEDY_REQUEST] * 100)
    warmup_rejection_count = next(rejection_counter)
    assert len(generate_results(engine, *[GREEDY_REQUEST] * 100)) == 100
    assert next(rejection_counter) - warmup_rejection_count < 20


def test_concurrency_halves_once_for_concurrent_rate_limits_and_recovers():
    limiter = ConcurrencyLimiter(16)
    for _ in range(16):
        limiter.record_rate_limit(0)
    assert limiter.concurrency == 8
    for _ in range(500):
        limiter.record_success()
    assert limiter.concurrency == 16


@pytest.mark.parametrize("query", ["key=abc", "api-version=1&key=abc"])
def test_base_url_allows_no_query_except_the_azure_api_version(query):
    with pytest.raises(ValueError, match="no credentials"):
        ModelConfig(engine="openai", name="a", base_url=f"http://127.0.0.1/v1?{query}")
