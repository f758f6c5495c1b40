"""The contract of every subset search, EXPLORA's algorithm, and candidate clustering."""

import numpy as np
import pytest

from explora.search import SEARCH_CLASSES, RowFeatures, SearchProblem, SubsetOutcome
from explora.search.base import cluster_embeddings
from explora.search.explora import ExploraSearch

from scripted import hash_to_unit_interval

SHOT_COUNT = 5
EXAMPLE_COUNT = 100


def make_problem(candidate_count=3000, budget=800, seed=0):
    rng = np.random.default_rng(1)

    def make_row_features(count):
        embeddings = (rng.standard_normal((count, 8)) + 1).astype(np.float32)
        return RowFeatures(embeddings, [str(index % 3) for index in range(count)], [10] * count)

    slots = [list(range(start, candidate_count, SHOT_COUNT)) for start in range(SHOT_COUNT)]
    candidates, examples = make_row_features(candidate_count), make_row_features(EXAMPLE_COUNT)
    return SearchProblem(slots, candidates, examples, budget, seed)


def compute_true_loss(subset):
    return float(np.mean([hash_to_unit_interval(exemplar) for exemplar in subset]))


def evaluate_pairs(pairs):
    outcomes = []
    for subset, example in pairs:
        is_wrong = hash_to_unit_interval(subset, example) < compute_true_loss(subset)
        outcomes.append(SubsetOutcome(subset, example, float(is_wrong), "0"))
    return outcomes


def run_search(search):
    """Return the pairs of each round and the final ranking."""
    rounds = []
    ranking = search.run(lambda pairs: rounds.append(pairs) or evaluate_pairs(pairs))
    return rounds, ranking


@pytest.mark.parametrize("name", SEARCH_CLASSES)
@pytest.mark.parametrize(("candidate_count", "budget"), [(3000, 400), (5, 400), (40, 1), (40, 30)])
def test_search_is_deterministic_within_budget_and_repeats_no_pair(name, candidate_count, budget):
    search_class, problem = SEARCH_CLASSES[name], make_problem(candidate_count, budget)
    rounds, ranking = run_search(search_class(problem))
    assert run_search(search_class(make_problem(candidate_count, budget))) == (rounds, ranking)
    all_pairs = [pair for pairs in rounds for pair in pairs]
    assert 0 < len(all_pairs) == len(set(all_pairs)) <= budget
    assert ranking[0].example_count > 0
    assert all(index in slot for index, slot in zip(ranking[0].subset, problem.slots, strict=True))


def test_explora_uses_paper_sizes_with_thousands_of_candidates():
    rounds, ranking = run_search(ExploraSearch(make_problem()))
    assert len(rounds[0]) == (10 + 5) * 20
    assert all(len(pairs) <= (5 + 1) * 20 for pairs in rounds[1:])
    assert len(rounds) > 5, "an exact fit must not trigger the stopping rule"
    assert [ranked.example_count for ranked in ranking] == [20] * 10
    losses = [ranked.loss for ranked in ranking]
    assert losses == sorted(losses)


def test_loss_model_matches_equation_5_and_fits_exactly():
    problem = make_problem()
    search = ExploraSearch(problem)
    search.tell(evaluate_pairs(search.ask()))
    search.fit_loss_model(search.evaluated_subsets)
    subset = search.evaluated_subsets[0]
    cosines = [
        [
            candidate @ example / np.linalg.norm(candidate) / np.linalg.norm(example)
            for example in problem.examples.embeddings[:20]
        ]
        for candidate in problem.candidates.embeddings[list(subset)]
    ]
    expected_loss = np.mean(search.alpha[list(subset)] @ cosines)
    assert search.predict_loss(subset) == pytest.approx(expected_loss, abs=1e-5)
    error = search.compute_approximation_error(search.evaluated_subsets)
    assert error == pytest.approx(0, abs=1e-12)


def test_explora_improves_on_initial_top_subsets():
    gains = []
    for seed in range(20):
        search = ExploraSearch(make_problem(budget=4000, seed=seed))
        initial_loss = np.mean([compute_true_loss(subset) for subset in search.top_subsets])
        gains.append(initial_loss - compute_true_loss(search.run(evaluate_pairs)[0].subset))
    assert np.mean(gains) > 0.15


def test_clusters_recover_groups_and_are_never_empty():
    embeddings = np.repeat(np.eye(3, dtype=np.float32), 20, axis=0)
    clusters = cluster_embeddings(embeddings, cluster_count=3, seed=0)
    assert sorted(map(sorted, clusters)) == np.arange(60).reshape(3, 20).tolist()
    clusters = cluster_embeddings(embeddings, cluster_count=7, seed=0)
    assert len(clusters) == 7
    assert all(clusters)
    assert sorted(index for cluster in clusters for index in cluster) == list(range(60))
