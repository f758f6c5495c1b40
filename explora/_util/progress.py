"""Progress output on standard error: bars in a terminal, plain lines in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_status(line: str) -> None:
    """Print `line` verbatim to standard error, above any active progress bar."""
    _console.print(line)


@contextmanager
def show_progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar of `total` steps, and yield a function that advances it by a step count.

    The bar is hidden if `total` is 0 or standard error is not a terminal.
    """
    columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    is_hidden = not (_console.is_terminal and total)
    with Progress(*columns, console=_console, transient=True, disable=is_hidden) as progress:
        task_id = progress.add_task(title, total=total)
        yield lambda step_count: progress.advance(task_id, step_count)
