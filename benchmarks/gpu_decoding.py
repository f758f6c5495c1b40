"""The `transformers` engine on a GPU, against padded `generate` and continuous batching.

The model has the architecture of Llama 3 8B, with random weights, and the prompts are random token
ids. Only PyTorch and transformers need to be installed.
"""

import argparse
import gc
import os
import random
import sys
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash_utils

ARCHITECTURE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
INSTRUCTION_TOKENS = 100
EXEMPLAR_TOKENS = (300, 700)
QUERY_TOKENS = (20, 80)
RESPONSE_TOKENS = {"short": (2, 8), "long": (64, 256)}
PROMPT_COUNTS = {"search round": 16, "fixed prompt": 1, "per-query prompts": None}
"""How many sets of exemplars the requests share; None is one for each request."""


class Call(NamedTuple):
    prompt_ids: list[int]
    response_tokens: int
    prefix_group: str


def import_decoding():
    """Import `explora.engines.decoding` without `explora/__init__.py` and its dependencies."""
    package = sys.modules["explora"] = ModuleType("explora")
    package.__path__ = [str(Path(__file__).parents[1] / "explora")]
    return import_module("explora.engines.decoding")


def make_calls(prompt_count, response_range, call_count, seed) -> list[Call]:
    generator = random.Random(seed)

    def draw_ids(low, high):
        return generator.choices(range(ARCHITECTURE["vocab_size"]), k=generator.randint(low, high))

    instruction = draw_ids(INSTRUCTION_TOKENS, INSTRUCTION_TOKENS)
    prefixes = [instruction + draw_ids(*EXEMPLAR_TOKENS) for _ in range(prompt_count or call_count)]
    groups = [index * len(prefixes) // call_count for index in range(call_count)]
    return [
        Call(
            prefixes[group] + draw_ids(*QUERY_TOKENS),
            generator.randint(*response_range),
            f"{group:06}",
        )
        for group in groups
    ]


@contextmanager
def use_attention(model, name):
    previous, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = previous
        gc.collect()
        torch.cuda.empty_cache()


def measure_seconds(function, *arguments) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def run_engine(decoder, calls) -> list[list[int]]:
    jobs = [decoding.DecodingJob(*call) for call in calls]
    assert sum(map(len, decoder.run_jobs(jobs))) == len(calls)
    assert [len(job.token_ids) for job in jobs] == [call.response_tokens for call in calls]
    return [job.token_ids for job in jobs]


def run_padded(model, calls, batch_size) -> None:
    """Batches are sorted by prompt length, and each runs to its longest response."""
    calls = sorted(calls, key=lambda call: len(call.prompt_ids))
    for start in range(0, len(calls), batch_size):
        batch = calls[start : start + batch_size]
        input_ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(call.prompt_ids) for call in batch], True, -1, "left"
        ).cuda()
        model.generate(
            input_ids=input_ids.clamp(min=0),
            attention_mask=(input_ids >= 0).long(),
            max_new_tokens=max(call.response_tokens for call in batch),
        )


def run_continuous(manager, calls) -> None:
    for call in calls:
        manager.add_request(call.prompt_ids, max_new_tokens=call.response_tokens)
    token_count = sum(len(manager.get_result(timeout=300).generated_tokens) for _ in calls)
    assert token_count == sum(call.response_tokens for call in calls)


def provide_flash_attention() -> None:
    """Give continuous batching PyTorch's build of FlashAttention 2 if flash-attn is missing.

    It then has the kernel that the engine uses, but not the paged decoding kernel.
    """
    if transformers.utils.is_flash_attn_2_available():
        return

    def attend_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale=None,
        causal=False,
    ):
        lengths = cu_seqlens_q.int(), cu_seqlens_k.int(), max_seqlen_q, max_seqlen_k
        return torch.ops.aten._flash_attention_forward(
            q, k, v, *lengths, 0.0, causal, False, scale=softmax_scale
        )[0]

    functions = None, attend_varlen, None, flash_utils._pad_input, flash_utils._unpad_input
    flash_utils._lazy_imports = lambda *_, **__: functions


def measure_ceilings() -> tuple[float, float]:
    """Return the FLOP/s of a large bfloat16 matrix product, and the bytes/s of a device copy."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    product_seconds = min(measure_seconds(torch.mm, matrix, matrix) for _ in range(10))
    copy_seconds = min(measure_seconds(target.copy_, source) for _ in range(10))
    return 2 * 8192**3 / product_seconds, 2 * source.nbytes / copy_seconds


def compute_roofline_seconds(model, calls, flops, bytes_per_second) -> float:
    """Return a lower bound that counts the weights only, and each shared prefix once.

    The prefill is bound by arithmetic. A decoding step of all unfinished calls is bound by its
    arithmetic or by reading the weights, whichever is slower.
    """
    body_size = sum(parameter.numel() for parameter in model.model.layers.parameters())
    weight_count = body_size + model.lm_head.weight.numel()
    prompts = sorted(call.prompt_ids for call in calls)
    prefill_tokens = sum(
        len(prompt) - len(os.path.commonprefix([previous, prompt]))
        for previous, prompt in zip([[], *prompts], prompts, strict=False)
    )
    seconds = 2 * body_size * prefill_tokens / flops
    for step in range(1, max(call.response_tokens for call in calls)):
        row_count = sum(call.response_tokens > step for call in calls)
        seconds += max(2 * weight_count * row_count / flops, 2 * weight_count / bytes_per_second)
    return seconds


@torch.inference_mode()
def measure_logprob_error(model, decoder) -> tuple[float, float]:
    """Return the mean absolute error of a token's log-probability, in the engine and unpacked.

    The reference is the same model in float32.
    """
    calls = [*make_calls(2, (1, 1), 8, seed=1), *make_calls(None, (1, 1), 8, seed=2)]
    jobs = [
        decoding.DecodingJob(call.prompt_ids, 4, call.prefix_group, needs_logprob=True)
        for call in calls
    ]
    list(decoder.run_jobs(jobs))

    def score_job(job):
        input_ids = torch.tensor([job.prompt_ids + job.token_ids[:-1]], device="cuda")
        logprobs = model(input_ids, logits_to_keep=4).logits[0].float().log_softmax(-1)
        return float(logprobs[range(4), job.token_ids].sum())

    with use_attention(model, "sdpa"):
        unpacked = torch.tensor([score_job(job) for job in jobs])
        model.float()
        reference = torch.tensor([score_job(job) for job in jobs])
    packed = torch.tensor([job.logprob for job in jobs])
    return tuple(float((values - reference).abs().mean() / 4) for values in (packed, unpacked))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=512, help="in each workload")
    parser.add_argument("--batch-size", type=int, default=128, help="of padded generate")
    parser.add_argument("--peers", nargs="*", default=["padded", "continuous"])
    options = parser.parse_args()

    torch.manual_seed(0)
    flops, bytes_per_second = measure_ceilings()
    config = transformers.LlamaConfig(**ARCHITECTURE)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    decoder = decoding.Decoder(model, (), None, [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7, 8]])
    print(
        f"{torch.cuda.get_device_name()}, {flops / 1e12:.0f} TFLOP/s, "
        f"{bytes_per_second / 1e12:.1f} TB/s; PyTorch {torch.__version__}, "
        f"transformers {transformers.__version__}; {type(decoder.packed_model).__name__}"
    )
    warm_up = make_calls(2, (4, 4), 32, seed=0)
    # Each workload has its own tokens, so that no prefix is cached from the one before.
    workloads = {
        f"{shape}, {length}": make_calls(count, tokens, options.calls, f"{shape}{length}")
        for length, tokens in RESPONSE_TOKENS.items()
        for shape, count in PROMPT_COUNTS.items()
    }

    def report_rates(system, run_calls):
        run_calls(warm_up)
        for name, calls in workloads.items():
            seconds = measure_seconds(run_calls, calls)
            share = compute_roofline_seconds(model, calls, flops, bytes_per_second) / seconds
            rate = len(calls) / seconds
            print(f"| {system} | {name} | {rate:.1f} calls/s | {share:.0%} of the roofline |")

    report_rates("explora", lambda calls: run_engine(decoder, calls))
    if "padded" in options.peers:
        with use_attention(model, "sdpa"):
            report_rates("padded", lambda calls: run_padded(model, calls, options.batch_size))
    if "continuous" in options.peers:
        provide_flash_attention()
        with (
            use_attention(model, "flash_attention_2"),
            model.continuous_batching_context_manager(model.generation_config) as manager,
        ):
            report_rates("continuous", lambda calls: run_continuous(manager, calls))
        del manager
        gc.collect()
    packed_error, unpacked_error = measure_logprob_error(model, decoder)
    print(f"Log-probability error: {packed_error:.4f}, and {unpacked_error:.4f} unpacked")


if __name__ == "__main__":
    decoding = import_decoding()
    main()
