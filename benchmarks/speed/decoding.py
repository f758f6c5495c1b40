"""Throughput of the `transformers` engine and of Hugging Face's `generate` on padded batches."""

import time
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from explora.core.request import Request
from explora.engines.tokenization import RequestTokenizer
from explora.engines.transformers import TransformersEngine
from explora.optimizers import OPTIMIZERS, OptimizerContext

from speed.common import (
    MODEL_NAME,
    Measurement,
    load_public_config,
    open_optimizer_context,
    sample_static_prompts,
)


class Workload(NamedTuple):
    """A dataset, its prompts, and the minimum speedup that the engine should reach on them."""

    dataset_name: str
    static_prompt_count: int
    """The number of static prompts, or 0 for one prompt with nearest-neighbor exemplars."""
    max_tokens: int
    min_speedup: float


WORKLOADS = [
    Workload("trec", static_prompt_count=2, max_tokens=8, min_speedup=3),
    Workload("trec", static_prompt_count=0, max_tokens=8, min_speedup=1.2),
    Workload("banking77", static_prompt_count=0, max_tokens=16, min_speedup=3),
    Workload("gsm8k", static_prompt_count=1, max_tokens=192, min_speedup=3),
]
QUERY_COUNT = 64
BASELINE_BATCH_SIZE = 16
GREEDY_OVERRIDES = ["model.temperature=0", "model.frequency_penalty=0", "model.presence_penalty=0"]


def run_benchmark(directory: Path) -> Iterator[Measurement]:
    """Yield the calls per second on each workload, with the number of identical completions."""
    for workload in WORKLOADS:
        yield _measure_workload(workload, directory)


def _measure_workload(workload: Workload, directory: Path) -> Measurement:
    overrides = [*GREEDY_OVERRIDES, f"model.max_tokens={workload.max_tokens}"]
    config = load_public_config(workload.dataset_name, directory, *overrides)
    with open_optimizer_context(config) as context:
        requests = _build_requests(context, workload.static_prompt_count)
    engine = TransformersEngine(context.model_roles.search_evaluator.model.spec)
    baseline_model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32).eval()

    start_time = time.perf_counter()
    completions = {index: result for batch in engine.generate(requests) for index, result in batch}
    engine_rate = len(requests) / (time.perf_counter() - start_time)

    start_time = time.perf_counter()
    baseline_texts = [
        text
        for batch in batched(requests, BASELINE_BATCH_SIZE, strict=False)
        for text in _generate_padded_batch(baseline_model, engine.request_tokenizer, batch)
    ]
    baseline_rate = len(requests) / (time.perf_counter() - start_time)

    match_count = sum(completions[index].text == text for index, text in enumerate(baseline_texts))
    selection = "" if workload.static_prompt_count else " with nearest rows"
    description = (
        f"`transformers` on {workload.dataset_name}{selection}, against `generate` "
        f"({match_count} of {len(requests)} completions equal)"
    )
    return Measurement(
        description, engine_rate, baseline_rate, "calls/s", min_ratio=workload.min_speedup
    )


def _build_requests(context: OptimizerContext, static_prompt_count: int) -> list[Request]:
    if static_prompt_count:
        prompts = sample_static_prompts(context, static_prompt_count)
    else:
        prompts = [OPTIMIZERS["knn"].fit(context).prompts[0]]
    return [
        context.model_roles.search_evaluator.build_first_request(prompt, example.inputs)
        for prompt in prompts
        for example in context.experiment.validation_examples[:QUERY_COUNT]
    ]


def _generate_padded_batch(
    model: Any, request_tokenizer: RequestTokenizer, requests: Sequence[Request]
) -> list[str]:
    prompt_ids = [request_tokenizer.encode_prompt(request.prompt) for request in requests]
    inputs = request_tokenizer.tokenizer.pad(
        {"input_ids": prompt_ids}, padding_side="left", return_tensors="pt"
    )
    output_ids = model.generate(
        **inputs, do_sample=False, max_new_tokens=requests[0].sampling.max_tokens
    )
    padded_length = max(map(len, prompt_ids))
    return list(map(request_tokenizer.decode, output_ids[:, padded_length:].tolist()))
