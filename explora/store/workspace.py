"""Workspace-wide state for erasure: the lock that excludes runs, and the erased rows' hashes."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from explora._util.files import write_json
from explora._util.progress import print_status
from explora.core.errors import InputError
from explora.core.tombstones import ErasedRows, InputSignature


@contextmanager
def lock_workspace(workspace: Path, exclusive: bool = False) -> Iterator[None]:
    """Hold the workspace's lock, waiting for it if necessary.

    Any number of runs may share the lock. An erasure needs it `exclusive`.
    """
    journal_directory = workspace / "journal"
    journal_directory.mkdir(parents=True, exist_ok=True)
    lock_mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    with (journal_directory / ".lock").open("a+b") as lock_file:
        try:
            fcntl.flock(lock_file, lock_mode | fcntl.LOCK_NB)
        except BlockingIOError:
            lock_holder = "the runs" if exclusive else "an erasure"
            print_status(f"Waiting for {lock_holder} in {workspace} to end")
            fcntl.flock(lock_file, lock_mode)
        yield


class Tombstone(BaseModel):
    """The record of an erased row. It contains none of the row's text."""

    ids: list[str]
    """The example ids of every version of the row."""
    finished: bool = False
    """False until the erasure completes, so that a killed one is resumed."""
    inputs: list[InputSignature] | None = None
    """The signatures of the row's inputs; see `ErasedRows.signatures_by_key`."""


_TOMBSTONES_ADAPTER = TypeAdapter(dict[str, Tombstone])


class TombstoneFile:
    """A workspace's `erased.json`, which maps each erased row's input key to its tombstone."""

    def __init__(self, workspace: Path) -> None:
        self.path = workspace / "erased.json"

    def read_entries(self) -> dict[str, Tombstone]:
        """Return the tombstones by input key. Raise `InputError` if the file is corrupt."""
        if not self.path.exists():
            return {}
        try:
            return _TOMBSTONES_ADAPTER.validate_json(self.path.read_bytes())
        except ValidationError:
            raise InputError(
                f"{self.path} is damaged, so erased rows could come back; restore it, or remove "
                "those rows from the data files and delete it"
            ) from None

    def read_keys(self) -> frozenset[str]:
        """Return the input keys of the erased rows."""
        return frozenset(self.read_entries())

    def read_erased_rows(self) -> ErasedRows:
        """Return the matcher of the erased rows and their duplicates."""
        entries = self.read_entries()
        return ErasedRows({key: entries[key].inputs for key in sorted(entries)})

    def add_entries(self, tombstones_by_key: dict[str, Tombstone]) -> None:
        """Add or replace tombstones in one atomic write."""
        entries = self.read_entries() | tombstones_by_key
        write_json(self.path, _TOMBSTONES_ADAPTER.dump_python(entries, exclude_none=True))
