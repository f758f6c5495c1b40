"""Detection of silent prompt truncation and model replacement, on a real Ollama server."""

from dataclasses import replace

import pytest

from explora.core.errors import InputError
from explora.core.request import Completion, Request, RequestFailure, SamplingParams
from explora.engines.model import ModelManager

from engine_helpers import generate_results
from real_servers import run_ollama_server
from replays import load_documented_model_config
from scripted import make_row

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def ollama():
    with run_ollama_server() as ollama_server:
        yield ollama_server


def build_overrides(ollama):
    return [
        f"model.{key}={value}"
        for key, value in load_documented_model_config("Ollama", ollama.url).items()
    ]


def open_model(project, ollama):
    config = project.load_config(*build_overrides(ollama))
    return ModelManager(config).open_model(config.model)


def build_chat_request(*word_counts):
    messages = [{"role": "system", "content": "Be brief."}]
    for word_count in word_counts:
        messages += [{"role": "user", "content": "word " * word_count}]
        messages += [{"role": "assistant", "content": "ok"}]
    return Request(messages[:-1], SamplingParams(2))


def test_truncated_prompt_fails_and_prompt_just_within_the_context_succeeds(project, ollama):
    model, requests = (
        open_model(project, ollama),
        [build_chat_request(300, 300, 3), build_chat_request(220, 220, 3)],
    )
    results = generate_results(model, *requests)
    assert isinstance(results[0], RequestFailure)
    assert results[0].billed_completion.prompt_tokens < 400
    assert "context length of 512" in results[0].reason
    assert results[1].prompt_tokens == model.count_tokens(requests[1]) > 440


def test_unchecked_cached_completion_is_valid_only_if_its_prompt_fits(project, ollama):
    model, unchecked_completion = open_model(project, ollama), Completion("ok", False, 3900, 1)
    assert model.was_prompt_truncated(build_chat_request(3000, 3000, 3), unchecked_completion)
    assert not model.was_prompt_truncated(
        build_chat_request(3), replace(unchecked_completion, prompt_tokens=30)
    )


def test_select_fails_before_any_call_if_prompts_exceed_the_context(project, ollama):
    project.save_rows([make_row(number, "word " * 150) for number in range(200)])
    with pytest.raises(InputError, match="over the context length of 512"):
        project.select(*build_overrides(ollama))
    assert project.run_sql("SELECT count(*) FROM calls") == [(0,)]


def test_model_id_changes_when_the_model_is_replaced_but_not_when_it_is_recreated(project, ollama):
    original_id = open_model(project, ollama).spec.id
    ollama.create_model()
    assert open_model(project, ollama).spec.id == original_id
    ollama.create_model("PARAMETER repeat_penalty 1.5")
    assert open_model(project, ollama).spec.id != original_id
