"""Tests of `OpenAIEngine` against the scripted server."""

import json
import time

import pytest

from explora.core.errors import InputError, RunError
from explora.core.request import Request, RequestFailure, SamplingParams

from engine_helpers import create_openai_engine, generate_results
from scripted import build_error_response, generate_answer

REQUESTS = [Request(f"item {index}", SamplingParams(5, stop=("\n",))) for index in range(12)]
EXPECTED_TEXTS = [generate_answer(request.prompt) for request in REQUESTS]


def send_requests(server, requests=REQUESTS, **settings):
    return generate_results(create_openai_engine(server, **settings), *requests)


def fail_first_attempts(build_fault):
    """Return an `inject_fault` hook that fails the first attempt at each prompt."""
    seen_prompts = set()

    def inject_fault(body):
        if body["prompt"] in seen_prompts:
            return None
        seen_prompts.add(body["prompt"])
        return build_fault()

    return inject_fault


@pytest.mark.parametrize(
    "fault",
    [
        lambda: build_error_response(429, "slow down"),
        lambda: build_error_response(500, "oops"),
        lambda: (200, {"error": "an error with status 200"}),
        lambda: time.sleep(3) or build_error_response(500, "too late"),
    ],
    ids=["429", "500", "malformed", "timeout"],
)
def test_transient_errors_are_retried(server, fault):
    server.inject_fault = fail_first_attempts(fault)
    assert [completion.text for completion in send_requests(server, timeout=2)] == EXPECTED_TEXTS


def test_persistent_error_reports_its_cause_and_other_results_are_yielded(server):
    server.inject_fault = lambda body: (
        body["prompt"] == "item 3" and build_error_response(503, "out of memory")
    )
    results = {}
    with pytest.raises(RunError, match=r"503: out of memory \(tried 3 times\)"):
        for batch in create_openai_engine(server, retries=2).generate(REQUESTS):
            results.update(batch)
    assert len(results) == len(server.requests) == 11


def test_exhausted_quota_is_not_retried(server):
    attempts = []
    server.inject_fault = lambda body: (
        attempts.append(1)
        or build_error_response(429, "quota exhausted", code="insufficient_quota")
    )
    with pytest.raises(RunError, match="quota exhausted"):
        send_requests(server, concurrency=1)
    assert len(attempts) == 1


def test_api_key_is_read_from_the_environment_and_redacted(server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    server.inject_fault = lambda body: build_error_response(401, "bad key sk-very-secret")
    with pytest.raises(RunError, match=r"bad key \*\*\*; check \$MY_KEY"):
        send_requests(server, api_key_env="MY_KEY")
    assert server.authorization_headers == {"Bearer sk-very-secret"}


def test_settings_rejected_by_a_reasoning_model_are_omitted(server):
    def reject_unsupported_settings(body):
        names = [name for name in ("max_tokens", "stop", "temperature") if name in body]
        return names and build_error_response(400, f"Unsupported parameter: '{names[0]}'")

    server.inject_fault = reject_unsupported_settings
    server.generate_response = lambda body: "red\nand so on"
    assert {completion.text for completion in send_requests(server)} == {"red"}
    assert {body["max_completion_tokens"] for body in server.requests} == {5}


def test_null_content_is_an_empty_completion_and_a_filtered_response_is_a_failure(server):
    chat_requests = [Request([{"role": "user", "content": "hi"}], SamplingParams(5))]
    server.generate_response = lambda body: (None, "length")
    assert [
        (completion.text, completion.truncated)
        for completion in send_requests(server, chat_requests)
    ] == [("", True)]
    server.generate_response = lambda body: "half an emoji \ud83d"
    assert send_requests(server, chat_requests)[0].text == "half an emoji ?"
    server.generate_response = lambda body: (None, "content_filter")
    assert isinstance(send_requests(server, chat_requests)[0], RequestFailure)


def test_prompt_truncated_by_the_server_raises_input_error(server):
    server.inject_fault = lambda body: (
        200,
        {"choices": [{"text": "x"}], "usage": {"prompt_tokens": 512}},
    )
    with pytest.raises(InputError, match="read only 512 tokens"):
        send_requests(server, [Request("word " * 5000, SamplingParams(5))])


def test_concurrency_is_bounded(server):
    server.delay_seconds = 0.05
    send_requests(server, concurrency=3)
    assert 1 < server.max_concurrent_requests <= 3


OPEN_SCHEMA = {"type": "object", "properties": {"temperature": {"type": "number"}}}
CLOSED_SCHEMA = OPEN_SCHEMA | {"required": ["temperature"], "additionalProperties": False}


def build_schema_requests(schema):
    sampling = SamplingParams(5, stop=("\n",), schema=json.dumps(schema))
    return [Request(request.prompt, sampling) for request in REQUESTS]


def test_request_without_a_schema_has_no_response_format(server):
    send_requests(server, REQUESTS[:1])
    expected_body = {"model": "scripted", "prompt": "item 0", "max_tokens": 5, "temperature": 0.0}
    assert json.dumps(server.requests) == json.dumps([expected_body | {"stop": ["\n"]}])


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (CLOSED_SCHEMA, True),
        (OPEN_SCHEMA, False),
        (CLOSED_SCHEMA | {"required": []}, False),
        ({"type": "array", "items": CLOSED_SCHEMA}, False),
        (
            CLOSED_SCHEMA
            | {"properties": {"temperature": {"type": "array", "items": OPEN_SCHEMA}}},
            False,
        ),
        (CLOSED_SCHEMA | {"$defs": {"part": {"anyOf": [CLOSED_SCHEMA, {"type": "null"}]}}}, True),
    ],
)
def test_schema_is_sent_unchanged_and_strict_only_if_compatible(server, schema, strict):
    send_requests(server, build_schema_requests(schema)[:1])
    expected_json_schema = {"name": "answer", "schema": schema, "strict": strict}
    assert server.requests[0]["response_format"] == {
        "type": "json_schema",
        "json_schema": expected_json_schema,
    }
    assert "stop" not in server.requests[0]


def test_stop_strings_apply_only_after_the_json_value(server):
    server.generate_response = lambda body: ('{\n "a": 1\n}\nitem 2', "length")
    (completion,) = send_requests(server, build_schema_requests(OPEN_SCHEMA)[:1])
    assert (completion.text, completion.truncated) == ('{\n "a": 1\n}', False)
    server.generate_response = lambda body: ('{\n "a', "length")
    assert send_requests(server, build_schema_requests(OPEN_SCHEMA)[:1])[0].truncated
    server.generate_response = lambda body: ('{"a": 1}  ', "length")
    assert not send_requests(server, build_schema_requests(OPEN_SCHEMA)[:1])[0].truncated
    server.generate_response = lambda body: ("12", "length")
    assert send_requests(server, build_schema_requests({"type": "integer"})[:1])[0].truncated


def test_schema_rejected_in_strict_mode_is_resent_without_strict_mode(server):
    error_message = (
        "Invalid schema for response_format: in 'temperature', 'format' is not permitted"
    )
    server.inject_fault = lambda body: (
        body["response_format"]["json_schema"]["strict"]
        and build_error_response(400, error_message)
    )
    assert [
        completion.text
        for completion in send_requests(server, build_schema_requests(CLOSED_SCHEMA))
    ] == EXPECTED_TEXTS
    assert all("temperature" in body for body in server.requests)


@pytest.mark.parametrize(
    "error_message",
    ["'response_format' is not supported with this model", "response_format type is unavailable"],
)
def test_unsupported_response_format_is_omitted_with_one_warning(server, caplog, error_message):
    server.inject_fault = lambda body: (
        "response_format" in body and build_error_response(400, error_message)
    )
    assert [
        completion.text
        for completion in send_requests(server, build_schema_requests(CLOSED_SCHEMA))
    ] == EXPECTED_TEXTS
    assert all(body["stop"] == ["\n"] for body in server.requests)
    assert caplog.text.count("task.schema is not enforced") == 1


def test_uncompilable_schema_raises_input_error(server):
    server.inject_fault = lambda body: build_error_response(
        400, "Grammar error: Unimplemented keys"
    )
    with pytest.raises(InputError, match=r"cannot be enforced: .*Unimplemented keys"):
        send_requests(server, build_schema_requests(OPEN_SCHEMA))


def test_one_rejected_request_does_not_disable_the_schema_for_others(server):
    server.inject_fault = lambda body: (
        body["prompt"] == "item 3" and build_error_response(400, "bad: response_format")
    )
    results = send_requests(server, build_schema_requests(OPEN_SCHEMA), concurrency=1)
    failed_indices = [
        index for index, result in enumerate(results) if isinstance(result, RequestFailure)
    ]
    assert failed_indices == [3]
    assert all("response_format" in body for body in server.requests)
