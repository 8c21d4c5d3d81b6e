"""Progress bars for long-running loops."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def iter_with_progress[T](steps: Iterable[T], description: str) -> Iterable[T]:
    """Iterate over `steps`, with a progress bar if standard error is a terminal. Calls may be nested.

    Args:
        steps: The items to yield.
        description: The text before the bar.
    """
    return _iter_with_bar(steps, description) if sys.stderr.isatty() else steps


def _iter_with_bar[T](steps: Iterable[T], description: str) -> Iterator[T]:
    display = _get_progress_display()
    task_id = display.add_task(description, total=None)
    display.start()
    try:
        yield from display.track(steps, task_id=task_id)
    finally:
        display.remove_task(task_id)
        if not display.tasks:
            display.stop()


@cache
def _get_progress_display() -> Progress:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        # Otherwise, standard output that is redirected to a file or a pipe would go to the terminal.
        redirect_stdout=False,
    )
