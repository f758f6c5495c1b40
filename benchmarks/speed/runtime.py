"""Latency and memory of published retrieval prompts on Banking77, each in a new process."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import explora
from explora.core.example import Example
from explora.core.request import SamplingParams
from explora.engines.spec import locate_model
from explora.experiment.classifier_training import build_classifier_index
from explora.prompt.prompt import PromptSpec
from explora.prompt.serialization import (
    PROMPT_FILE_FORMAT,
    build_inference_config,
    serialize_prompt,
)
from explora.prompt.template import PromptTemplate
from explora.retrieval.embedder import Embedder
from explora.retrieval.embedding_backends import ENGLISH_EMBEDDER
from explora.retrieval.hybrid_selector import HybridSelector
from explora.retrieval.knn_selector import KnnSelector
from explora.retrieval.selectors import ExemplarSelector

from speed.common import Measurement, read_banking77_rows, run_python

APPLICATION_SCRIPT = Path(__file__).with_name("application.py")
SHOTS = 8
EMBEDDING_BYTES = 1536
# The description, the key in the application's output, the baseline, the unit, the maximum ratio.
PROFILE_METRICS = [
    ("the first query", "first_query_seconds", 2, "s", 1),
    ("peak memory", "peak_memory_mb", 300, "MB", 1),
    ("median latency", "median_ms", 10, "ms", 1),
    ("95th percentile latency", "p95_ms", 10, "ms", None),
    (
        "growth per query, against an embedding",
        "growth_bytes_per_query",
        EMBEDDING_BYTES,
        "B",
        None,
    ),
]


def run_benchmark(
    directory: Path, row_count: int = 10_000, query_count: int = 3000
) -> Iterator[Measurement]:
    """Yield each selector's profile, and how often it selects the same exemplars as in a run."""
    queries = [row["text"].strip() for row in read_banking77_rows("test", query_count)]
    queries_path = directory / "queries.json"
    queries_path.write_text(json.dumps(queries))
    for kind, prompt in _build_prompts(directory, row_count).items():
        prompt_path = directory / f"{kind}.json"
        _write_prompt_file(prompt, prompt_path)
        profile = json.loads(run_python(APPLICATION_SCRIPT, prompt_path, queries_path).stdout)
        for metric_name, key, baseline, unit, max_ratio in PROFILE_METRICS:
            description = f"`{kind}`, {row_count:,} rows: {metric_name}"
            yield Measurement(description, profile[key], baseline, unit, max_ratio=max_ratio)

        match_count = _count_matching_selections(prompt, prompt_path, queries)
        description = "The same exemplars as in a run"
        yield Measurement(description, match_count, len(queries), "queries", min_ratio=1)
        description = "Other exemplars than in a run"
        yield Measurement(description, len(queries) - match_count, len(queries), "queries")


def _build_prompts(directory: Path, row_count: int) -> dict[str, PromptSpec]:
    rows = read_banking77_rows("train", row_count)
    exemplars = tuple(
        Example.create({"text": row["text"].strip()}, row["category"]) for row in rows
    )
    embedder = Embedder(*locate_model(ENGLISH_EMBEDDER, None, directory)[:2], directory)
    embeddings = embedder([exemplar.text for exemplar in exemplars])
    padded_embeddings = np.pad(embeddings, ((0, 0), (0, 1)))
    labels = sorted({row["category"] for row in rows})
    template = PromptTemplate("Name the intent.", ["text"], labels)
    selectors: list[ExemplarSelector] = [
        HybridSelector(build_classifier_index(exemplars, embeddings, embedder), "guided", SHOTS),
        KnnSelector("knn", exemplars, padded_embeddings, embedder, SHOTS),
        KnnSelector("mmr", exemplars, padded_embeddings, embedder, SHOTS, mmr_lambda=0.5),
    ]
    return {selector.kind: PromptSpec(template, (selector,)) for selector in selectors}


def _write_prompt_file(prompt: PromptSpec, path: Path) -> None:
    model = {"engine": "openai", "name": "any", "revision": None, "format": "chat", "options": {}}
    inference_config = build_inference_config(prompt, model, SamplingParams(16))
    document = serialize_prompt(prompt, inference_config, [])
    path.write_text(json.dumps({"format": PROMPT_FILE_FORMAT, "version": 1, **document}))


def _count_matching_selections(prompt: PromptSpec, prompt_path: Path, queries: list[str]) -> int:
    expected_selections = prompt.select_exemplars([{"text": query} for query in queries])
    loaded_prompt = explora.load(prompt_path)
    return sum(
        loaded_prompt.exemplars(text=query) == expected
        for query, expected in zip(queries, expected_selections, strict=True)
    )
