"""Adjustment of the stored row counts, so that an erasure is not mistaken for a truncated file."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from explora.core.example import Example
from explora.registry.state import RegistryState

_ROLES_BY_PRECEDENCE = ("test", "validation", "candidates", "train")
"""A row that several files contain is counted in the first of these."""


@dataclass(frozen=True)
class RowCountAdjuster:
    """Subtracts each erased row, once, from the count of the file that contained it."""

    config_name: str
    erased_rows: Sequence[Example]
    new_source_rows: Sequence[Example]
    """The rows in the data files of `config_name` that no earlier erasure covered. A state does
    not list those that are beyond `data.caps`."""

    def subtract_rows(self, config_name: str, state: RegistryState) -> RegistryState:
        """Return the `state` of `config_name`, which must still list the rows, with new counts."""
        listed_keys = _group_keys_by_role(
            (row for row in self.erased_rows if row.id == state.examples.get(row.key)), state
        )
        source_keys = _group_keys_by_role(self.new_source_rows, state)

        def reduce_count(role: str, row_count: int) -> int:
            if config_name == self.config_name:
                erased_count = len(listed_keys[role] | source_keys[role])
            else:  # Under other inputs, one row has two keys.
                erased_count = max(len(listed_keys[role]), len(source_keys[role]))
            return max(row_count - erased_count, 0)

        return state.with_updates(
            rows=reduce_count("train", state.rows),
            candidate_row_count=(
                state.candidate_row_count and reduce_count("candidates", state.candidate_row_count)
            ),
            other_files={
                role: reduce_count(role, count) for role, count in state.other_files.items()
            },
        )


def _group_keys_by_role(rows: Iterable[Example], state: RegistryState) -> dict[str, set[str]]:
    keys_by_role: dict[str, set[str]] = defaultdict(set)
    file_names_by_key = defaultdict(set)
    for row in rows:
        file_name = row.source.rpartition(", row ")[0].removesuffix(" (after data.query)")
        file_names_by_key[row.key].add(file_name)
    for key, file_names in file_names_by_key.items():
        roles = [
            role for role in _ROLES_BY_PRECEDENCE if file_names & set(state.sizes.get(role, ()))
        ]
        if roles:
            keys_by_role[roles[0]].add(key)
        elif not state.sizes:  # The state was rebuilt, or is from 0.1, and counts only `train`.
            keys_by_role["train"].add(key)
    return keys_by_role
