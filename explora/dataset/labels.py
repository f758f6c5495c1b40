"""Infer a task's closed set of labels, normalize their spelling, and detect typos among them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain

from rapidfuzz.distance import OSA

from explora.config import Config
from explora.core.errors import InputError, mark_private
from explora.dataset.rows import Row
from explora.parsing import AnswerFormat
from explora.parsing.normalization import normalize_answer

MAX_LABELS = 200
MAX_LABEL_CHARACTERS = 100
MAX_NUMERIC_LABELS = 12
MAX_SINGLETON_FRACTION = 0.03
MAX_TYPO_ROWS = 5
MIN_LABEL_TO_TYPO_RATIO = 20
MIN_COMMON_LABEL_ROWS = 10
MAX_DISTINCT_ANSWERS = 1000
MIN_LONG_LABEL_CHARACTERS = 12
GRADE_SUFFIX_CHARACTERS = "*+-#'"


def infer_labels(train: Iterable[Row], held_out: Iterable[Row], config: Config) -> list[str]:
    """Return the labels that the prompt lists, or an empty list if the answers are open-ended.

    If `task.labels` is a list, return it, and raise `InputError` for a row of `train` or `held_out`
    with another label. If it is `auto`, infer the labels from `train`.
    """
    answer_format = config.task.build_answer_format()
    if config.task.labels != "auto":
        for row in chain(train, held_out) if answer_format.labels_by_key else ():
            for label in answer_format.split_labels(row.answer):
                if not answer_format.find_label(label):
                    quoted_label = mark_private(repr(label[:60]))
                    raise InputError(f"{row.location}: {quoted_label} is not in task.labels")
        return list(config.task.labels or [])
    if not answer_format.supports_labels:
        return []
    answer_counts = Counter(
        label for row in train for label in answer_format.split_labels(row.answer)
    )
    if len(answer_counts) > 5 * MAX_LABELS:
        return []
    spellings: dict[str, str] = {}
    label_counts: Counter[str] = Counter()
    for answer, count in sorted(answer_counts.items(), key=lambda item: (-item[1], item[0])):
        label_counts[spellings.setdefault(answer_format.compute_key(answer), answer)] += count
    # Good-Turing: the fraction of singletons estimates the probability of an unseen answer.
    singleton_count = sum(count == 1 for count in label_counts.values())
    is_closed_set = (
        1 < len(label_counts) <= MAX_LABELS
        and singleton_count <= MAX_SINGLETON_FRACTION * label_counts.total()
    )
    are_short = all(
        len(label) <= MAX_LABEL_CHARACTERS and "\n" not in label for label in label_counts
    )
    if answer_format.is_multilabel:  # rare labels are normal in multi-label data
        return sorted(label_counts) if len(label_counts) <= MAX_LABELS and are_short else []
    are_quantities = len(label_counts) > MAX_NUMERIC_LABELS and all(
        re.fullmatch(r"-?(0|[1-9][\d,]*)(\.\d+)?", label) for label in label_counts
    )
    return sorted(label_counts) if is_closed_set and are_short and not are_quantities else []


def canonicalize_labels(rows: dict[str, Row], answer_format: AnswerFormat) -> None:
    """Replace the answers of `rows` in place by their listed spelling: `Billing.` by `billing`.

    An exemplar then never contradicts the prompt's list of labels.
    """
    golds = {row.answer for row in rows.values()} if answer_format.labels_by_key else set()
    spellings = {
        gold: label for gold in golds if (label := answer_format.normalize_spelling(gold)) != gold
    }
    for key, row in rows.items() if spellings else ():
        if row.answer in spellings:
            rows[key] = row._replace(answer=spellings[row.answer])


def find_label_typos(answers: Iterable[str], known_labels: Collection[str]) -> dict[str, str]:
    """Map each rare answer that is a misspelled or truncated common label to that label.

    A label in `known_labels` is never a typo.
    """
    spellings = Counter(answers)
    if len(spellings) > MAX_DISTINCT_ANSWERS:
        return {}
    counts: Counter[str] = Counter()
    for spelling, count in spellings.items():
        counts[normalize_answer(spelling)] += count
    common_labels = [
        (label, row_count)
        for label, row_count in counts.most_common()
        if row_count >= MIN_COMMON_LABEL_ROWS
    ]
    normalized_known_labels = set(map(normalize_answer, known_labels))
    typos: dict[str, str] = {}
    for spelling in spellings:
        if (label := normalize_answer(spelling)) in normalized_known_labels or counts[
            label
        ] > MAX_TYPO_ROWS:
            continue
        for common_label, row_count in common_labels:
            if counts[label] <= max(row_count // MIN_LABEL_TO_TYPO_RATIO, 1) and _is_typo(
                label, common_label
            ):
                typos.setdefault(spelling, common_label)
    return typos


def _is_typo(rare_label: str, common_label: str) -> bool:
    """Exclude labels that differ in a number or grade: `p1` and `p2`, or `aaa+` and `aaa`."""
    if len(common_label) < 3 or re.findall(r"\d+", rare_label) != re.findall(r"\d+", common_label):
        return False
    if rare_label.rstrip(GRADE_SUFFIX_CHARACTERS) == common_label.rstrip(GRADE_SUFFIX_CHARACTERS):
        return False
    if common_label.startswith(rare_label):
        return any(map(str.isalpha, common_label[len(rare_label) :]))
    is_affix = common_label in rare_label or rare_label in common_label  # as in "irreproducible"
    max_distance = 2 if len(common_label) >= MIN_LONG_LABEL_CHARACTERS and not is_affix else 1
    return OSA.distance(rare_label, common_label) <= max_distance
