"""The embedders against sentence-transformers, their caches, and prompts from version 0.1."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentence_transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr
from threadpoolctl import threadpool_info, threadpool_limits

from explora._util.hashing import compute_digest
from explora.core.example import Example
from explora.retrieval import embedder as embedder_module
from explora.retrieval.bert import apply_gelu
from explora.retrieval.embedder import Embedder, choose_embedder, get_default_prefix
from explora.retrieval.embedding_backends import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER
from explora.retrieval.knn_selector import KnnSelector

ENGLISH_TEXTS = [f"Where is my parcel number {number}?" for number in range(200)]
PREAMBLE = "This message and its attachments are confidential. " * 32
LONG_WEATHER_TEXT = PREAMBLE + "Will it rain or snow tomorrow? I need the weather forecast. " * 20
LONG_CARD_TEXT = PREAMBLE + "My bank card was stolen, so please block my account. " * 20
SHORT_TEXT = "Is it sunny today?"

load_reference_model = cache(sentence_transformers.SentenceTransformer)


@pytest.fixture(autouse=True)
def reference_model(monkeypatch):
    """Return the sentence-transformers model, which is loaded once and used for any name."""
    loaded = load_reference_model(ENGLISH_EMBEDDER, device="cpu")
    monkeypatch.setattr(sentence_transformers, "SentenceTransformer", lambda *_, **__: loaded)
    return loaded


@pytest.mark.parametrize(
    "text",
    [
        "明天会下雨吗",
        "iPhone のアラームを止めて",
        "พรุ่งนี้ฝนจะตกไหม",
        "내일 비가 올까요",
        "Где моя посылка?",
        "Wo ist mein Paket?",
        "¿Dónde está mi paquete?",
        "Ngày mai trời có mưa không",
    ],
)
def test_other_languages_select_the_multilingual_model_unless_rare(text):
    foreign_texts = [f"{text} {number}" for number in range(100)]
    assert (
        choose_embedder(foreign_texts)
        == choose_embedder(ENGLISH_TEXTS + foreign_texts)
        == MULTILINGUAL_EMBEDDER
    )
    assert choose_embedder(ENGLISH_TEXTS + foreign_texts[:5]) == ENGLISH_EMBEDDER


@pytest.mark.parametrize(
    "texts",
    [
        [],
        ["", "12 + 7", "🙂"],
        ["SELECT name FROM users WHERE id = 3", "usb cable 2m black"],
        ["Book a café in São Paulo for me", "What is the area if the radius is 2π?"],
    ],
)
def test_english_code_and_numbers_keep_the_english_model(texts):
    assert choose_embedder(texts) == ENGLISH_EMBEDDER


def test_choosing_and_embedding_import_no_model_library():
    code = "import sys; from explora.retrieval.embedder import *;"
    code += "Embedder(choose_embedder(['rain']), None)(['rain']);"
    code += "sys.exit(bool({'torch', 'transformers', 'pyarrow'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def is_close(actual, expected):
    return actual.shape == expected.shape and np.abs(actual - expected).max() < 1e-6


def test_gelu_matches_the_exact_function_at_any_magnitude():
    inputs = np.concatenate([np.linspace(-12, 12, 20_000), [-3e2, -20, 20, 3e2]]).astype(np.float32)
    assert apply_gelu(inputs.copy().reshape(-1, 4)).ravel() == pytest.approx(
        inputs * ndtr(inputs), rel=3e-7, abs=5e-7
    )


WORDS = st.sampled_from(["card", " ", "\n", "É", "雨", "[SEP]", "[PAD]", "🙂", "x" * 120])


@given(st.lists(WORDS | st.text(max_size=4), max_size=6).map("".join))
def test_any_text_matches_the_reference_vector(text):
    expected = load_reference_model(ENGLISH_EMBEDDER, device="cpu").encode(
        [text], normalize_embeddings=True
    )
    assert is_close(Embedder(ENGLISH_EMBEDDER, None)([text]), expected)


@pytest.mark.long
def test_the_multilingual_model_matches_the_reference_vectors():
    texts = ["明天会下雨吗", "Где моя посылка?", "Wo ist\nmein  Paket?", "", "雨 " * 200]
    expected = load_reference_model(MULTILINGUAL_EMBEDDER, device="cpu").float().encode(texts)
    assert is_close(Embedder(MULTILINGUAL_EMBEDDER, None)(texts), expected)


def test_a_vector_depends_on_neither_its_batch_nor_other_threads():
    embedder, texts = (
        Embedder(ENGLISH_EMBEDDER, None),
        [*ENGLISH_TEXTS[:60], SHORT_TEXT, "half \ud83d"],
    )
    sequential_vectors = np.concatenate([embedder([text]) for text in texts])
    with ThreadPoolExecutor(8) as executor:
        concurrent_vectors = np.concatenate(
            list(executor.map(lambda text: embedder([text]), texts))
        )
    assert np.array_equal(concurrent_vectors, sequential_vectors)
    assert is_close(embedder(texts), sequential_vectors)


def test_without_a_workspace_only_the_last_query_is_cached():
    embedder, allocated_bytes = Embedder(ENGLISH_EMBEDDER, None), []
    embedder([SHORT_TEXT])
    tracemalloc.start()
    for text in ENGLISH_TEXTS[:60]:
        embedder([text])
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[-1] - allocated_bytes[19] < 40 * 500  # a vector takes 1,536 bytes
    embedder([text])[:] = 0
    assert embedder([text]).any()
    assert embedder.computed_count == 61


def test_a_short_text_matches_the_reference_and_a_long_text_is_not_truncated(reference_model):
    short, rain, card = Embedder(ENGLISH_EMBEDDER, None)(
        [SHORT_TEXT, LONG_WEATHER_TEXT, LONG_CARD_TEXT]
    )
    assert is_close(short, reference_model.encode([SHORT_TEXT], normalize_embeddings=True)[0])
    assert short @ rain > short @ card + 0.1
    assert np.linalg.norm(rain) == pytest.approx(1)


def test_every_token_of_a_long_text_has_a_vector_and_a_prefix_has_none(reference_model):
    for text in (SHORT_TEXT, LONG_WEATHER_TEXT, "雨" * 600):
        vectors = Embedder(ENGLISH_EMBEDDER, None, prefix="query: ").embed_tokens(text)
        assert len(vectors) == len(reference_model.tokenizer(text)["input_ids"])


def test_e5_gets_its_prefix(reference_model):
    names = ["intfloat/e5-small-v2", "/models/multilingual-e5-large", ENGLISH_EMBEDDER, "/0e5-base"]
    assert list(map(get_default_prefix, names)) == ["query: ", "query: ", "", ""]
    expected = reference_model.encode([f"query: {SHORT_TEXT}"], normalize_embeddings=True)
    assert np.array_equal(Embedder(names[0], None)([SHORT_TEXT]), expected)


@pytest.mark.parametrize(
    ("name", "reused_count"), [(ENGLISH_EMBEDDER, 1), ("intfloat/e5-small-v2", 0)]
)
def test_legacy_vectors_are_reused_unless_truncated_or_missing_their_prefix(
    tmp_path, monkeypatch, name, reused_count
):
    keys, legacy_vectors = (
        [compute_digest(SHORT_TEXT), compute_digest(LONG_WEATHER_TEXT)],
        np.ones((2, 384), np.float32),
    )
    (directory := tmp_path / "store" / "embeddings" / compute_digest(name, "main")).mkdir(
        parents=True
    )
    column = pa.FixedSizeListArray.from_arrays(legacy_vectors.ravel(), 384)
    pq.write_table(pa.table({"key": keys, "vector": column}), directory / "legacy.parquet")
    vectors = Embedder(name, "main", tmp_path)([SHORT_TEXT, LONG_WEATHER_TEXT, "new"])
    assert (vectors == 1).all(axis=1).tolist() == [reused_count, False, False]

    files = set(tmp_path.glob("store/embeddings/*/*.parquet")) - {directory / "legacy.parquet"}
    stored_keys = [key for file in files for key in pq.read_table(file)["key"].to_pylist()]
    assert sorted(stored_keys) == sorted([*keys[reused_count:], compute_digest("new")])
    monkeypatch.setattr(embedder_module, "WindowedEncoder", None)  # no encoder may be created
    assert np.array_equal(Embedder(name, "main", tmp_path)([LONG_WEATHER_TEXT, "new"]), vectors[1:])


def load_current_and_legacy(texts, name=ENGLISH_EMBEDDER):
    """Return a selector over `texts`, loaded from the current format and from that of 0.1."""
    embedder = Embedder(name, None)
    exemplars = tuple(Example.create({"text": text}, "x") for text in texts)
    keys = np.pad(embedder(texts), ((0, 0), (0, 1)))
    selector = KnnSelector("knn", exemplars, keys, embedder, shots=1, uses_all_candidates=True)
    legacy_data = {key: value for key, value in selector.to_dict().items() if key != "reading"}
    current, legacy = (
        KnnSelector.from_dict(data, exemplars, None) for data in (selector.to_dict(), legacy_data)
    )
    assert (current.id, current.rule_id) == (selector.id, selector.rule_id)
    assert legacy.to_dict() == legacy_data
    return current, legacy


def test_a_legacy_selector_still_truncates_queries_and_short_texts_keep_their_ids():
    current, legacy = load_current_and_legacy(
        ["What is the weather forecast?", "Block my stolen bank card"]
    )
    queries = [{"text": LONG_WEATHER_TEXT}, {"text": LONG_CARD_TEXT}]
    assert current.select_exemplars(queries) == [(exemplar,) for exemplar in current.exemplars]
    assert len(set(legacy.select_exemplars(queries))) == 1
    assert (current.id, current.rule_id) == (legacy.id, legacy.rule_id)


@pytest.mark.parametrize(
    ("text", "name"),
    [(LONG_WEATHER_TEXT, ENGLISH_EMBEDDER), (SHORT_TEXT, "x/e5-base")],
    ids=["long", "e5"],
)
def test_windows_or_a_prefix_change_the_rule_id(reference_model, text, name):
    current, legacy = load_current_and_legacy([text], name)
    assert current.rule_id != legacy.rule_id
    assert is_close(
        legacy.embedder([text]), reference_model.encode([text], normalize_embeddings=True)
    )


def test_parallel_embedding_preserves_order_and_restores_the_thread_limit(reference_model):
    texts = [f"parcel {number}" + " late" * (number * 7 % 40) for number in range(80)]
    with threadpool_limits(2, "blas"):
        initial_info = threadpool_info()
        vectors = Embedder(ENGLISH_EMBEDDER, None)(texts)
        assert threadpool_info() == initial_info
    np.testing.assert_allclose(vectors, reference_model.encode(texts), atol=1e-5)
