"""The rows that earlier runs trusted, and how the current rows differ from them.

A *snapshot* is the data of one accepted run, read back from the store. The current rows are
compared with several snapshots, so that changes too small to detect in one run are tested together.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from explora.config import Config
from explora.core.example import Example, compute_input_key
from explora.dataset.deduplication import NEAR_DUPLICATE_REASON
from explora.dataset.near_duplicates import find_near_duplicate_clusters
from explora.dataset.rows import Row, get_field_text
from explora.experiment.experiment import Experiment
from explora.experiment.previous_state import PreviousState
from explora.parsing.normalization import tokenize_words
from explora.store.example_history import (
    StoredExample,
    StoredRun,
    load_run_examples,
    load_selection_runs,
)

SNAPSHOT_AGE_FACTOR = 4
"""The snapshots are those of 1, 4, 16, ... accepted runs ago, and the oldest."""

AnswerKeyFunction = Callable[[str], str]


class RowMatch(NamedTuple):
    """A current row and its version in a snapshot."""

    current: Example
    trusted: Example
    is_relabeled: bool


@dataclass(frozen=True)
class Snapshot:
    """The trusted rows of one run, matched with the current rows. Each list is sorted by key."""

    trusted_rows: Sequence[Example]
    matches: Sequence[RowMatch]
    new_rows: Sequence[Example]
    version: int | None = None
    """The version that was published when that run ended."""

    @cached_property
    def relabeled_rows(self) -> list[Example]:
        """The current rows whose answer differs from the trusted one."""
        return [match.current for match in self.matches if match.is_relabeled]

    @cached_property
    def unchanged_rows(self) -> list[Example]:
        """The current rows that have their trusted answer."""
        return [match.current for match in self.matches if not match.is_relabeled]

    @property
    def batch(self) -> list[Example]:
        """The current rows that are new or relabeled."""
        return [*self.new_rows, *self.relabeled_rows]

    def accept_answers(self) -> Snapshot:
        """Return a copy in which each matched row is trusted as it is now."""
        matches = [RowMatch(row, row, is_relabeled=False) for row, _, _ in self.matches]
        return replace(self, matches=matches)


@dataclass(frozen=True)
class TrustHistory:
    """The accepted runs since the data was last forced in, and their snapshots.

    It is empty if there is nothing to compare with, and the current rows are then trusted.
    """

    run_ids: Sequence[str] = ()
    """Oldest first."""
    snapshots: Sequence[Snapshot] = ()
    """Latest first."""

    @property
    def batch(self) -> list[Example]:
        """The rows that are new or relabeled since the last accepted run."""
        return self.snapshots[0].batch if self.snapshots else []


def load_trust_history(experiment: Experiment, previous_state: PreviousState) -> TrustHistory:
    """Return the history of the published prompt's data.

    If the state names no stored run, the last accepted one is trusted. If the store lacks its rows,
    the published exemplars and the rows that the state lists are. The history is empty if the
    config now reads other columns than that run did.
    """
    config, state, published = experiment.config, previous_state.state, previous_state.published
    if not published or list(published.spec.template.inputs) != config.task.inputs:
        return TrustHistory()
    workspace, rolled_back_versions = config.workspace_directory, state.rolled_back_versions
    stored_runs = [
        run
        for run in load_selection_runs(workspace, config.name)
        if run.version not in rolled_back_versions
    ]
    trusted_ids = set(state.trusted_run_ids)
    runs = [run for run in stored_runs if run.id in trusted_ids]
    runs = runs or [run for run in stored_runs if run.is_accepted][-1:]
    if runs and not _reads_same_columns(runs[-1], config):
        return TrustHistory()

    current_rows = experiment.dataset.examples
    compute_answer_key = experiment.template.answer_format.compute_key
    snapshots = []
    for run in _sample_by_age(runs):
        if stored_examples := load_run_examples(workspace, config.name, run):
            rows = [_restore_example(stored, config.task.inputs) for stored in stored_examples]
            rows = _drop_near_duplicates(rows, experiment)
            snapshot = match_rows(rows, current_rows, compute_answer_key)
            snapshots.append(replace(snapshot, version=run.version))
    if not snapshots:
        known_rows = [row for row in current_rows if state.examples.get(row.key) == row.id]
        if rows := [*published.spec.exemplars, *known_rows]:
            snapshots.append(match_rows(rows, current_rows, compute_answer_key))
    return TrustHistory([run.id for run in runs], snapshots)


def match_rows(
    trusted_rows: Iterable[Example],
    current_rows: Iterable[Example],
    compute_answer_key: AnswerKeyFunction,
) -> Snapshot:
    """Match rows by input key, and the rest by their words if that is unambiguous.

    The order of the rows, their punctuation and the spelling of their answers do not matter.
    """
    trusted_by_key = {row.key: row for row in trusted_rows}
    current_by_key = {row.key: row for row in sorted(current_rows, key=lambda row: row.key)}
    removed_by_words = _index_by_words(
        row for key, row in trusted_by_key.items() if key not in current_by_key
    )
    added_by_words = _index_by_words(
        row for key, row in current_by_key.items() if key not in trusted_by_key
    )
    renamed_rows = {
        added_by_words[words].key: row
        for words, row in removed_by_words.items()
        if words in added_by_words
    }
    matches, new_rows = [], []
    for key, row in current_by_key.items():
        if trusted := trusted_by_key.get(key) or renamed_rows.get(key):
            is_relabeled = compute_answer_key(row.answer) != compute_answer_key(trusted.answer)
            # The store does not record groups.
            trusted_by_key[trusted.key] = trusted = replace(trusted, group=row.group)
            matches.append(RowMatch(row, trusted, is_relabeled))
        else:
            new_rows.append(row)
    return Snapshot([trusted_by_key[key] for key in sorted(trusted_by_key)], matches, new_rows)


def exclude_batch(experiment: Experiment, snapshot: Snapshot, rows: Iterable[Row]) -> Iterator[Row]:
    """Yield `rows` without those that `snapshot` lacks, and with relabeled rows restored.

    Deleted rows stay deleted. A new row that the config names is kept.
    """
    compute_answer_key = experiment.template.answer_format.compute_key
    referenced_keys = set(experiment.dataset.references.values())
    trusted_by_key = {row.key: row for row in snapshot.trusted_rows}
    trusted_by_key |= {match.current.key: match.trusted for match in snapshot.matches}
    for row in rows:
        if not (trusted := trusted_by_key.get(row.key)):
            if row.key in referenced_keys:
                yield row
        elif not row.answer or compute_answer_key(row.answer) == compute_answer_key(trusted.answer):
            yield row
        else:
            values = (list(trusted.inputs.values()), trusted.rationale, trusted.columns)
            yield row._replace(
                key=trusted.key,
                answer=trusted.answer,
                has_rationale=bool(trusted.rationale),
                pickled_values=pickle.dumps(values),
            )


def _reads_same_columns(run: StoredRun, config: Config) -> bool:
    """Return whether the answers that `run` read are comparable with those that `config` reads."""
    task, data = run.config.get("task", {}), run.config.get("data", {})
    return bool(
        task.get("inputs") == config.task.inputs
        and task.get("answer") == config.task.answer
        and task.get("metric", config.task.metric) == config.task.metric
        and data.get("query") == config.data.query
    )


def _sample_by_age(runs: Sequence[StoredRun]) -> Iterator[StoredRun]:
    age = 1
    while age < len(runs):
        yield runs[-age]
        age *= SNAPSHOT_AGE_FACTOR
    yield from runs[:1]


def _restore_example(stored: StoredExample, input_names: Sequence[str]) -> Example:
    values = [get_field_text(stored.columns, name) for name in input_names]
    if "\n".join(values) != stored.text:
        values = stored.text.split("\n", len(input_names) - 1)
    inputs = dict(zip(input_names, values, strict=False))
    key = compute_input_key(values)
    return Example(
        stored.id, key, inputs, stored.answer, stored.rationale, stored.columns, stored.source
    )


def _drop_near_duplicates(rows: list[Example], experiment: Experiment) -> list[Example]:
    """Drop the copies that an earlier release stored, which would inflate the trusted agreement."""
    if NEAR_DUPLICATE_REASON not in experiment.dataset.dropped_counts:
        return rows
    current_keys = {row.key for row in experiment.dataset.examples}
    rows = sorted(rows, key=lambda row: (row.key not in current_keys, row.key))
    clusters = find_near_duplicate_clusters(
        [list(row.inputs.values()) for row in rows],
        [row.answer for row in rows],
        experiment.template.answer_format,
    )
    copy_indices = {index for cluster in clusters for index in cluster[1:]}
    return [
        row
        for index, row in enumerate(rows)
        if index not in copy_indices or row.key in current_keys
    ]


def _index_by_words(rows: Iterable[Example]) -> dict[str, Example]:
    """Index `rows` by their text without punctuation, omitting rows that share that text."""
    pairs = [("".join(tokenize_words(row.text)), row) for row in rows]
    counts = Counter(words for words, _ in pairs)
    return {words: row for words, row in pairs if counts[words] == 1}
