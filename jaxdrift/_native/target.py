"""What a solver asks of the kernels, and the small games on which they are compared with JAX."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._native.library import Launch

PERIODS = 3


class Target(NamedTuple):
    """The native back end for one family of time loops.

    Attributes:
        case_of: Takes a kernel's name, a width in cells and a number of steps to a game of about that size.
        is_required: Whether to raise an error where there is no kernel, and not to fall back on JAX.
        reversible: Whether checkpoints are kept for the adjoint. If not, the caller must refuse reverse mode.
        launch: A launch to use as it is. Without one, it is chosen when the program is compiled.
    """

    case_of: Callable[[str, int, int], "Case"] | None = None
    is_required: bool = False
    reversible: bool = True
    launch: Launch | None = None


class Case(NamedTuple):
    """A game for one kernel. It keeps several snapshots, and its δ changes on the way.

    `loop(target, losses, rules)` gives the snapshots, from losses of the shape `window`. `rules` takes a δ below 0.2
    for each of the `PERIODS`.
    """

    loop: Callable[[Target | None, Array, eqx.Module], Float[Array, " snapshots"]]
    window: tuple[int, ...]
    rules: Callable[[Float[Array, " periods"]], eqx.Module]


def dimension_of(kernel: str) -> int:
    return 1 if "line" in kernel else 2


def norm_of(kernel: str) -> float | None:
    """The p of a kernel in the plane, which ends its name. On a line one kernel serves every norm."""
    return None if dimension_of(kernel) == 1 else 2.0 if kernel.endswith("terms") else float(kernel.split()[-1])


def waves_on(shape: tuple[int, ...], count: int) -> Float[np.ndarray, "count *cells"]:
    """This many tables for the cells, between 0 and 1."""
    cells = np.indices(shape)
    return np.array(
        [0.5 + 0.5 * np.sin(np.tensordot(0.3 / (1 + k + np.arange(len(shape))), cells, 1) + k) for k in range(count)]
    )
