"""What every per-query selector shares: locating the rows to exclude, and top-k selection.

A selector scores all its rows for a query, sets the scores of excluded rows to `EXCLUDED_SCORE`,
and takes the top k of the rest.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from explora.core.example import Example, Exemplars, Inputs

EXCLUDED_SCORE = -np.inf

IndexArray = NDArray[np.intp]


def format_query_text(query: Inputs) -> str:
    """Return the text of `query` that is embedded and compared with each `Example.text`."""
    return "\n".join(query.values())


def select_top_k(
    scores: NDArray[np.float32], count: int, candidate_indices: IndexArray | None = None
) -> list[int]:
    """Return the indices of the `count` highest scores, highest first, in linear time.

    Ties go to the earlier candidate. Excluded rows are never returned, so the result may be
    shorter than `count`. If `candidate_indices` is given, only those rows are considered.
    """
    if count <= 0:
        return []
    if candidate_indices is not None:
        scores = scores[candidate_indices]
    threshold = np.partition(scores, -count)[-count] if len(scores) > count else EXCLUDED_SCORE
    shortlist = np.flatnonzero((scores >= threshold) & np.isfinite(scores))
    best = shortlist[np.argsort(-scores[shortlist], kind="stable")[:count]]
    return list((best if candidate_indices is None else candidate_indices[best]).tolist())


def group_indices(labels: Iterable[str]) -> dict[str, IndexArray]:
    """Return the ascending indices at which each distinct label occurs."""
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_label[label].append(index)
    return {label: np.array(indices, np.intp) for label, indices in indices_by_label.items()}


class RowLocator:
    """Finds the indices of a selector's rows by input key or by group."""

    def __init__(self, rows: Exemplars) -> None:
        self._rows = rows
        self.index_by_key = {row.key: index for index, row in enumerate(rows)}

    def find_rows(self, examples: Iterable[Example]) -> list[int]:
        """Return the indices of the rows that have the input key of one of `examples`."""
        keys = (example.key for example in examples)
        return [self.index_by_key[key] for key in keys if key in self.index_by_key]

    def find_leaking_rows(self, query_example: Example) -> list[int]:
        """Return the index of the query's own row and those of its group.

        These rows reveal the query's answer, so an evaluation must not select them.
        """
        indices = self.find_rows([query_example])
        if query_example.group and query_example.group in self._indices_by_group:
            indices += self._indices_by_group[query_example.group].tolist()
        return indices

    @cached_property
    def _indices_by_group(self) -> dict[str, IndexArray]:
        return group_indices(row.group for row in self._rows)
