"""`AdaptiveSearch`, its surrogate model and the exemplar sensitivity test, on a simulated model."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from explora.search import (
    SEARCH_CLASSES,
    RowFeatures,
    SearchProblem,
    Subset,
    SubsetExamplePair,
    SubsetOutcome,
    surrogate,
)
from explora.search.adaptive import AdaptiveSearch, shortlist_slots
from explora.search.exemplar_sensitivity import has_low_exemplar_sensitivity
from explora.search.surrogate import Posterior, Prior


class Simulation:
    """A search problem and a logit model in which each exemplar has label biases and a skill."""

    def __init__(
        self,
        slot_sizes: tuple[int, ...] = (4,) * 5,
        example_count: int = 200,
        label_count: int = 4,
        budget: int = 400,
        effect_scale: float = 1.0,
        noise_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        rng, candidate_count = np.random.default_rng(seed), sum(slot_sizes)
        self.seed, self.noise_scale = seed, noise_scale
        self.gold = rng.integers(label_count, size=example_count)
        self.one_hot_gold = np.eye(label_count)[self.gold]
        gold_logits = math.log(4 * label_count) * self.one_hot_gold
        self.logits = 2 * rng.standard_normal(gold_logits.shape) + gold_logits
        self.biases = effect_scale * 0.7 * rng.standard_normal((candidate_count, label_count))
        self.skills = effect_scale * 0.3 * rng.standard_normal(candidate_count)
        slots = np.split(np.arange(candidate_count), np.cumsum(slot_sizes)[:-1])
        candidates, examples = (
            RowFeatures(
                np.ones((len(labels), 2), dtype=np.float32),
                [f"Answer {label}" for label in labels],
                rng.integers(20, 200, size=len(labels)).tolist(),
            )
            for labels in (rng.integers(label_count, size=candidate_count), self.gold)
        )
        self.problem = SearchProblem(
            [slot.tolist() for slot in slots], candidates, examples, budget, seed
        )

    def predict_labels(self, subset: Subset) -> np.ndarray:
        noise = np.random.default_rng([self.seed, *subset]).gumbel(size=self.logits.shape)
        bias, skill = self.biases[list(subset)].sum(axis=0), self.skills[list(subset)].sum()
        effects = bias + skill * self.one_hot_gold
        return np.asarray((self.logits + effects + self.noise_scale * noise).argmax(axis=1))

    def compute_accuracy(self, subset: Subset) -> float:
        return float((self.predict_labels(subset) == self.gold).mean())

    def evaluate_pairs(self, pairs: list[SubsetExamplePair]) -> list[SubsetOutcome]:
        labels = {subset: self.predict_labels(subset) for subset in {subset for subset, _ in pairs}}
        outcomes = []
        for subset, example in pairs:
            label = labels[subset][example]
            loss = float(label != self.gold[example])
            outcomes.append(SubsetOutcome(subset, example, loss, f"answer {label}"))
        return outcomes


@pytest.mark.parametrize(
    "simulation",
    [
        pytest.param(Simulation(), id="five shots"),
        pytest.param(Simulation(budget=1), id="one call"),
        pytest.param(Simulation(budget=37), id="odd budget"),
        pytest.param(Simulation((3000,), example_count=1000), id="one large slot"),
        pytest.param(
            Simulation((100,) * 32, example_count=1000, label_count=77), id="32 shots, 77 labels"
        ),
        pytest.param(Simulation((1, 300, 1, 300)), id="pinned"),
        pytest.param(Simulation(label_count=2000), id="free-form"),
        pytest.param(Simulation(label_count=1), id="one answer"),
        pytest.param(Simulation(example_count=10), id="ten examples"),
    ],
)
def test_spends_budget_on_valid_pairs_in_few_rounds(simulation: Simulation) -> None:
    problem = simulation.problem
    search, rounds = AdaptiveSearch(problem), []
    while pairs := search.ask():
        rounds.append(pairs)
        search.tell(simulation.evaluate_pairs(pairs))
    all_pairs = [pair for pairs in rounds for pair in pairs]
    assert len(set(all_pairs)) == len(all_pairs) == problem.budget
    assert len(rounds) <= 15
    for subset in search.evaluated_subsets:
        assert all(index in slot for index, slot in zip(subset, problem.slots, strict=True))
    ranking, call_counts = search.rank_subsets(), Counter(subset for subset, _ in all_pairs)
    assert len({ranked.subset for ranked in ranking}) == min(10, len(call_counts))
    for subset, loss, example_count in ranking:
        assert 0 <= loss <= 1 and example_count == call_counts[subset]


@pytest.mark.parametrize("slot_sizes", [(1,), (1, 1, 1), (2, 3), (3, 3, 3)])
def test_tiny_problem_is_evaluated_exhaustively(slot_sizes: tuple[int, ...]) -> None:
    simulation = Simulation(slot_sizes, example_count=10, budget=800)
    search = AdaptiveSearch(simulation.problem)
    assert search.run(simulation.evaluate_pairs)
    assert len(search.outcomes) == 10 * math.prod(slot_sizes)


def test_finds_better_subsets_than_random_search() -> None:
    def compute_mean_accuracy(method: str) -> float:
        accuracies = []
        for seed in range(8):
            simulation = Simulation(seed=seed)
            ranking = SEARCH_CLASSES[method](simulation.problem).run(simulation.evaluate_pairs)
            accuracies.append(simulation.compute_accuracy(ranking[0].subset))
        return float(np.mean(accuracies))

    assert compute_mean_accuracy("adaptive") > compute_mean_accuracy("random-search") + 0.02


def test_replay_is_independent_of_response_order_and_ranking_calls() -> None:
    simulation = Simulation(budget=200)
    problem = simulation.problem
    original, replay = AdaptiveSearch(problem), AdaptiveSearch(problem)
    while pairs := original.ask():
        replay.rank_subsets()
        assert replay.ask() == pairs
        original.tell(simulation.evaluate_pairs(pairs))
        replay.tell(simulation.evaluate_pairs(pairs)[::-1])
    assert replay.ask() == []
    assert original.rank_subsets() == replay.rank_subsets()
    assert AdaptiveSearch(replace(problem, seed=1)).ask() != AdaptiveSearch(problem).ask()


def test_continues_when_examples_are_rejected() -> None:
    simulation = Simulation()
    search = AdaptiveSearch(simulation.problem)
    rejected = {example for _, example in search.ask()}
    search.tell([])
    assert search.rank_subsets() == []
    rejected.update(range(0, 200, 20))

    def evaluate_accepted_pairs(pairs: list[SubsetExamplePair]) -> list[SubsetOutcome]:
        return simulation.evaluate_pairs([pair for pair in pairs if pair[1] not in rejected])

    assert search.run(evaluate_accepted_pairs)
    assert search.remaining_budget == 0


def test_learns_from_fractional_losses_without_answers() -> None:
    def compute_loss(subset: Subset) -> float:
        return 0.1 + 0.15 * sum(candidate % 4 != 0 for candidate in subset)

    def evaluate_pairs(pairs: list[SubsetExamplePair]) -> list[SubsetOutcome]:
        return [SubsetOutcome(subset, index, compute_loss(subset), None) for subset, index in pairs]

    best = AdaptiveSearch(Simulation(label_count=2000, budget=800).problem).run(evaluate_pairs)[0]
    assert compute_loss(best.subset) < 0.3
    assert best.loss == pytest.approx(compute_loss(best.subset), abs=0.15)


@pytest.mark.parametrize("label_count", [4, 2000])
def test_prefers_shorter_subset_at_equal_accuracy(label_count: int) -> None:
    length_ratios = []
    for seed in range(4):
        simulation = Simulation(label_count=label_count, effect_scale=0, noise_scale=0, seed=seed)
        lengths = np.array(simulation.problem.candidates.lengths)
        best = AdaptiveSearch(simulation.problem).run(simulation.evaluate_pairs)[0]
        length_ratios.append(lengths[list(best.subset)].mean() / lengths.mean())
    assert np.mean(length_ratios) < 0.95


def test_shortlist_grows_with_budget_and_includes_rare_labels() -> None:
    problem = Simulation((500,) * 5, budget=800).problem
    answers = ["Answer 0"] * 2500
    answers[7], answers[1200], answers[2499] = "Answer 1", "Answer 2", "Answer 3"
    problem = replace(problem, candidates=replace(problem.candidates, answers=answers))
    slots = shortlist_slots(problem, np.random.default_rng(0))
    assert {7, 1200, 2499} <= {candidate for slot in slots for candidate in slot}
    assert [len(set(slot)) for slot in slots] == [6] * 5
    assert len(shortlist_slots(replace(problem, budget=20_000), np.random.default_rng(0))[0]) == 28


@pytest.mark.parametrize("row", range(3))
def test_likelihood_matches_numerical_derivatives_and_probability_grid(row: int) -> None:
    subset_effects = np.array([[0.3, -1.0, 0.5]])
    example_effects = np.random.default_rng(0).normal(size=(3, 3))
    effects, gold = subset_effects + example_effects, np.eye(3)
    statistics, _ = surrogate.compute_expected_statistics(effects, gold)
    probabilities = surrogate.compute_correct_probabilities(subset_effects, example_effects, gold)
    assert probabilities[0, row] == pytest.approx(statistics[row, -1], rel=1e-5)

    def compute_row_statistics(point: np.ndarray) -> np.ndarray:
        return surrogate.compute_expected_statistics(point[None], gold[[row]])[0][0]

    def compute_log_normalizer(point: np.ndarray) -> float:
        return surrogate.compute_expected_statistics(point[None], gold[[row]])[1][0]

    gradient = approx_fprime(effects[row], compute_log_normalizer)
    assert gradient == pytest.approx(statistics[row], abs=1e-5)
    hessian = approx_fprime(effects[row], compute_row_statistics)
    information = surrogate.compute_fisher_information(statistics, gold)
    assert hessian == pytest.approx(information[row], abs=1e-5)


def test_posterior_covariance_is_inverse_hessian_at_mode() -> None:
    simulation = Simulation((2, 2), example_count=30, label_count=2)
    subsets = [(0, 2), (1, 2), (1, 3)]
    outcomes = simulation.evaluate_pairs([(subset, i) for subset in subsets for i in range(6)])
    prior = Prior(simulation.problem, simulation.problem.slots)
    posterior = Posterior(prior, outcomes)
    for _ in range(5):
        posterior = Posterior(prior, outcomes, posterior)
    shape, size = posterior.mode.shape, posterior.mode.size

    def compute_gradient(point: np.ndarray) -> np.ndarray:
        return posterior.compute_objective(point.reshape(shape))[1].ravel()

    assert compute_gradient(posterior.mode) == pytest.approx(0, abs=1e-5)
    hessian = approx_fprime(posterior.mode.ravel(), compute_gradient)
    factor = posterior.compute_deviations(np.eye(size).reshape(*shape, size)).reshape(size, size)
    assert factor @ factor.T @ hessian == pytest.approx(np.eye(size), abs=1e-3)


@pytest.mark.parametrize("method", ["adaptive", "halving", "explora"])
@pytest.mark.parametrize("effect_scale", [0, 1])
def test_low_sensitivity_is_reported_only_without_effects(method: str, effect_scale: float) -> None:
    simulation = Simulation(budget=800, effect_scale=effect_scale, noise_scale=0.5)
    search = SEARCH_CLASSES[method](simulation.problem)
    search.run(simulation.evaluate_pairs)
    assert has_low_exemplar_sensitivity(simulation.problem, search.outcomes) is (effect_scale == 0)


def test_low_sensitivity_is_not_reported_on_insufficient_evidence() -> None:
    simulation = Simulation(example_count=400, budget=100, effect_scale=0, noise_scale=0)
    search = AdaptiveSearch(simulation.problem)
    search.run(simulation.evaluate_pairs)
    subset = search.evaluated_subsets[0]
    single_subset_outcomes = simulation.evaluate_pairs([(subset, index) for index in range(400)])
    for outcomes in ([], search.outcomes, single_subset_outcomes):
        assert not has_low_exemplar_sensitivity(simulation.problem, outcomes)
