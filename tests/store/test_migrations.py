"""Migrations run once, and a kill at any point leaves a workspace that the next run completes."""

import itertools
from pathlib import Path

import pytest

from explora.store.migrations import MIGRATIONS, apply_migrations
from explora.store.parquet import Store

HASH = "0123456789abcdef" * 2
OBSOLETE_FILES = {f"cache/{task_name}-{HASH}" for task_name in ("load", "cluster", "pool")}
# A current task result, a config whose name resembles a result, and a user's own file.
KEPT_FILES = {
    f"cache/colours/load-{HASH}",
    f"cache/load-{'f' * 32}/load-{HASH}",
    "cache/load-notes",
}


class SimulatedKill(BaseException):
    pass


def create_workspace(directory):
    for name in OBSOLETE_FILES | KEPT_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("person@example.com")
    return directory


def list_cache_files(workspace):
    paths = filter(Path.is_file, (workspace / "cache").rglob("*"))
    return {str(path.relative_to(workspace)) for path in paths}


def read_applied_names(workspace):
    path = workspace / "store" / "MIGRATIONS"
    return path.read_text().split() if path.exists() else []


def migrate_until_killed(workspace, allowed_operation_count):
    """Return whether the migrations completed within that many deletions and renames."""
    operation_indices = itertools.count()

    def add_kill_switch(operation):
        def run_operation(*arguments, **options):
            if next(operation_indices) >= allowed_operation_count:
                raise SimulatedKill
            return operation(*arguments, **options)

        return run_operation

    with pytest.MonkeyPatch.context() as patch:
        for name in ("unlink", "replace"):
            patch.setattr(Path, name, add_kill_switch(getattr(Path, name)))
        try:
            apply_migrations(workspace)
        except SimulatedKill:
            return False
    return True


def test_opening_a_store_deletes_only_the_shared_task_cache(tmp_path):
    assert Store(create_workspace(tmp_path)).initialize_storage() == []
    assert list_cache_files(tmp_path) == KEPT_FILES
    assert read_applied_names(tmp_path) == ["0001_delete_shared_task_cache"]
    assert (tmp_path / "store" / "FORMAT").read_text() == "1\n"


def test_a_kill_at_any_operation_is_completed_by_the_next_run(tmp_path):
    for operation_count in itertools.count():
        workspace = create_workspace(tmp_path / str(operation_count))
        is_complete = migrate_until_killed(workspace, operation_count)
        if read_applied_names(workspace):
            assert list_cache_files(workspace) == KEPT_FILES
        apply_migrations(workspace)
        assert list_cache_files(workspace) == KEPT_FILES
        assert read_applied_names(workspace) == list(MIGRATIONS)
        if is_complete:
            break
    assert operation_count > len(OBSOLETE_FILES)


def test_a_recorded_migration_is_not_repeated(tmp_path):
    apply_migrations(create_workspace(tmp_path))
    assert migrate_until_killed(create_workspace(tmp_path), allowed_operation_count=0)


@pytest.mark.parametrize("content", [b"", b"0001_del", b"\xff\x00"])
def test_a_corrupt_log_repeats_the_migration(tmp_path, content):
    apply_migrations(tmp_path)
    (tmp_path / "store" / "MIGRATIONS").write_bytes(content)
    apply_migrations(create_workspace(tmp_path))
    assert list_cache_files(tmp_path) == KEPT_FILES
    assert set(MIGRATIONS) <= set(read_applied_names(tmp_path))
