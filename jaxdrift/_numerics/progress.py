"""A progress bar."""

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterator

_LONG_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar on standard error. If `show` is None, it appears once the work proves long."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    # In a notebook without ipywidgets, rich would print a warning in place of the bar.
    console = Console(stderr=True, force_jupyter=None if importlib.util.find_spec("ipywidgets") else False)
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task, began = bar.add_task(label, total=total), time.monotonic()

    def advance(count: int) -> None:
        bar.advance(task, count)
        if show or (show is None and time.monotonic() - began > _LONG_SECONDS):
            bar.start()

    try:
        advance(0)
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
