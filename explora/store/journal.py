"""A run's write-ahead log: responses are logged at once and flushed to the store periodically."""

import fcntl
import json
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from explora.store.parquet import Store, StoreRow
from explora.store.schema import TABLE_COLUMNS

INITIAL_FLUSH_INTERVAL_SECONDS = 30.0
MAX_FLUSH_INTERVAL_SECONDS = 900.0

_RowsByPartition = dict[tuple[str, str], list[StoreRow]]
"""Rows keyed by table and partition."""


class Journal:
    """Buffers one run's rows, and logs those that a crash must not lose.

    Each line of the log is the JSON array `[table, partition, rows]`. The run holds a lock on the
    file until it ends, so an unlocked journal belongs to a run that crashed.
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self.store = store
        recover_abandoned_journals(store)
        # Locked before the rename, or another run could recover it as abandoned.
        temporary_path = store.journal_directory / f"{run_id}.new"
        self._file = temporary_path.open("ab", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._path = temporary_path.rename(temporary_path.with_suffix(".jsonl"))
        self._pending_rows: _RowsByPartition = defaultdict(list)
        self._crash_line = b""
        self._flush_interval_seconds = INITIAL_FLUSH_INTERVAL_SECONDS
        self._last_flush_time = time.monotonic()

    def append_rows(self, table: str, rows: Iterable[StoreRow], partition: str = "") -> None:
        """Buffer `rows`, and flush if the flush interval, which then doubles, has elapsed."""
        if not (rows := list(rows)):
            return
        self._pending_rows[table, partition] += rows
        if table == "generations":  # every other table can be recomputed from this one
            self._append(_encode_line(table, partition, rows))
        if time.monotonic() - self._last_flush_time > self._flush_interval_seconds:
            self._flush_interval_seconds = min(
                2 * self._flush_interval_seconds, MAX_FLUSH_INTERVAL_SECONDS
            )
            self.flush()

    def set_crash_row(self, table: str, row: StoreRow) -> None:
        """Log a row that reaches the store only if this run crashes. Call it before any append."""
        self._crash_line = _encode_line(table, "", [row])
        self._append(self._crash_line)

    def flush(self) -> None:
        """Write the buffered rows to the store, and truncate the log to the crash row."""
        write_order = list(TABLE_COLUMNS)
        for key in sorted(self._pending_rows, key=lambda key: write_order.index(key[0])):
            table, partition = key
            self.store.append_rows(table, self._pending_rows[key], partition)
            del self._pending_rows[key]
        self._file.truncate(len(self._crash_line))
        self._last_flush_time = time.monotonic()

    def close(self, table: str = "runs", *last_rows: StoreRow) -> None:
        """Flush, with `last_rows` added to `table`, and delete the log."""
        with self._file:
            self._pending_rows[table, ""] += last_rows
            self.flush()
            self._path.unlink()

    def _append(self, line: bytes) -> None:
        while line:  # a write may be partial when the disk fills
            line = line[self._file.write(line) :]


def recover_abandoned_journals(store: Store) -> None:
    """Replay the journals of crashed runs into `store`, and delete them."""
    store.journal_directory.mkdir(exist_ok=True)
    for path in store.journal_directory.glob("*.jsonl"):
        _recover_if_unlocked(store, path)


def _recover_if_unlocked(store: Store, path: Path) -> None:
    with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if path.exists():  # another run may just have recovered it
            for (table, partition), rows in _read_rows(file).items():
                store.append_rows(table, rows, partition)
            path.unlink()


def _encode_line(table: str, partition: str, rows: list[StoreRow]) -> bytes:
    return json.dumps([table, partition, rows], default=datetime.isoformat).encode() + b"\n"


def _read_rows(file: BinaryIO) -> _RowsByPartition:
    rows_by_partition: _RowsByPartition = defaultdict(list)
    for line in file:
        with suppress(ValueError):  # the last line may be incomplete
            table, partition, rows = json.loads(line)
            rows_by_partition[table, partition] += [_parse_timestamps(row) for row in rows]
    return rows_by_partition


def _parse_timestamps(row: StoreRow) -> StoreRow:
    return {
        column: datetime.fromisoformat(value) if column.endswith("_at") and value else value
        for column, value in row.items()
    }
