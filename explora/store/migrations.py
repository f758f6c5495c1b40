"""Ordered, named migrations that bring a workspace from an earlier release up to date.

A migration must be idempotent, change each file atomically, and tolerate a concurrent run of
itself. Its name is added to `store/MIGRATIONS` only after it completes, so the next run repeats
a migration that was killed.
"""

from collections.abc import Callable
from pathlib import Path

from explora._util.files import write_atomically


def delete_shared_task_cache(workspace: Path) -> None:
    """Delete the task results that version 0.1 kept directly in `cache/`.

    They contain every column of the training file, including those that the task does not use.
    Later releases cache results in `cache/<config name>/` and never read these.
    """
    for task_name in ("load", "cluster", "pool"):
        for path in (workspace / "cache").glob(f"{task_name}-{'[0-9a-f]' * 32}"):
            if path.is_file():
                path.unlink(missing_ok=True)


MIGRATIONS: dict[str, Callable[[Path], None]] = {
    "0001_delete_shared_task_cache": delete_shared_task_cache,
}
"""The migrations in order of application. The names are persisted and must never change."""


def apply_migrations(workspace: Path) -> None:
    """Apply each migration that the `store/MIGRATIONS` file of `workspace` does not list."""
    log_path = workspace / "store" / "MIGRATIONS"
    applied_names = log_path.read_text("utf-8", "replace").split() if log_path.exists() else []
    for name, migrate in MIGRATIONS.items():
        if name in applied_names:
            continue
        migrate(workspace)
        applied_names.append(name)
        with write_atomically(log_path, workspace / "journal") as temporary_path:
            temporary_path.write_text("\n".join(applied_names) + "\n", "utf-8")
