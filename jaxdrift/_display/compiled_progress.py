"""Progress from within a compiled loop."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._display.progress import progress_bar

# Work that takes several seconds, in look-ups of a neighbour.
LONG_WORK = 3e9

Report = Callable[[Int[Array, ""]], None]


def reporter(work: Float[np.ndarray, " steps"], show: bool) -> Report:
    """A function to call with the number of each step as it begins."""
    percents, bar, shown = (100 * np.cumsum(work) / work.sum()).round().astype(int), contextlib.ExitStack(), [0]
    advance: list[Callable[[int], None]] = []

    def report(step: np.ndarray) -> None:
        if step >= len(percents):
            return
        if not advance and step == 0:
            advance.append(bar.enter_context(progress_bar("Solving, in percent", 100, None)))
        if advance and percents[step] > shown[0]:
            advance[0](int(percents[step]) - shown[0])
            shown[0] = int(percents[step])
        if step == len(percents) - 1:
            bar.close()
            advance.clear()
            shown[0] = 0

    return (lambda step: jax.debug.callback(report, step)) if show else lambda step: None
