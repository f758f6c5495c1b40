"""Speed of the default embedder and of sentence-transformers on Banking77."""

from collections.abc import Iterator
from pathlib import Path

from explora.retrieval.embedder import Embedder
from explora.retrieval.embedding_backends import ENGLISH_EMBEDDER

from speed.common import Measurement, measure_seconds, read_banking77_rows


def run_benchmark(directory: Path, row_count: int = 10_000) -> Iterator[Measurement]:
    """Yield the time to embed `row_count` texts, after both models are loaded."""
    from sentence_transformers import SentenceTransformer

    texts = [row["text"] for row in read_banking77_rows("train", row_count)]
    embedder = Embedder(ENGLISH_EMBEDDER, None)
    baseline_model = SentenceTransformer(ENGLISH_EMBEDDER, device="cpu")
    embedder(["warm"])
    baseline_model.encode(["warm"])
    seconds = measure_seconds(lambda: embedder(texts))
    baseline_seconds = measure_seconds(lambda: baseline_model.encode(texts))
    description = f"Embedding {row_count:,} rows, against sentence-transformers"
    yield Measurement(description, seconds, baseline_seconds, "s", max_ratio=1)
