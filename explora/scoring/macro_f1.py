"""Per-label precision, recall and F1, macro-F1, and stratification by label."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from explora.core.example import Example
from explora.parsing import AnswerFormat


class LabelPrediction(NamedTuple):
    """The gold and predicted labels of one row, with the row's weight."""

    gold: frozenset[str]
    predicted: frozenset[str]
    weight: float = 1.0


class ConfusionCounts:
    """Weighted gold, predicted and true-positive counts per label."""

    def __init__(self, rows: Sequence[LabelPrediction]) -> None:
        self.gold_counts: dict[str, float] = defaultdict(float)
        self.predicted_counts: dict[str, float] = defaultdict(float)
        self.true_positive_counts: dict[str, float] = defaultdict(float)
        for gold, predicted, weight in rows:
            for counts, labels in (
                (self.gold_counts, gold),
                (self.predicted_counts, predicted),
                (self.true_positive_counts, gold & predicted),
            ):
                for label in labels:
                    counts[label] += weight
        self.labels = sorted(self.gold_counts.keys() | self.predicted_counts.keys())
        """The labels that occur as a gold or a prediction."""

    def compute_f1(self, label: str) -> float:
        """Return the F1 of `label`, which must be in `labels`."""
        total_count = self.gold_counts[label] + self.predicted_counts[label]
        return 2 * self.true_positive_counts[label] / total_count

    def compute_precision(self, label: str) -> float | None:
        """Return the precision of `label`, or None if it is never predicted."""
        predicted_count = self.predicted_counts[label]
        return self.true_positive_counts[label] / predicted_count if predicted_count else None

    def compute_recall(self, label: str) -> float | None:
        """Return the recall of `label`, or None if no row has it as gold."""
        gold_count = self.gold_counts[label]
        return self.true_positive_counts[label] / gold_count if gold_count else None

    @property
    def macro_f1(self) -> float:
        """The unweighted mean of F1 over `labels`, or 0 if there are none."""
        return sum(map(self.compute_f1, self.labels)) / max(len(self.labels), 1)


def get_gold_labels(example: Example, answer_format: AnswerFormat) -> frozenset[str]:
    """Return the listed labels that the gold answer of `example` names."""
    return answer_format.extract_labels(answer_format.parse_gold(example.answer) or "")


def compute_f1_gains(
    candidate: Sequence[LabelPrediction], baseline: Sequence[LabelPrediction]
) -> list[float]:
    """Return per-row gains whose mean approximates the macro-F1 of `candidate` minus `baseline`.

    The gains linearize macro-F1 at the pooled counts of both prompts. Swapping the prompts on a row
    preserves those counts and flips the sign of its gain, so the sign-flip test stays exact.
    """
    pooled = ConfusionCounts([*candidate, *baseline])
    scale = 2 * len(candidate) / max(len(pooled.labels), 1)

    def compute_contribution(row: LabelPrediction) -> float:
        return sum(
            (2 * (label in row.gold) - pooled.compute_f1(label))
            / (pooled.gold_counts[label] + pooled.predicted_counts[label])
            for label in sorted(row.predicted)
        )

    return [
        scale * (compute_contribution(candidate_row) - compute_contribution(baseline_row))
        for candidate_row, baseline_row in zip(candidate, baseline, strict=True)
    ]


def assign_strata(examples: Sequence[Example], answer_format: AnswerFormat) -> dict[Example, str]:
    """Map each example to its rarest gold label, or to "" if it has none."""
    labels_by_example = {
        example: sorted(get_gold_labels(example, answer_format)) for example in examples
    }
    label_counts = Counter(chain.from_iterable(labels_by_example.values()))
    return {
        example: min(labels, key=label_counts.__getitem__, default="")
        for example, labels in labels_by_example.items()
    }


def interleave_by_label(examples: Sequence[Example], answer_format: AnswerFormat) -> list[Example]:
    """Reorder `examples` round-robin over their strata, keeping the order within a stratum."""
    examples_by_label = defaultdict(list)
    for example, label in assign_strata(examples, answer_format).items():
        examples_by_label[label].append(example)
    return list(filter(None, chain.from_iterable(zip_longest(*examples_by_label.values()))))
