"""The Bayesian multinomial logit model of which answer a subset gives on an example.

Subsets and examples each have a vector of effects in log-odds, and the two are added. There is one
bias towards each common label, and a last effect, the skill, towards whichever answer is correct.
A wrong answer that is not a label has log-odds 0. A wrong label is therefore informative too: it
reveals a bias that loses the examples of some labels and wins those of another. Without labels only
the skill remains, and the model is logistic regression.

`Prior` predicts a subset's effects from its exemplars, `Posterior` is Laplace's approximation
given outcomes, and `PosteriorSamples` predicts accuracies. Throughout, `gold` has a one-hot row for
each example, whose last column marks a gold answer that is not a label.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.sparse import csr_array

from explora.search.base import SearchProblem, Subset, SubsetOutcome

FloatArray = NDArray[np.float64]

MAX_LABELS = 8
MIN_LABEL_FRACTION = 0.04
MIN_LABEL_EXAMPLES = 3

# Prior standard deviations between subsets that are due to their exemplars, in log-odds.
LABEL_BIAS_STD = 1.5
SKILL_STD = 0.5
RESIDUAL_STD_RATIO = 0.4
"""The standard deviation that no single exemplar explains, relative to the two above."""
RECENCY_WEIGHT = 2.0
"""The influence of the last exemplar relative to any other."""
# A model repeats the labels that it is shown. This is the bias per log count of a label.
LABEL_FREQUENCY_EFFECT_MEAN = 1.5
LABEL_FREQUENCY_EFFECT_STD = 1.0
EXAMPLE_EFFECT_STD = 2.5
"""The standard deviation of an example's effects about its group's, and of a group's about 0."""

MAX_NEWTON_STEPS = 4
MAX_STEP_HALVINGS = 12


class LabelEncoder:
    """An encoder of the most common `answers` as 0, 1, ... and of all others as `label_count`.

    A task with free-form answers, or with very many balanced classes, has no labels.
    """

    def __init__(self, answers: Sequence[str]) -> None:
        min_count = max(MIN_LABEL_FRACTION * len(answers), MIN_LABEL_EXAMPLES)
        most_common = Counter(map(normalize_label, answers)).most_common(MAX_LABELS)
        labels = [label for label, count in most_common if count >= min_count]
        self._index_by_label = {label: index for index, label in enumerate(labels)}
        self.label_count = len(labels)

    def encode_answers(self, answers: Iterable[str | None]) -> NDArray[np.intp]:
        """Return the index of each answer, treating None as the empty answer."""
        indices = [
            self._index_by_label.get(normalize_label(answer or ""), self.label_count)
            for answer in answers
        ]
        return np.array(indices, dtype=np.intp)


class Prior:
    """The prior of a subset's effects: linear in its features, plus an independent residual.

    `strength` scales the expected influence of exemplars.
    """

    def __init__(
        self, problem: SearchProblem, slots: Sequence[Sequence[int]], strength: float = 1.0
    ) -> None:
        self.label_encoder = LabelEncoder(problem.examples.answers)
        self.gold_labels = self.label_encoder.encode_answers(problem.examples.answers)
        label_count = self.label_encoder.label_count
        self.effect_count = label_count + 1

        candidates = [candidate for slot in slots for candidate in slot]
        slot_sizes = [len(slot) for slot in slots]
        self._column_by_candidate = np.zeros(len(problem.candidates), dtype=np.intp)
        self._column_by_candidate[candidates] = range(len(candidates))
        self._inclusion_probabilities = 1 / np.repeat(slot_sizes, slot_sizes)
        candidate_labels = self.label_encoder.encode_answers(
            problem.candidates.answers[candidate] for candidate in candidates
        )
        self._label_indicators = np.eye(self.effect_count)[candidate_labels, :-1]
        slot_weights = np.array([1.0] * (len(slots) - 1) + [RECENCY_WEIGHT])
        self._position_weights = np.repeat(slot_weights / np.linalg.norm(slot_weights), slot_sizes)
        effect_stds = np.array([LABEL_BIAS_STD] * label_count + [SKILL_STD])
        self._effect_stds = strength * effect_stds[:, None, None]
        self._label_frequency_std = strength * LABEL_FREQUENCY_EFFECT_STD

        self.residual_std = RESIDUAL_STD_RATIO * self._effect_stds
        self.mean_weights = np.zeros((self.effect_count, len(candidates) + 1, 1))
        self.mean_weights[:-1, -1] = LABEL_FREQUENCY_EFFECT_MEAN / LABEL_FREQUENCY_EFFECT_STD

    def compute_features(self, subsets: Sequence[Subset]) -> FloatArray:
        """Return features shaped (effects, subsets, features), for weights of unit variance.

        There is one centered indicator for each candidate, and last the label's log frequency.
        """
        membership = np.zeros((len(subsets), len(self._inclusion_probabilities)))
        np.put_along_axis(membership, self._column_by_candidate[np.array(subsets)], 1, axis=1)
        label_counts = membership @ self._label_indicators
        expected_label_counts = self._inclusion_probabilities @ self._label_indicators
        log_frequencies = np.log((0.5 + label_counts) / (0.5 + expected_label_counts))
        indicators = (membership - self._inclusion_probabilities) * self._position_weights
        features = np.zeros((self.effect_count, len(subsets), membership.shape[1] + 1))
        features[..., :-1] = self._effect_stds * indicators
        features[:-1, :, -1] = self._label_frequency_std * log_frequencies.T
        return features


class Posterior:
    """Laplace's approximation to the posterior of all effects, given `outcomes`.

    `mode` has a row of effects for each subset, then each group (the examples of one gold label),
    then each example. Examples do not interact, so they are eliminated block by block (a Schur
    complement), and only subsets and groups enter the dense Cholesky factorization. It is computed
    once, at the mode of `warm_start`; to converge further, fit again from the result.
    """

    def __init__(
        self, prior: Prior, outcomes: Iterable[SubsetOutcome], warm_start: Posterior | None = None
    ) -> None:
        self.prior = prior
        # Sorting makes the fit independent of the order in which responses arrived.
        sorted_outcomes = sorted(outcomes, key=lambda outcome: outcome[:2])
        subsets, examples, losses, answers = zip(*sorted_outcomes, strict=True)
        self.row_by_subset = {subset: row for row, subset in enumerate(dict.fromkeys(subsets))}
        self._outcome_subsets = np.array([self.row_by_subset[subset] for subset in subsets])
        self.example_indices, self._outcome_examples, self.example_call_counts = np.unique(
            examples, return_inverse=True, return_counts=True
        )
        self.example_groups = prior.gold_labels[self.example_indices]
        subset_count, example_count = len(self.row_by_subset), len(self.example_indices)
        self._dense_row_count = subset_count + prior.effect_count
        self._sum_by_subset = _build_summation_matrix(self._outcome_subsets, subset_count)
        self._sum_by_example = _build_summation_matrix(self._outcome_examples, example_count)
        self._sum_by_group = _build_summation_matrix(self.example_groups, prior.effect_count)

        one_hot = np.eye(prior.effect_count)
        self._gold = one_hot[self.example_groups[self._outcome_examples]]
        predicted = one_hot[prior.label_encoder.encode_answers(answers)]
        self._observed_statistics = compute_observed_statistics(
            self._gold, predicted, np.array(losses, dtype=float)
        )

        self.features = prior.compute_features(list(self.row_by_subset))
        self._prior_mean = (self.features @ prior.mean_weights)[..., 0].T
        residual_covariance = prior.residual_std**2 * np.eye(subset_count)
        self.prior_precision = np.linalg.inv(self.features @ self.features.mT + residual_covariance)

        self.mode = self._initialize_mode(warm_start)
        self._factorize_hessian()
        self._take_newton_steps()

    def split_rows(self, rows: FloatArray) -> list[FloatArray]:
        """Split an array with the rows of `mode` into views of subsets, groups and examples."""
        subset_count = len(self.row_by_subset)
        return [
            rows[:subset_count],
            rows[subset_count : self._dense_row_count],
            rows[self._dense_row_count :],
        ]

    def compute_deviations(self, noise: FloatArray) -> FloatArray:
        """Map standard normal `noise`, shaped (*mode.shape, samples), to deviations from `mode`."""
        dense_noise = noise[: self._dense_row_count].reshape(len(self._cholesky_factor), -1)
        dense_deviations = solve_triangular(
            self._cholesky_factor, dense_noise, lower=True, trans="T", check_finite=False
        )
        return self._back_substitute(dense_deviations, noise[self._dense_row_count :])

    def compute_objective(self, effects: FloatArray) -> tuple[float, FloatArray]:
        """Return the negative log posterior and its gradient at `effects`, shaped like `mode`."""
        subsets, groups, examples = self.split_rows(effects)
        outcome_effects = self._compute_outcome_effects(effects)
        expected_statistics, log_normalizers = compute_expected_statistics(
            outcome_effects, self._gold
        )
        errors = expected_statistics - self._observed_statistics
        subset_residuals = subsets - self._prior_mean
        example_residuals = examples - groups[self.example_groups]
        subset_prior_gradient = (self.prior_precision @ subset_residuals.T[..., None])[..., 0].T
        example_variance = EXAMPLE_EFFECT_STD**2
        penalty = (
            np.vdot(subset_residuals, subset_prior_gradient)
            + (np.sum(groups**2) + np.sum(example_residuals**2)) / example_variance
        )
        gradient = [
            self._sum_by_subset @ errors + subset_prior_gradient,
            (groups - self._sum_by_group @ example_residuals) / example_variance,
            self._sum_by_example @ errors + example_residuals / example_variance,
        ]
        log_loss = log_normalizers.sum() - np.vdot(outcome_effects, self._observed_statistics)
        return float(log_loss + penalty / 2), np.concatenate(gradient)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood, up to a constant that depends only on the outcomes."""
        log_volume = (
            np.linalg.slogdet(self.prior_precision).logabsdet.sum() / 2
            + np.log(np.linalg.diagonal(self._whitening)).sum()
            - np.log(self._cholesky_factor.diagonal()).sum()
        )
        return float(log_volume) - self.compute_objective(self.mode)[0]

    def _initialize_mode(self, warm_start: Posterior | None) -> FloatArray:
        """Return the prior mean, or `warm_start.mode` extended to new subsets and examples."""
        row_count = self._dense_row_count + len(self.example_indices)
        mode = np.zeros((row_count, self.prior.effect_count))
        subsets, groups, examples = self.split_rows(mode)
        subsets[:] = self._prior_mean
        if warm_start is None:
            return mode
        old_subsets, old_groups, old_examples = warm_start.split_rows(warm_start.mode)
        old_residuals = (old_subsets - warm_start._prior_mean).T[..., None]
        weights = warm_start.features.mT @ (warm_start.prior_precision @ old_residuals)
        subsets += (self.features @ weights)[..., 0].T
        subsets[[self.row_by_subset[subset] for subset in warm_start.row_by_subset]] = old_subsets
        groups[:] = old_groups
        examples[:] = groups[self.example_groups]
        examples[np.searchsorted(self.example_indices, warm_start.example_indices)] = old_examples
        return mode

    def _compute_outcome_effects(self, effects: FloatArray) -> FloatArray:
        example_rows = self._dense_row_count + self._outcome_examples
        return np.asarray(effects[self._outcome_subsets] + effects[example_rows])

    def _factorize_hessian(self) -> None:
        """Set `_whitening`, `_coupling` and `_cholesky_factor` from the Hessian at `mode`."""
        effect_count, dense_row_count = self.prior.effect_count, self._dense_row_count
        subset_count, example_count = len(self.row_by_subset), len(self.example_indices)
        block_shape = (-1, effect_count, effect_count)
        outcome_effects = self._compute_outcome_effects(self.mode)
        expected_statistics, _ = compute_expected_statistics(outcome_effects, self._gold)
        information = compute_fisher_information(expected_statistics, self._gold)
        flat_information = information.reshape(len(information), -1)
        example_precision = np.eye(effect_count) / EXAMPLE_EFFECT_STD**2
        example_blocks = (self._sum_by_example @ flat_information).reshape(block_shape)
        self._whitening = np.linalg.inv(np.linalg.cholesky(example_blocks + example_precision))

        coupling = np.zeros((example_count, effect_count, dense_row_count, effect_count))
        coupling[self._outcome_examples, :, self._outcome_subsets] = (
            self._whitening[self._outcome_examples] @ information
        )
        group_rows = subset_count + self.example_groups
        coupling[np.arange(example_count), :, group_rows] = -self._whitening @ example_precision
        self._coupling = coupling.reshape(example_count * effect_count, -1)

        schur_complement = -(self._coupling.T @ self._coupling)
        blocks = schur_complement.reshape((dense_row_count, effect_count) * 2)  # a view
        subset_blocks = (self._sum_by_subset @ flat_information).reshape(block_shape)
        group_sizes = np.bincount(self.example_groups, minlength=effect_count)[:, None, None]
        group_blocks = (group_sizes + 1) * example_precision
        rows, effects = np.arange(dense_row_count), np.arange(effect_count)
        blocks[rows, :, rows] += np.concatenate([subset_blocks, group_blocks])
        blocks[:subset_count, effects, :subset_count, effects] += self.prior_precision
        self._cholesky_factor = cholesky(
            schur_complement.T, lower=True, overwrite_a=True, check_finite=False
        )

    def _take_newton_steps(self) -> None:
        """Update `mode` by Newton steps that share one factorization, with backtracking."""
        objective, gradient = self.compute_objective(self.mode)
        for _ in range(MAX_NEWTON_STEPS):
            whitened = self._whitening @ gradient[self._dense_row_count :, :, None]
            dense_gradient = gradient[: self._dense_row_count].ravel()
            reduced_gradient = dense_gradient - whitened.ravel() @ self._coupling
            dense_step = cho_solve(
                (self._cholesky_factor, True), reduced_gradient[:, None], check_finite=False
            )
            step = self._back_substitute(dense_step, whitened)[..., 0]
            for _ in range(MAX_STEP_HALVINGS):
                new_objective, new_gradient = self.compute_objective(self.mode - step)
                if new_objective < objective:
                    self.mode, objective, gradient = self.mode - step, new_objective, new_gradient
                    break
                step /= 2
            else:
                return

    def _back_substitute(self, dense_rows: FloatArray, whitened: FloatArray) -> FloatArray:
        """Solve for the rows of examples, given those of subsets and groups, and return all."""
        coupled = (self._coupling @ dense_rows).reshape(whitened.shape)
        example_rows = self._whitening.mT @ (whitened - coupled)
        return np.concatenate([dense_rows.reshape(-1, *whitened.shape[1:]), example_rows])


class PosteriorSamples:
    """Joint samples of all effects, which predict the accuracy of any subset, evaluated or not."""

    def __init__(self, posterior: Posterior, sample_count: int, rng: np.random.Generator) -> None:
        def sample_noise(shape: tuple[int, ...]) -> FloatArray:
            """Draw antithetic pairs, so that a mean over few samples is precise."""
            half = rng.standard_normal((*shape, (sample_count + 1) // 2))
            return np.concatenate([half, -half], axis=-1)[..., :sample_count]

        prior = self._prior = posterior.prior
        self._row_by_subset = posterior.row_by_subset
        deviations = posterior.compute_deviations(sample_noise(posterior.mode.shape))
        subsets, _, examples = posterior.split_rows(posterior.mode[..., None] + deviations)
        self._subset_effects = subsets.transpose(1, 0, 2)
        self._example_effects = np.ascontiguousarray(examples.transpose(2, 0, 1))

        # Matheron's rule: sample from the prior, then condition on the sampled subset effects.
        weights = prior.mean_weights + sample_noise(prior.mean_weights.shape[:2])
        residuals = prior.residual_std * sample_noise(self._subset_effects.shape[:2])
        errors = self._subset_effects - posterior.features @ weights - residuals
        self._weights = weights + posterior.features.mT @ (posterior.prior_precision @ errors)

        # Post-stratification: the evaluated examples of a gold label represent all its examples.
        groups = posterior.example_groups
        self._gold = np.eye(prior.effect_count)[groups]
        example_weights = np.bincount(prior.gold_labels)[groups] / np.bincount(groups)[groups]
        self._example_weights = (example_weights / example_weights.sum()).astype(np.float32)

    def predict_probabilities(self, subsets: Sequence[Subset]) -> NDArray[np.float32]:
        """Return the probability of a correct answer: (samples, subsets, evaluated examples)."""
        subset_effects = self._predict_effects(subsets)
        return compute_correct_probabilities(subset_effects, self._example_effects, self._gold)

    def predict_accuracies(self, subsets: Sequence[Subset]) -> FloatArray:
        """Return the accuracy on all examples, shaped (samples, subsets)."""
        accuracies = self.predict_probabilities(subsets) @ self._example_weights
        return np.asarray(accuracies, dtype=np.float64)

    def _predict_effects(self, subsets: Sequence[Subset]) -> FloatArray:
        # An unevaluated subset gets no residual: among hundreds, the largest would always win.
        effects = self._prior.compute_features(subsets) @ self._weights
        rows = np.array([self._row_by_subset.get(subset, -1) for subset in subsets])
        is_evaluated = rows >= 0
        effects[:, is_evaluated] = self._subset_effects[:, rows[is_evaluated]]
        return np.ascontiguousarray(effects.transpose(2, 1, 0))


def normalize_label(answer: str) -> str:
    """Return `answer` without case and surrounding whitespace."""
    return answer.strip().casefold()


def compute_observed_statistics(
    gold: FloatArray, predicted: FloatArray, loss: FloatArray
) -> FloatArray:
    """Return each outcome's sufficient statistics: the predicted label, and last its correctness.

    A fractional `loss` splits the outcome between the gold and the predicted label.
    """
    statistics = gold * (1 - loss[:, None]) + predicted * (1 - gold) * loss[:, None]
    statistics[:, -1] = 1 - loss
    return statistics


def compute_expected_statistics(
    effects: FloatArray, gold: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each outcome's expected sufficient statistics and log normalizing constant."""
    odds = np.exp(effects + gold * effects[:, -1:])
    odds[:, -1] = gold[:, -1] * np.exp(effects[:, -1])
    normalizers = 1 + odds.sum(axis=1)
    statistics = odds / normalizers[:, None]
    statistics[:, -1] = (statistics * gold).sum(axis=1)
    return statistics, np.log(normalizers)


def compute_fisher_information(expected_statistics: FloatArray, gold: FloatArray) -> FloatArray:
    """Return the covariance of each outcome's statistics: its negative log-likelihood's Hessian."""
    moments = expected_statistics[:, :, None] * np.eye(expected_statistics.shape[1])
    moments[:, -1, :-1] = moments[:, :-1, -1] = gold[:, :-1] * expected_statistics[:, -1:]
    return moments - expected_statistics[:, :, None] * expected_statistics[:, None, :]


def compute_correct_probabilities(
    subset_effects: FloatArray, example_effects: FloatArray, gold: FloatArray
) -> NDArray[np.float32]:
    """Return the probability of a correct answer, shaped (..., subsets, examples).

    Odds factor into a subset's and an example's, so the grid takes two matrix products.
    """
    subset_odds = np.exp(subset_effects, dtype=np.float32)
    example_odds = np.exp(example_effects, dtype=np.float32)
    subset_skill, example_skill = subset_odds[..., -1:].copy(), example_odds[..., -1:].copy()
    subset_odds[..., -1] = example_odds[..., -1] = 1
    wrong_example_odds = example_odds * (gold == 0)
    wrong_example_odds[..., -1] = 1
    correct_odds = (subset_odds * subset_skill) @ (example_odds * example_skill * (gold == 1)).mT
    return np.asarray(correct_odds / (correct_odds + subset_odds @ wrong_example_odds.mT))


def _build_summation_matrix(group_indices: NDArray[np.intp], group_count: int) -> csr_array:
    """Return the sparse matrix that sums the rows with equal `group_indices`."""
    row_count = len(group_indices)
    coordinates = (group_indices, np.arange(row_count))
    return csr_array((np.ones(row_count), coordinates), shape=(group_count, row_count))
