"""Tests of how the vLLM engine reports failures."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from explora.config import ModelConfig
from explora.core.errors import RunError
from explora.core.request import Request, SamplingParams
from explora.engines.spec import resolve_local_spec
from explora.engines.tokenization import RequestTokenizer
from explora.engines.vllm import VllmEngine, _build_completion

from engine_helpers import HELLO_REQUEST, generate_results, save_tokenizer
from real_vllm import CPU_MODEL_CONFIG


def test_error_finish_reason_raises_run_error(tmp_path):
    save_tokenizer(tmp_path, [], "")
    request_tokenizer = RequestTokenizer(str(tmp_path), None, None)
    encoded = request_tokenizer.encode(HELLO_REQUEST)
    output = SimpleNamespace(outputs=[SimpleNamespace(finish_reason="error")])
    with pytest.raises(RunError, match="finish_reason=error"):
        _build_completion(HELLO_REQUEST, encoded, output, request_tokenizer)


@pytest.mark.vllm
def test_small_kv_cache_rejects_an_explicit_context_length_and_reduces_the_default(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("VLLM_CPU_KVCACHE_SPACE")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    def load_engine(context_length):
        options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**26}
        settings = CPU_MODEL_CONFIG | {"options": options, "context_length": context_length}
        return VllmEngine(resolve_local_spec(ModelConfig(**settings), tmp_path))

    with pytest.raises(RunError, match=r"did not load: ValueError: .*KV cache") as error_info:
        load_engine(8192)
    assert "8192" in str(error_info.value)
    long_request = Request("word " * 3000, SamplingParams(1))
    with closing(load_engine(None)) as engine:
        failure, completion = generate_results(engine, long_request, HELLO_REQUEST)
    assert "context length" in failure.reason
    assert completion.text
