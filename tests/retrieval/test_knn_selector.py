"""Pair similarities, and how the kNN selector reranks with them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from explora.core.example import Example
from explora.retrieval.embedder import Embedder
from explora.retrieval.embedding_backends import ENGLISH_EMBEDDER
from explora.retrieval.knn_selector import BertScoreSimilarity, KnnSelector


def test_bertscore_matches_its_definition_on_reference_token_vectors():
    tokenizer = AutoTokenizer.from_pretrained(ENGLISH_EMBEDDER)
    model = AutoModel.from_pretrained(ENGLISH_EMBEDDER)
    texts = ["Where is my parcel?", "The package has not come yet"]
    with torch.no_grad():
        first, second = (model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts)

    def compute_mean_best_match(source_tokens, target_tokens):
        return np.mean(
            [
                torch.cosine_similarity(token[None], target_tokens).max()
                for token in source_tokens[1:-1]
            ]
        )

    expected = 2 / (
        1 / compute_mean_best_match(first, second) + 1 / compute_mean_best_match(second, first)
    )
    scores = BertScoreSimilarity(Embedder(ENGLISH_EMBEDDER, None))([texts, [texts[0]] * 2])
    assert scores == pytest.approx([expected, 1], abs=1e-4)


@pytest.mark.parametrize(("mmr_lambda", "expected_texts"), [(1, ["b", "c"]), (0.5, ["a", "c"])])
def test_a_similarity_reranks_the_nearest_and_mmr_uses_it_between_exemplars(
    mmr_lambda, expected_texts
):
    scores = {"qa": 0.5, "qb": 0.8, "qc": 0.9, "qd": 1.0, "cb": 0.9}
    exemplars = tuple(Example.create({"text": name}, "x") for name in "abcd")
    embeddings = np.array([[4, 0], [3, 0], [2, 0], [1, 0]])

    def score_pairs(pairs):
        return [scores.get("".join(pair), 0) for pair in pairs]

    selector = KnnSelector(
        "x",
        exemplars,
        embeddings,
        lambda _: np.ones((1, 1)),
        2,
        mmr_lambda=mmr_lambda,
        similarity=score_pairs,
        rerank_count=3,
    )
    assert [
        exemplar.text for exemplar in selector.select_exemplars([{"text": "q"}])[0]
    ] == expected_texts


def test_query_group_and_excluded_rows_with_other_rationales_are_not_selected():
    rows = [Example.create({"text": name}, "x") for name in "abcd"]
    rows[1] = replace(rows[1], group="customer")
    embeddings = np.array([[4, 0], [3, 0], [2, 0], [1, 0]])
    selector = KnnSelector("knn", tuple(rows), embeddings, lambda _: np.ones((1, 1)), 2)
    query = replace(Example.create({"text": "q"}, "x"), group="customer")
    shown_row = replace(rows[0], rationale="A generated rationale.")
    assert selector.select_exemplars([query.inputs], [shown_row], [query]) == [(rows[3], rows[2])]
