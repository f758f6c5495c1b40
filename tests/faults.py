"""In-process crash injection: from a chosen write onward, nothing reaches the disk."""

import itertools
from contextlib import contextmanager
from pathlib import Path

import pytest

from explora.store.journal import Journal


class SimulatedCrash(Exception):
    """Raised by every write from the injected crash onward."""


@contextmanager
def crash_at_write(write_index):
    """Let `write_index` atomic renames succeed, then fail every rename, unlink and journal append.

    Temporary files are left behind, as they would be after a real crash.
    """
    write_counter = itertools.count()
    has_crashed = False

    def wrap_write(original, *, is_counted):
        def write_or_crash(*args, **kwargs):
            nonlocal has_crashed
            if has_crashed or (is_counted and next(write_counter) >= write_index):
                has_crashed = True
                raise SimulatedCrash
            return original(*args, **kwargs)

        return write_or_crash

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Path, "replace", wrap_write(Path.replace, is_counted=True))
        monkeypatch.setattr(Path, "unlink", wrap_write(Path.unlink, is_counted=False))
        monkeypatch.setattr(Journal, "_append", wrap_write(Journal._append, is_counted=False))
        yield
