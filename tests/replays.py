"""Hosted providers' documented responses and errors, for `ScriptedServer.inject_fault`.

A `build_*` function returns (status code, JSON body). A `validate_*` function returns the
provider's error response for a request body, or a false value if the provider accepts it.
"""

import re
from urllib.parse import urlsplit

import yaml

from conftest import REPOSITORY_ROOT
from scripted import build_error_response


def load_documented_model_config(provider, url):
    """Return the provider's model config from docs/engines.md, with the host of `url`."""
    documentation = (REPOSITORY_ROOT / "docs" / "engines.md").read_text("utf-8")
    yaml_block = re.search(rf"^\*\*{provider}\*\*.*?```yaml\n(.*?)```", documentation, re.M | re.S)[
        1
    ]
    model = yaml.safe_load(yaml_block)["model"]
    local_url = urlsplit(model["base_url"])._replace(scheme="http", netloc=urlsplit(url).netloc)
    return model | {"base_url": local_url.geturl()}


def build_completion_response(content, finish_reason="stop", **usage):
    message = {} if content is None else {"message": {"role": "assistant", "content": content}}
    token_counts = {"prompt_tokens": 20, "completion_tokens": 1} | usage
    return 200, {"choices": [message | {"finish_reason": finish_reason}], "usage": token_counts}


def build_gemini_error(status, message, *details):
    return status, [{"error": {"code": status, "message": message, "details": list(details)}}]


def build_gemini_quota_error(quota, retry_delay):
    return build_gemini_error(
        429,
        "You exceeded your current quota, please check your plan and billing details.",
        {"violations": [{"quotaId": f"GenerateRequests{quota}PerProjectPerModel-FreeTier"}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": retry_delay},
    )


def validate_openai_reasoning_request(body):
    if body.get("logprobs"):
        return build_error_response(403, "You are not allowed to request logprobs from this model")
    if "max_tokens" in body:
        return build_error_response(
            400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."
        )
    if body.get("temperature", 1) != 1:
        return build_error_response(
            400, "Unsupported value: 'temperature' does not support 0 with this model."
        )
    return None


def validate_claude_request(body):
    return "temperature" in body and build_error_response(
        400, "`temperature` is deprecated for this model."
    )


def validate_legacy_claude_request(body):
    has_both = {"temperature", "top_p"} <= body.keys()
    return has_both and build_error_response(
        400, "`temperature` and `top_p` cannot both be specified for this model."
    )


def validate_gemini_request(body):
    if "seed" in body:
        return build_gemini_error(400, 'Invalid JSON payload received. Unknown name "seed"')
    return "logprobs" in body and build_gemini_error(400, "Logprobs is not enabled for this model")


def validate_tgi_request(body):
    error_body = {"error": "Input validation error: `top_p` must be > 0.0 and < 1.0"}
    return body.get("top_p") == 1 and (422, error_body)
