"""Finding new or relabeled rows that contradict the trusted rows of a snapshot.

The evidence comes from a predictor that has not learned from those rows: a classifier trained on
the trusted rows, or the published prompt. The tests are in `scoring/disagreement.py`.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple, Protocol

import numpy as np

from explora.core.example import Example
from explora.core.json_fields import compute_singleton_rate
from explora.experiment.classifier_training import build_classifier_index
from explora.promotion.trusted_rows import RowMatch, Snapshot
from explora.retrieval.embedder import Embedder
from explora.retrieval.exemplar_index import ExemplarIndex
from explora.scoring.disagreement import (
    Mask,
    RowFeatures,
    Scores,
    scan_new_rows,
    scan_relabeled_rows,
)

TOLERATED_NOISE_RATE = 0.1
MAX_TRUSTED_ROWS = 1500
MAX_SINGLETON_RATE = 0.3
"""With more unique answers than this, the answers are not classes."""
MIN_CONFIDENCE = 0.5
MAX_CLUSTER_ROWS = 3
"""The rows of a cluster are not independent, so only this many of them are tested."""
COVERAGE_NEIGHBOR_RANK = 5
COVERAGE_EXTENSION = 0.4


class Prediction(NamedTuple):
    """A predictor's answer to a row, and its score against the row's answer."""

    answer: str | None
    agreement: float
    is_confident: bool = True


class Predictor(Protocol):
    """A source of answers that does not depend on the new or relabeled rows."""

    @property
    def name(self) -> str:
        """How a message refers to it."""

    @property
    def max_rows(self) -> int:
        """The largest number of rows that one call of `predict_rows` should get."""

    @property
    def new_row_noise_rate(self) -> float:
        """The fraction of its agreement that it may lose on new rows that are labeled correctly."""

    def predict_rows(self, rows: Sequence[Example]) -> list[Prediction]:
        """Predict each of `rows` without using that row's own answer."""


class Conflict(NamedTuple):
    """Current rows whose answers a predictor contradicts, more often than noise explains."""

    p_value: float
    rows: Sequence[Example]
    expected_answers: Sequence[str | None]
    predictor_name: str


NO_CONFLICT = Conflict(1.0, (), (), "")


@dataclass(frozen=True)
class ClassifierPredictor:
    """A kernel classifier of `training_rows`. It calls no model."""

    training_rows: Sequence[Example]
    embedder: Embedder
    compute_answer_key: Callable[[str], str]
    name: str = "similar trusted rows"
    max_rows: int = MAX_TRUSTED_ROWS
    new_row_noise_rate: float = TOLERATED_NOISE_RATE

    @cached_property
    def is_trainable(self) -> bool:
        """Whether the answers of `training_rows` form at least two classes."""
        answers = [row.answer for row in self._sampled_rows]
        return len(set(answers)) > 1 and compute_singleton_rate(answers) <= MAX_SINGLETON_RATE

    def compute_error_reduction(self) -> float:
        """Return the fraction of the majority class's errors that it avoids, out of fold."""
        if not self.is_trainable:
            return 0.0
        rows = self._sampled_rows
        error_count = sum(1 - prediction.agreement for prediction in self.predict_rows(rows))
        ((_, majority_count),) = Counter(row.answer for row in rows).most_common(1)
        return 1 - error_count / (len(rows) - majority_count)

    def predict_rows(self, rows: Sequence[Example]) -> list[Prediction]:
        """Predict each of `rows`; out of fold, if it has the key of a training row."""
        index = self._index
        assert index.classifier
        unseen_rows = [row for row in rows if row.key not in index.out_of_fold_probabilities]
        lookups = index.look_up_queries([row.inputs for row in unseen_rows], unseen_rows)
        predictions = []
        for row in rows:
            probabilities = index.out_of_fold_probabilities.get(row.key)
            if probabilities is None:
                probabilities = next(lookups).probabilities
                assert probabilities is not None
            answer = index.classifier.classes[int(probabilities.argmax())]
            is_match = self.compute_answer_key(answer) == self.compute_answer_key(row.answer)
            is_confident = bool(probabilities.max() >= MIN_CONFIDENCE)
            predictions.append(Prediction(answer, float(is_match), is_confident))
        return predictions

    @property
    def _sampled_rows(self) -> Sequence[Example]:
        return self.training_rows[:MAX_TRUSTED_ROWS]

    @cached_property
    def _index(self) -> ExemplarIndex:
        rows = self._sampled_rows
        vectors = self.embedder([row.text for row in rows])
        return build_classifier_index(rows, vectors, self.embedder, trusted_rows=rows)


@dataclass(frozen=True)
class ConflictFinder:
    """Tests the batch of `snapshot` against its trusted rows."""

    snapshot: Snapshot
    embedder: Embedder
    compute_answer_key: Callable[[str], str]

    @cached_property
    def classifier(self) -> ClassifierPredictor:
        """The classifier of the trusted rows."""
        trusted_rows = self.snapshot.trusted_rows
        return ClassifierPredictor(trusted_rows, self.embedder, self.compute_answer_key)

    def find_in_new_rows(self, predictor: Predictor, reference_rows: Sequence[Example]) -> Conflict:
        """Compare the agreement of the new rows with that of `reference_rows`, which are trusted.

        Rows with a new label or on a new topic are not tested, since nothing can contradict them.
        """
        new_rows = [row for row in self.snapshot.new_rows if not self.has_new_label(row)]
        new_rows = self._sample_covered_rows(new_rows)[: predictor.max_rows]
        if not new_rows:
            return NO_CONFLICT
        reference_rows = self._sample_covered_rows(reference_rows)[: predictor.max_rows]
        rows = [*new_rows, *reference_rows]
        predictions = [*predictor.predict_rows(new_rows), *predictor.predict_rows(reference_rows)]
        is_confident = [prediction.is_confident for prediction in predictions]
        is_new = (np.arange(len(rows)) < len(new_rows))[is_confident]
        if not is_new.any():
            return NO_CONFLICT
        rows = list(compress(rows, is_confident))
        predictions = list(compress(predictions, is_confident))
        agreement = np.array([prediction.agreement for prediction in predictions])
        answers = [prediction.answer for prediction in predictions]
        anomaly = scan_new_rows(
            agreement, is_new, self._build_features(rows, answers), predictor.new_row_noise_rate
        )
        is_disputed = anomaly.window & is_new & (agreement < 0.5)
        return _build_conflict(anomaly.p_value, is_disputed, rows, answers, predictor)

    def find_in_relabeled_rows(self, predictor: Predictor) -> Conflict:
        """Test whether `predictor` prefers the trusted answers of the relabeled rows."""
        matches = self._sample_matches(predictor.max_rows)
        losses = compute_relabeling_losses(matches, predictor)
        if not losses.any():
            return NO_CONFLICT
        rows = [match.current for match in matches]
        answers = [match.trusted.answer for match in matches]
        features = self._build_features(rows, answers)
        anomaly = scan_relabeled_rows(losses, features, TOLERATED_NOISE_RATE)
        is_disputed = anomaly.window & (losses > 0)
        return _build_conflict(anomaly.p_value, is_disputed, rows, answers, predictor)

    def has_new_label(self, row: Example) -> bool:
        """Return whether `row` has a class, a JSON field or a set member that no trusted row has.

        This is False where the trusted answers take those from no fixed vocabulary.
        """
        if self._trusted_parts and not self._trusted_parts.issuperset(_list_parts(row.answer)):
            return True
        return (
            self.classifier.is_trainable
            and self.compute_answer_key(row.answer) not in self._trusted_answer_keys
        )

    @cached_property
    def _trusted_parts(self) -> frozenset[str]:
        """The field names and set members of the trusted answers, or none if they do not recur."""
        parts = [part for row in self.snapshot.trusted_rows for part in _list_parts(row.answer)]
        is_vocabulary = parts and compute_singleton_rate(parts) <= MAX_SINGLETON_RATE
        return frozenset(parts if is_vocabulary else ())

    @cached_property
    def _trusted_answer_keys(self) -> set[str]:
        answers = {row.answer for row in self.snapshot.trusted_rows}
        return set(map(self.compute_answer_key, answers))

    def _sample_matches(self, max_relabeled_count: int) -> list[RowMatch]:
        """Return a uniform sample of the matches, except the rows moved to a new label."""
        matches, relabeled_count = [], 0
        for match in self.snapshot.matches[:MAX_TRUSTED_ROWS]:
            if relabeled_count == max_relabeled_count:
                break
            if not (match.is_relabeled and self.has_new_label(match.current)):
                matches.append(match)
                relabeled_count += match.is_relabeled
        return matches

    def _sample_covered_rows(self, rows: Sequence[Example]) -> list[Example]:
        """Return those of a sample of `rows` that lie within the radius of a trusted row."""
        cluster_sizes: Counter[str] = Counter()
        sampled_rows = []
        for row in rows:
            cluster_sizes[row.cluster_id] += 1
            if cluster_sizes[row.cluster_id] <= MAX_CLUSTER_ROWS:
                sampled_rows.append(row)
        if not (sampled_rows := sampled_rows[:MAX_TRUSTED_ROWS]):
            return []
        similarities = self._compute_similarities(sampled_rows)
        is_covered = similarities.max(axis=1) >= self._coverage_radii[similarities.argmax(axis=1)]
        # A few rows of a new topic are covered by chance, but their closer neighbors are not.
        vectors = self.embedder([row.text for row in sampled_rows])
        is_closer = vectors @ vectors.T > similarities.max(axis=1, keepdims=True)
        is_covered &= 2 * (is_closer & is_covered).sum(axis=1) >= is_closer.sum(axis=1)
        return list(compress(sampled_rows, is_covered))

    @cached_property
    def _coverage_radii(self) -> Scores:
        """For each trusted row, the lowest similarity at which a row is on the same topic.

        That is the similarity of its `COVERAGE_NEIGHBOR_RANK`th neighbor. If the nearest row with
        another answer is farther, the radius extends by `COVERAGE_EXTENSION` of the difference.
        """
        rows = self.snapshot.trusted_rows[:MAX_TRUSTED_ROWS]
        similarities = self._compute_similarities(rows)
        neighbor_radii = np.sort(similarities, axis=1)[:, -min(COVERAGE_NEIGHBOR_RANK, len(rows))]
        answers = np.array([row.answer for row in rows], object)
        class_radii = np.where(answers[:, None] == answers, -1, similarities).max(axis=1)
        return np.asarray(
            neighbor_radii - COVERAGE_EXTENSION * (neighbor_radii - class_radii).clip(0)
        )

    def _compute_similarities(self, rows: Sequence[Example]) -> Scores:
        """Return the similarity of `rows` to each trusted row, or -1 within one cluster."""
        trusted_rows = self.snapshot.trusted_rows[:MAX_TRUSTED_ROWS]
        trusted_vectors = self.embedder([row.text for row in trusted_rows])
        similarities = self.embedder([row.text for row in rows]) @ trusted_vectors.T
        cluster_ids = np.array([row.cluster_id for row in rows])
        is_same_cluster = cluster_ids[:, None] == np.array([row.cluster_id for row in trusted_rows])
        return np.asarray(np.where(is_same_cluster, -1.0, similarities))

    def _build_features(
        self, rows: Sequence[Example], answers: Sequence[str | None]
    ) -> RowFeatures:
        classes = answers if self.classifier.is_trainable else [None] * len(rows)
        file_order = sorted(range(len(rows)), key=lambda index: parse_location(rows[index]))
        vectors = self.embedder([row.text for row in rows])
        return RowFeatures(classes, vectors, np.argsort(file_order))


def compute_relabeling_losses(matches: Sequence[RowMatch], predictor: Predictor) -> Scores:
    """Return, for each match, the agreement of its trusted answer minus that of its current one."""
    relabeled = [match for match in matches if match.is_relabeled]
    losses = np.zeros(len(matches))
    if relabeled:
        trusted_predictions = predictor.predict_rows([match.trusted for match in relabeled])
        # With the trusted key and inputs, both answers are scored against one prediction.
        current_predictions = predictor.predict_rows(
            [
                replace(current, key=trusted.key, inputs=trusted.inputs)
                for current, trusted, _ in relabeled
            ]
        )
        losses[[match.is_relabeled for match in matches]] = [
            trusted.agreement - current.agreement
            for trusted, current in zip(trusted_predictions, current_predictions, strict=True)
        ]
    return losses


def parse_location(row: Example) -> tuple[str, int]:
    """Return the file name and the row number in `row.source`."""
    file_name, _, row_number = row.source.rpartition(", row ")
    return file_name, int(row_number) if row_number.isdigit() else 0


def _list_parts(answer: str) -> list[str]:
    """Return the keys of a JSON object or the strings of a JSON list; otherwise nothing."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(answer), dict | list):
            return [part for part in value if isinstance(part, str)]
    return []


def _build_conflict(
    p_value: float,
    is_disputed: Mask,
    rows: Sequence[Example],
    answers: Sequence[str | None],
    predictor: Predictor,
) -> Conflict:
    disputed_rows = list(compress(rows, is_disputed))
    return Conflict(p_value, disputed_rows, list(compress(answers, is_disputed)), predictor.name)
