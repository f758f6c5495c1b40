"""Real llama-server and Ollama processes that serve `SMALL_MODEL`, converted to GGUF.

They may contact their vendors, so they start only in a network namespace with just loopback.
"""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest
from huggingface_hub import hf_hub_download

from explora.core.supervisor import SupervisedService, find_free_port, is_listening

from conftest import SMALL_MODEL

SERVED_MODEL_NAME = "smollm2"
CONTEXT_TOKENS = 512
# Ollama applies the template even to a plain-text prompt, so this one leaves that unchanged.
OLLAMA_TEMPLATE = """{{ if .System }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ else }}{{ range .Messages }}{{ .Content }}{{ end }}{{ end }}"""


class OllamaServer(NamedTuple):
    """A running Ollama server."""

    url: str
    create_model: Callable[..., None]
    """Recreates the model, with its arguments as extra Modelfile lines."""


def require_executable(name):
    """Return the path of `name`; skip the test if it is missing or the network is not isolated."""
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network namespace with only loopback; see `make test-servers`")
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def write_gguf(path):
    """Convert `SMALL_MODEL` to a float16 GGUF file at `path`."""
    import gguf
    from safetensors.torch import load_file

    model_directory = Path(hf_hub_download(SMALL_MODEL, "model.safetensors")).parent
    config = json.loads((model_directory / "config.json").read_bytes())
    tokenizer = json.loads((model_directory / "tokenizer.json").read_bytes())
    layer_count, head_count = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layer_count)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(head_count)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    vocabulary = tokenizer["model"]["vocab"]
    control_token_ids = {token["id"] for token in tokenizer["added_tokens"]}
    token_types = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [token_types[token_id in control_token_ids] for token_id in range(len(vocabulary))]
    )
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(model_directory, load_merges=True).add_to_gguf(writer, quiet=True)

    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layer_count)
    for name, tensor in load_file(model_directory / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates adjacent pairs
            halves = tensor.view(-1, 2, config["hidden_size"] // head_count // 2, tensor.shape[1])
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        weights = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        writer.add_tensor(tensor_names.get_name(name, try_suffixes=[".weight"]), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def run_llama_server(context_tokens=CONTEXT_TOKENS):
    """Run llama-server, and yield its base URL."""
    executable = require_executable("llama-server")
    port, service = find_free_port(), SupervisedService("llama-server")
    write_gguf(service.directory / "model.gguf")
    command = [executable, "--model", "model.gguf", "--alias", SERVED_MODEL_NAME]
    command += ["--ctx-size", str(context_tokens)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--parallel", "1", "--threads", "1"]
    service.start(command, {"HOME": str(service.directory)})
    url = f"http://127.0.0.1:{port}"
    try:
        service.wait_until(lambda: is_listening(port) and httpx.get(f"{url}/health").is_success)
        yield f"{url}/v1"
    finally:
        service.stop()


@contextmanager
def run_ollama_server(context_tokens=CONTEXT_TOKENS):
    """Run Ollama, and yield an `OllamaServer`."""
    executable = require_executable("ollama")
    port, service = find_free_port(), SupervisedService("ollama")
    write_gguf(service.directory / "model.gguf")
    environment = {"HOME": str(service.directory), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    environment |= {"OLLAMA_CONTEXT_LENGTH": str(context_tokens), "OLLAMA_NO_CLOUD": "1"}

    def create_model(*extra_lines):
        lines = ["FROM ./model.gguf", f'TEMPLATE """{OLLAMA_TEMPLATE}"""', "PARAMETER num_thread 1"]
        (service.directory / "Modelfile").write_text("\n".join([*lines, *extra_lines]))
        subprocess.run(
            [executable, "create", SERVED_MODEL_NAME],
            check=True,
            cwd=service.directory,
            env=os.environ | environment,
            capture_output=True,
        )

    service.start([executable, "serve"], environment)
    try:
        service.wait_until(lambda: is_listening(port))
        create_model()
        yield OllamaServer(f"http://127.0.0.1:{port}/v1", create_model)
    finally:
        service.stop()
