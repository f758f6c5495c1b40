"""Keep near-duplicates from helping each other, in the splits and in a file that is evaluated."""

import pickle
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from explora.core.example import Example, Exemplars
from explora.dataset.loading import RowCleaner
from explora.dataset.near_duplicates import find_connected_components, find_near_duplicate_clusters
from explora.dataset.rows import Row
from explora.parsing import AnswerFormat

NEAR_DUPLICATE_REASON = "near-duplicates"


def drop_near_duplicates(
    files: Sequence[dict[str, Row]],
    cleaner: RowCleaner,
    required_keys: Collection[str],
    priority_by_key: Mapping[str, int],
) -> None:
    """Remove from `files`, in place, all but one row of each cluster of near-duplicates.

    A cluster keeps all of its `required_keys`. If it has none, it keeps the row with the highest
    priority (0 by default), and of those the earliest, so that an appended copy displaces no row.
    """
    entries = [(rows, row) for rows in files for row in rows.values()]
    clusters = find_near_duplicate_clusters(
        [pickle.loads(row.pickled_values)[0] for _, row in entries],
        [row.answer for _, row in entries],
        cleaner.answer_format,
    )
    file_indices = {id(rows): index for index, rows in enumerate(files)}

    def rank_entry(index: int) -> tuple[int, int, bool, str, int]:
        rows, row = entries[index]
        priority = priority_by_key.get(row.key, 0)
        return (
            -priority,
            file_indices[id(rows)],
            not row.has_rationale,
            row.file_name,
            row.row_number,
        )

    for cluster in clusters:
        kept_indices = {index for index in cluster if entries[index][1].key in required_keys}
        for index in sorted(set(cluster) - (kept_indices or {min(cluster, key=rank_entry)})):
            rows, row = entries[index]
            cleaner.record_dropped_row(NEAR_DUPLICATE_REASON, rows.pop(row.key))


class ExampleClusters:
    """The dependent examples among evaluated `rows` and the `exemplars` that may be shown to them.

    `groups_by_key` has the group of each row, and of each exemplar with a near-duplicate. Groups of
    `data.group` that near-duplicates connect become one.
    """

    def __init__(
        self, rows: Sequence[Example], exemplars: Sequence[Example], answer_format: AnswerFormat
    ) -> None:
        examples = list({example.key: example for example in (*exemplars, *rows)}.values())
        index_clusters = find_near_duplicate_clusters(
            [list(example.inputs.values()) for example in examples],
            [example.answer for example in examples],
            answer_format,
        )
        self._clusters = [[examples[index] for index in indices] for indices in index_clusters]
        edges = [
            (cluster[0].cluster_id, row.cluster_id) for cluster in self._clusters for row in cluster
        ]
        merged_ids = {
            cluster_id: component[0]
            for component in find_connected_components(edges)
            for cluster_id in component
        }
        self.groups_by_key = {row.key: merged_ids.get(row.group, row.group) for row in rows}
        for cluster in self._clusters:
            self.groups_by_key |= {row.key: merged_ids[row.cluster_id] for row in cluster}

    def assign_groups(self, examples: Sequence[Example]) -> Exemplars:
        """Return `examples` with their groups."""
        return tuple(replace(row, group=self.groups_by_key.get(row.key, "")) for row in examples)

    def pair_near_duplicates(self, original_keys: Collection[str]) -> Iterator[tuple[str, str]]:
        """Yield (original key, key) for the near-duplicates of `original_keys` outside it."""
        for cluster in self._clusters:
            if original := next((row for row in cluster if row.key in original_keys), None):
                yield from (
                    (original.key, row.key) for row in cluster if row.key not in original_keys
                )
