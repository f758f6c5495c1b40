"""Helpers that the engine tests share."""

import json

from explora.config import ModelConfig
from explora.core.request import Request, SamplingParams
from explora.engines.openai import OpenAIEngine
from explora.engines.spec import resolve_local_spec
from explora.engines.tokenization import RequestTokenizer

HELLO_REQUEST = Request([{"role": "user", "content": "hello"}], SamplingParams(4))
THINK_TOKENS = ["<think>", "</think>"]


def generate_results(engine, *requests):
    """Return the results in request order, asserting that each request has exactly one."""
    indexed_results = [result for batch in engine.generate(requests) for result in batch]
    indexed_results.sort(key=lambda indexed_result: indexed_result[0])
    assert [index for index, _ in indexed_results] == list(range(len(requests)))
    return [result for _, result in indexed_results]


def create_openai_engine(server, **settings):
    """Return an engine for the scripted `server`; `settings` override keys of its config."""
    defaults = {"engine": "openai", "name": "scripted", "base_url": server.url}
    return OpenAIEngine(ModelConfig(**defaults | settings))


def save_tokenizer(directory, special_tokens, prompt_suffix):
    """Save and return a byte-level tokenizer whose chat template ends with `prompt_suffix`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<pad>", *special_tokens])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    suffix_literal = json.dumps(prompt_suffix)
    tokenizer.chat_template = "{{ messages[0].content }}<eos>{{ " + suffix_literal + " }}"
    tokenizer.save_pretrained(directory)
    return tokenizer


def resolve_spec_with_template(directory, chat_template, **settings):
    """Save a tokenizer with `chat_template` in `directory`, and return the spec of that model."""
    save_tokenizer(directory, THINK_TOKENS, "")
    (directory / "chat_template.jinja").write_text(chat_template)
    config = ModelConfig(name=str(directory), **{"device": "cpu"} | settings)
    return resolve_local_spec(config, directory)


def render_prompt(spec):
    """Return the text that the model receives for `HELLO_REQUEST`."""
    request_tokenizer = RequestTokenizer.from_spec(spec)
    return request_tokenizer.tokenizer.decode(request_tokenizer.encode(HELLO_REQUEST).prompt_ids)
