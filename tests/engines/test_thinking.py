"""A local model's thinking, which `auto` turns on or off through the model's chat template."""

import re

import pytest
from word_problems import MODELS, configure_word_problems

import explora
from explora.core.request import Completion
from explora.engines.model import LocalModel
from explora.engines.tokenization import RequestTokenizer
from explora.prompt.export import list_export_warnings

from engine_helpers import resolve_spec_with_template
from scripted import hash_to_unit_interval

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}<eos>{% endfor %}"
    "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}"
)
THINKING_TOKEN_COUNT = 900


class ThinkingEngine:
    """An engine that thinks if the encoded prompt opens a reasoning block."""

    def __init__(self, spec, thinking_accuracy):
        self._request_tokenizer = RequestTokenizer.from_spec(spec)
        self._thinking_accuracy = thinking_accuracy

    def generate(self, requests):
        yield list(enumerate(map(self._complete_request, requests)))

    def _complete_request(self, request):
        is_thinking = bool(self._request_tokenizer.encode(request).open_markers)
        if is_thinking and request.sampling.max_tokens < THINKING_TOKEN_COUNT:
            return Completion("<think>First,", True, 20, request.sampling.max_tokens)
        number = int(re.search(r"\d+", request.prompt[-1]["content"])[0])
        accuracy = self._thinking_accuracy if is_thinking else 0.5
        answer = MODELS["needs neither"].get_answer(
            number, hash_to_unit_interval(number) > accuracy
        )
        if is_thinking:
            return Completion(f"<think>I count.</think>{answer}", False, 20, THINKING_TOKEN_COUNT)
        return Completion(answer, False, 20, 2)


@pytest.mark.parametrize(("thinking_accuracy", "expects_thinking"), [(0.95, True), (0.2, False)])
def test_better_thinking_mode_is_published_with_its_limit(
    project, without_prefect, monkeypatch, thinking_accuracy, expects_thinking
):
    configure_word_problems(project, MODELS["needs neither"], budget=150)
    model_directory = project.directory / "model"
    engine = ThinkingEngine(
        resolve_spec_with_template(model_directory, CHAT_TEMPLATE), thinking_accuracy
    )
    monkeypatch.setattr(LocalModel, "load", lambda _: engine)
    setting = f"model={{name: '{model_directory}', device: cpu}}"
    summary = project.select(setting)
    prompt = explora.load(project.prompt_directory)
    assert prompt.sampling.enable_thinking is expects_thinking
    assert (prompt.sampling.max_tokens > THINKING_TOKEN_COUNT) == expects_thinking
    assert "enable_thinking" in list_export_warnings(prompt, "messages")[0]
    assert summary["baselines"]["zero-shot"]["accuracy"] > 0.3
    assert project.select(setting)["status"] == "unchanged"


@pytest.mark.parametrize(
    ("chat_template", "settings", "expected"),
    [
        (CHAT_TEMPLATE, {}, True),
        (CHAT_TEMPLATE, {"options": {"chat_template_kwargs": {"enable_thinking": True}}}, False),
        (CHAT_TEMPLATE, {"format": "text"}, False),
        ("{{ messages[0].content }}<think>", {}, False),
    ],
)
def test_thinking_is_searched_only_if_the_template_reads_an_unset_option(
    tmp_path, chat_template, settings, expected
):
    spec = resolve_spec_with_template(tmp_path, chat_template, **settings)
    assert spec.can_toggle_thinking == expected
