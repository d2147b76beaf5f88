"""A progress bar."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from rich.progress import Progress

_LONG_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(label: str, total: int | None, show: bool | None) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar on standard error. If `show` is None, it appears once the work proves long."""
    began, done, bar = time.monotonic(), 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is None and (show or (show is None and time.monotonic() - began > _LONG_SECONDS)):
            bar = _started_bar(label, total, began)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        advance(0)
        yield advance
    finally:
        if bar is not None:
            bar.stop()


def wait_for(result: jax.Array) -> None:
    """Show the time that has passed until a compiled program ends. It cannot say how far it is, since a call to the
    host from inside a loop would stall a GPU, and keep the program out of the compilation cache."""
    with progress_bar("Solving", None, None) as advance:
        while not result.is_ready():  # type: ignore[attr-defined]
            time.sleep(0.01)
            advance(0)


def _started_bar(label: str, total: int | None, began: float) -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    # In a notebook without ipywidgets, rich would print a warning in place of the bar.
    console = Console(stderr=True, force_jupyter=None if importlib.util.find_spec("ipywidgets") else False)
    bar = Progress(*columns, console=console, redirect_stdout=False, get_time=time.monotonic)
    bar.add_task(label, total=total)
    bar.tasks[0].start_time = began
    bar.start()
    return bar
