"""The algorithm of each published method, checked against brute force or a hand-computed case."""

import numpy as np
import pytest

from explora.core.example import Example
from explora.optimizers import baselines, lens, per_query
from explora.retrieval.knn_selector import KnnSelector
from explora.search import RowFeatures, SearchProblem, SubsetOutcome
from explora.search.explora import ExhaustiveSearch, NoExplorationSearch


def make_unit_vectors(count, dimension=6):
    vectors = np.random.default_rng(0).standard_normal((count, dimension)) + 0.5
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def make_row_features(count):
    return RowFeatures(make_unit_vectors(count), ["a"] * count, [1] * count)


def make_evaluator(compute_loss):
    return lambda pairs: [
        SubsetOutcome(subset, example, compute_loss(subset), None) for subset, example in pairs
    ]


def compute_facility_location(similarities, selected):
    return np.maximum(similarities[selected].max(axis=0), 0).sum()


def compute_graph_cut(similarities, selected):
    return np.delete(similarities[selected], selected, axis=1).sum()


@pytest.mark.parametrize(
    ("select_rows", "compute_objective"),
    [
        (baselines.select_by_facility_location, compute_facility_location),
        (baselines.select_by_graph_cut, compute_graph_cut),
    ],
)
def test_each_greedy_step_maximizes_objective(select_rows, compute_objective, monkeypatch):
    monkeypatch.setattr(baselines, "SIMILARITY_BLOCK_ROWS", 7)
    vectors, expected = make_unit_vectors(30), []
    similarities = vectors @ vectors.T
    for _ in range(5):
        remaining = set(range(30)) - set(expected)
        best = max(remaining, key=lambda row: compute_objective(similarities, [*expected, row]))
        expected.append(best)
    assert select_rows(vectors, 5) == expected


@pytest.mark.parametrize(
    ("mmr_lambda", "pinned_count", "expected_angles"),
    [(1, 0, [20, 10]), (0.5, 0, [-40, 10]), (1, 1, [90, 10])],
)
def test_knn_selects_nearest_and_mmr_adds_diversity(mmr_lambda, pinned_count, expected_angles):
    angles = [90, 10, 20, -40]
    embeddings = np.array([[np.cos(x), np.sin(x), 0] for x in np.radians(angles)], np.float32)
    exemplars = tuple(Example.create({"text": str(angle)}, "a") for angle in angles)
    selector = KnnSelector(
        "x", exemplars, embeddings, lambda _: np.eye(1, 2), 2, pinned_count, mmr_lambda
    )
    (selected,) = selector.select_exemplars([{"text": "at angle 0"}])
    assert [int(exemplar.text) for exemplar in selected] == expected_angles


def test_lens_halves_rows_and_doubles_examples_within_budget():
    stage_sizes = []

    def compute_gains(rows, examples):
        stage_sizes.append((len(rows), len(examples)))
        return np.outer(rows, np.ones(len(examples)))

    kept_rows, gain_vectors = lens.filter_rows(
        list(range(16)), compute_gains, keep_count=2, budget=1000, example_count=50
    )
    assert stage_sizes == [(16, 2), (8, 2), (4, 4), (2, 8)]
    assert (kept_rows, gain_vectors.shape) == ([15, 14], (2, 16))
    stage_sizes.clear()
    lens.filter_rows(list(range(1000)), compute_gains, keep_count=2, budget=300, example_count=50)
    call_count = sum((row_count + 1) * example_count for row_count, example_count in stage_sizes)
    assert 250 < call_count <= 300


def test_lens_beam_search_prefers_diverse_rows_and_finds_best_order():
    gain_vectors = np.array([[1, 0, 0], [0.9, 0, 0], [0, 0.5, 0], [0, 0, 0.1]])
    problem = SearchProblem([], make_row_features(4), make_row_features(10), budget=2000)
    search = lens.LensBeamSearch(problem, gain_vectors, shot_count=2)
    assert search.find_best_addition([0], [0]) == 2  # row 1 gains more, but is parallel to row 0
    ranking = search.run(make_evaluator(lambda subset: float(subset != (2, 0))))
    assert ranking[0].subset == (2, 0)


def test_promptpg_learns_best_exemplar_for_each_question_type():
    question_types = np.arange(80) % 2
    questions = (np.eye(16)[question_types] + 0.1 * make_unit_vectors(80, 16)).astype(np.float32)
    best_exemplars, evaluated_questions = np.array([3, 6])[question_types], []

    def compute_rewards(question_indices, actions):
        evaluated_questions.extend(question_indices)
        return [
            1.0 if best_exemplars[index] in action else -1.0
            for index, action in zip(question_indices, actions, strict=True)
        ]

    candidates = np.eye(16, dtype=np.float32)[8:]
    weights = per_query.train_policy(candidates, questions, 1, compute_rewards, budget=1210, seed=0)
    assert len(evaluated_questions) == 1210
    scores = np.c_[questions, np.ones(80)] @ weights.T
    assert np.mean(scores.argmax(axis=1) == best_exemplars) > 0.9


def test_explora_ablations_rank_by_measured_and_by_predicted_loss():
    slots = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    problem = SearchProblem(slots, make_row_features(9), make_row_features(4), budget=200)
    outlier = (2, 5, 8)
    evaluate = make_evaluator(lambda subset: 0.25 if subset == outlier else sum(subset) / 30)
    assert ExhaustiveSearch(problem).run(evaluate)[0].subset == outlier
    assert NoExplorationSearch(problem).run(evaluate)[0].subset == (0, 3, 6)
