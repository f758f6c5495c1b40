"""Detection and quarantine of truncated Parquet files in the store."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from explora.core.errors import InputError

_PARQUET_MAGIC = b"PAR1"
_MIN_PARQUET_BYTES = 12


def find_truncated_files(workspace: Path) -> Iterator[Path]:
    """Yield the store's Parquet files that do not end with the format's magic bytes."""
    for path in (workspace / "store").rglob("*.parquet"):
        with suppress(FileNotFoundError), path.open("rb") as file:  # another run may have moved it
            size = os.fstat(file.fileno()).st_size
            if size < _MIN_PARQUET_BYTES or os.pread(file.fileno(), 4, size - 4) != _PARQUET_MAGIC:
                yield path


def quarantine_truncated_files(workspace: Path) -> list[str]:
    """Move truncated files to `damaged/`, and return a notice for the user about each.

    Files that can be recreated (embeddings and empty tables) are deleted without a notice.
    """
    notices = []
    for path in list(find_truncated_files(workspace)):
        relative_path = path.relative_to(workspace / "store")
        table = relative_path.parts[0]
        if path.name == "empty.parquet" or table == "embeddings":
            path.unlink(missing_ok=True)
            continue
        quarantine_path = workspace / "damaged" / relative_path
        quarantine_path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            path.rename(quarantine_path)
        consequence = "paid for again" if table == "generations" else "missing from queries"
        notices.append(
            f"{path} is truncated and was moved to {quarantine_path}. Its rows will be "
            f"{consequence}, unless you restore it from a backup"
        )
    return notices


def build_corruption_error(path: Path) -> InputError:
    """Return the error that names an unreadable Parquet file and the remedies."""
    return InputError(
        f"{path} is damaged; restore it from a backup, or delete it and lose only its rows "
        "(explora select continues without a file that is only truncated)"
    )
