"""The `audit` command: ranking rows by their probability of a label error, without model calls.

The evidence is a classifier's out-of-fold probabilities and the votes of stored responses.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from explora.core.example import Example
from explora.core.results import Suspect
from explora.experiment.classifier_training import (
    LABEL_NOISE_RATE,
    MIN_CLASS_ROWS,
    ClassProbabilities,
    predict_out_of_fold,
)
from explora.parsing import AnswerFormat
from explora.retrieval.embedding_backends import Vectors
from explora.retrieval.exemplar_index import FloatArray
from explora.store.run_history import AnswerVotes

MAX_PARTITION_ROWS = 12_000
"""The classifier's memory is quadratic in its row count."""
PARTITION_SIZE_TOLERANCE = 1.2
MIN_ROWS_PER_LABEL_PAIR = 30
VOTE_EVIDENCE_WEIGHT = 0.5
"""Models and the classifier fail on the same rows, so their evidence is not independent."""
PRIOR_VOTE_COUNT = 10
SMOOTHING_VOTE_COUNT = 2
"""Added to the vote count of a row with a free-form answer, so that one vote is weak evidence."""

VotesByExample = Mapping[str, Sequence[AnswerVotes]]
EmbedTexts = Callable[[Sequence[str]], Vectors]


class LabelErrorEstimate(NamedTuple):
    """The estimate for one row. The defaults describe a row without any evidence."""

    label_error_probability: float = 0.0
    suggested_answer: str | None = None
    label_probability: float | None = None


def rank_label_issues(
    rows: Sequence[Example],
    answer_format: AnswerFormat,
    votes: VotesByExample,
    embed: EmbedTexts | None,
) -> list[Suspect]:
    """Return all `rows` in descending order of their probability of a label error.

    `votes` is keyed by example id. If `embed` is None, no classifier is trained and only the votes
    are used.
    """
    estimates = {row.id: _estimate_from_votes(row, votes.get(row.id, ())) for row in rows}
    if embed:
        for partition in _partition_rows(rows):
            predictions = predict_out_of_fold(partition, embed([row.text for row in partition]))
            predictions = _calibrate_probabilities(partition, predictions)
            estimates |= _estimate_from_classifier(partition, predictions, answer_format, votes)
    issues = [_build_label_issue(row, estimates[row.id], votes.get(row.id, ())) for row in rows]
    return sorted(issues, key=lambda issue: -issue["suspicion"])


def _partition_rows(rows: Sequence[Example]) -> Iterator[list[Example]]:
    """Yield random partitions, each in random order, that keep the rows of a group together."""
    partition_count = math.ceil(len(rows) / MAX_PARTITION_ROWS)
    partitions: list[list[Example]] = [[] for _ in range(partition_count)]
    for row in sorted(rows, key=lambda row: (row.key, row.id)):
        partitions[int(row.cluster_id, 16) % partition_count].append(row)
    for partition in partitions:
        cluster_count = len({row.cluster_id for row in partition})
        class_count = len({row.answer for row in partition})
        if cluster_count > 1 and class_count > 1:
            # One very large group can exceed the limit, and must then be split.
            stride = math.ceil(len(partition) / (PARTITION_SIZE_TOLERANCE * MAX_PARTITION_ROWS))
            yield from (partition[start::stride] for start in range(stride))


def _calibrate_probabilities(
    rows: Sequence[Example], predictions: ClassProbabilities
) -> ClassProbabilities:
    """Recalibrate with a logistic regression on the log-probabilities, if there are enough rows.

    The ranking depends on the smallest probabilities, which are too high for some pairs of classes.
    """
    if len(rows) < MIN_ROWS_PER_LABEL_PAIR * len(predictions.classes) ** 2:
        return predictions
    label_indices = np.array([predictions.classes.index(row.answer) for row in rows])
    label_probabilities = predictions.probabilities[np.arange(len(rows)), label_indices]
    is_trusted = label_probabilities >= np.quantile(label_probabilities, LABEL_NOISE_RATE)
    if len(set(label_indices[is_trusted])) < 2:
        return predictions
    logits = np.log(predictions.probabilities.clip(1e-30))
    logits -= logits.mean(axis=1, keepdims=True)
    calibrator = LogisticRegression(alpha=5, max_iter=500)
    calibrator.fit(logits[is_trusted], label_indices[is_trusted])
    probabilities = predictions.probabilities.copy()
    probabilities[:, calibrator.classes_] = calibrator.predict_proba(logits)
    return ClassProbabilities(
        predictions.classes, probabilities / probabilities.sum(axis=1, keepdims=True)
    )


def _estimate_from_votes(row: Example, votes: Sequence[AnswerVotes]) -> LabelErrorEstimate:
    """Use the largest fraction of the votes that agree on one incorrect answer."""
    if not votes:
        return LabelErrorEstimate()
    vote_count = sum(vote.prompt_count for vote in votes) + SMOOTHING_VOTE_COUNT
    error_probability = max(vote.prompt_count * vote.loss for vote in votes) / vote_count
    return LabelErrorEstimate(error_probability, votes[0].answer if votes[0].loss else row.answer)


def _estimate_from_classifier(
    rows: Sequence[Example],
    predictions: ClassProbabilities,
    answer_format: AnswerFormat,
    votes: VotesByExample,
) -> dict[str, LabelErrorEstimate]:
    """Apply Bayes' rule under uniform label noise at `LABEL_NOISE_RATE`, by example id."""
    class_indices = {answer: index for index, answer in enumerate(predictions.classes)}
    other_class_count = max(len(class_indices) - 1, 1)
    class_sizes = Counter(row.answer for row in rows)
    likelihoods = _compute_vote_likelihoods(rows, predictions.classes, answer_format, votes)
    posteriors = predictions.probabilities * likelihoods**VOTE_EVIDENCE_WEIGHT
    posteriors /= posteriors.sum(axis=1, keepdims=True)
    estimates = {}
    for row, prior, posterior in zip(rows, predictions.probabilities, posteriors, strict=True):
        label_index = class_indices.get(row.answer)
        is_rare_label_set = answer_format.is_multilabel and class_sizes[row.answer] < MIN_CLASS_ROWS
        if label_index is None or is_rare_label_set:
            continue
        error_weight = LABEL_NOISE_RATE * (1 - posterior[label_index]) / other_class_count
        correct_weight = (1 - LABEL_NOISE_RATE) * posterior[label_index]
        estimates[row.id] = LabelErrorEstimate(
            label_error_probability=float(error_weight / (error_weight + correct_weight)),
            suggested_answer=predictions.classes[posterior.argmax()],
            label_probability=float(prior[label_index]),
        )
    return estimates


def _compute_vote_likelihoods(
    rows: Sequence[Example],
    classes: Sequence[str],
    answer_format: AnswerFormat,
    votes: VotesByExample,
) -> FloatArray:
    """Return, for each row and class, the likelihood of the row's votes if that class is true.

    The confusion matrix is estimated from the votes on all rows, so a model that always gives the
    same answer has no influence.
    """
    class_indices = {
        answer_format.canonicalize_answer(answer_format.parse_gold(answer) or answer): index
        for index, answer in enumerate(classes)
    }
    vote_fractions = np.zeros((len(rows), len(classes)))
    for row_index, row in enumerate(rows):
        for vote in votes.get(row.id, ()):
            class_index = class_indices.get(answer_format.canonicalize_answer(vote.answer))
            if class_index is not None:
                vote_fractions[row_index, class_index] += vote.prompt_count
    has_votes = vote_fractions.any(axis=1)
    if not has_votes.any():
        return np.ones_like(vote_fractions, np.float32)
    vote_fractions[has_votes] /= vote_fractions[has_votes].sum(axis=1, keepdims=True)

    labels = np.array([row.answer for row in rows], object)
    one_hot_labels = labels[:, None] == np.array(classes, object)
    confusion_counts = one_hot_labels.T @ vote_fractions
    smoothed_row_count = has_votes.sum() + 1
    vote_marginals = (vote_fractions.sum(axis=0) + 1 / len(classes)) / smoothed_row_count
    # The prior confusion matrix has the same Cohen's kappa as the observed one.
    chance_agreement = confusion_counts.sum(axis=1) @ vote_marginals
    excess_agreement = confusion_counts.trace() - chance_agreement
    kappa = np.clip(excess_agreement / (smoothed_row_count - chance_agreement), 0, 1)
    prior_confusion = kappa * np.eye(len(classes)) + (1 - kappa) * vote_marginals
    confusion = confusion_counts + PRIOR_VOTE_COUNT * prior_confusion
    confusion /= confusion.sum(axis=1, keepdims=True)
    return np.asarray(np.exp(vote_fractions @ np.log(confusion).T), np.float32)


def _build_label_issue(
    row: Example, estimate: LabelErrorEstimate, votes: Sequence[AnswerVotes]
) -> Suspect:
    return {
        "input": row.text,
        "answer": row.answer,
        "suggested": estimate.suggested_answer,
        "suspicion": estimate.label_error_probability,
        "belief": estimate.label_probability,
        "votes": sum(vote.prompt_count for vote in votes),
        "votes_against": sum(vote.prompt_count for vote in votes if vote.loss),
        "source": row.source,
        "id": row.id,
    }
