"""What the plots share: axes, and a solution's answers at points that need not be on its lattice."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D

from jaxdrift._core.problem import Problem
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.functions import jit_with_functions

POTENTIAL = r"potential $\varphi$"


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Importing it picks a back end, which a caller with axes has done already.

    return pyplot.subplots(layout="constrained")[1]


def styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The user's style over the defaults. Matplotlib refuses a property given under two names, such as `lw`."""
    return defaults | normalize_kwargs(style, Line2D)


def check_plottable(problem: Problem) -> None:
    if problem.is_symmetric:
        raise ValueError("a game of many classes or experts cannot be plotted; plot a sweep, or what you query")
    if problem.dimension > 2:
        raise ValueError(f"only d = 1 and 2 can be plotted, not d={problem.dimension}")


def time_label(problem: Problem) -> str:
    return "round" if problem.rounds else r"time $\tau$"


def label_plane(ax: Axes) -> Axes:
    ax.set(xlabel="position $s_1$", ylabel="position $s_2$", aspect="equal")
    return ax


def region_lines(solution: Solution, count: int) -> list[np.ndarray]:
    """For each axis of space, evenly spaced coordinates across the solution's region."""
    check_plottable(solution._solved.problem)
    low, high = np.asarray(solution._solved.extent())
    if not (high > low).all():
        raise ValueError("the solution covers only its start; solve with a region above 0 to plot it")
    return list(np.linspace(low, high, count).T)


@functools.partial(jit_with_functions, static_argnums=1)
def near(solution: Solution, question: str, points: Float[Array, "*points d"], time: ArrayLike) -> Array:
    """The answers at the nearest points that have any, and NaN outside the region."""
    time = jnp.broadcast_to(time, points.shape[:-1])
    nearest = jax.vmap(solution._solved.nearest)(points.reshape(-1, points.shape[-1]), time.ravel())
    return getattr(solution, question)(solution._as_points(nearest.reshape(points.shape)), time)


def shade(ax: Axes, x: np.ndarray, y: np.ndarray, values: npt.ArrayLike, label: str = POTENTIAL, **style: Any) -> None:
    mesh = ax.pcolormesh(x, y, values, **styled(style, shading="nearest", rasterized=True))
    ax.figure.colorbar(mesh, ax=ax, label=label)
