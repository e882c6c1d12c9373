"""A progress bar on standard error that stays out of the way of short jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 2.0


def _start(title: str, total: int, forced: bool) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    bar = Progress(
        title,
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.description}",
        console=console,
        transient=not forced,
        redirect_stdout=False,
        disable=not (forced or console.is_terminal or console.is_jupyter),
    )
    bar.add_task("", total=total)
    bar.start()
    return bar


@contextmanager
def progress_bar(title: str, total: int, show: bool | None) -> Iterator[Callable[[int, str], None]]:
    """Yield `update(done, note)`. With `show=None`, only a long job at a terminal has a bar."""
    due = monotonic() + (0 if show else QUIET_SECONDS)
    bar: Progress | None = None

    def update(done: int, note: str) -> None:
        nonlocal bar
        if (show is None or show) and monotonic() >= due:
            bar = bar or _start(title, total, bool(show))
            bar.update(bar.task_ids[0], completed=done, description=note)

    try:
        yield update
    finally:
        if bar is not None and not bar.disable:
            bar.stop()
