"""Plots of a solution, and of the sheep over its potential."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from jaxdrift._core.density import Density
from jaxdrift._core.problem import Problem
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Numbers
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift._studies.rounds import Play
from jaxdrift.plot._results import axes_or_new, shade, styled

_POTENTIAL = r"potential $\varphi$"
_MOST_CURVES = 6
_STOP_COLOUR, _INK = "#e6a157", "tab:red"
_BACKDROP: dict[str, Any] = {"cmap": "Blues", "alpha": 0.75}
# The shares of the sheep that the outlines of a density hold, and their lines.
_OUTLINES = {0.5: "solid", 0.9: "dashed", 0.99: "dotted"}


def potential(solution: Solution, times: Numbers | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The potential: for d = 1 a curve for each of `times`, by default the kept ones; for d = 2 a map at one time.

    A discrete game's curves are steps. `style` goes to matplotlib's `plot` or `pcolormesh`.
    """
    if solution._dimension == 1:
        return _curves(solution, "potential", _POTENTIAL, times, ax, style)
    return _label_plane(shade(ax, *_on_plane(solution, "potential", times, 161), _POTENTIAL, **style))


def weights(solution: Solution, times: Numbers | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The shepherd's weights: for d = 1 a curve for each of `times`; for d = 2 arrows at one time.

    `style` goes to matplotlib's `plot` or `quiver`.
    """
    if solution._dimension == 1:
        return _curves(solution, "weights", "weight $w^*$", times, ax, style)
    x, y, arrows = _on_plane(solution, "weights", times, 21)
    longest = np.nanmax(np.linalg.norm(arrows, axis=-1)) or 1
    ax = axes_or_new(ax)
    ax.quiver(x, y, *np.moveaxis(arrows, -1, 0), **styled(style, scale=18 * longest, pivot="middle"))
    return _label_plane(ax)


def stopping(solution: Solution, time: float | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The region where the adversary stops: for d = 1 over the kept times, and for d = 2 at one `time`.

    Solve with `times="all"` to see all of it. `style` goes to matplotlib's `pcolormesh`.
    """
    if not (problem := solution._solved.problem).adversary_stops:
        raise ValueError("only a game with stopping='adversary' has a region where it stops")
    if solution._dimension == 1:
        times = solution._solved.spread_of_times(101) if time is None else _checked(solution, "stops", time)
        x, y = np.meshgrid(times[times < problem.in_own_time(problem.deadline)], *_region_lines(solution, 301))
        stops = np.asarray(_near(solution, "stops", y[..., None], x))
    else:
        x, y, stops = _on_plane(solution, "stops", time, 161)
    colours = ListedColormap(["white", _STOP_COLOUR])
    ax = axes_or_new(ax)
    ax.pcolormesh(x, y, stops, **styled(style, shading="nearest", rasterized=True, cmap=colours, vmin=0, vmax=1))
    ax.legend(handles=[Patch(color=_STOP_COLOUR, label="the adversary stops")], loc="upper right")
    return _label_time(ax, problem.rounds) if solution._dimension == 1 else _label_plane(ax)


def trajectories(
    play: Play, solution: Solution | None = None, *, sheep: int = 30, ax: Axes | None = None, **style: Any
) -> Axes:
    """The paths of the first few `sheep`, over the potential if a `solution` is given.

    For d = 1 the solution needs `times="all"`. For d = 2 its potential is shown at its last kept time.
    """
    if play.trajectories is None:
        raise ValueError("this play kept no paths; pass trajectories=True to play")
    paths, style = np.asarray(play.trajectories[:, :sheep]), styled(style, color=_INK, linewidth=0.7, alpha=0.7)
    if paths.ndim == 3 and paths.shape[-1] > 2:
        raise ValueError(f"only d = 1 and 2 can be plotted, not d={paths.shape[-1]}")
    ax = _backdrop(solution, ax)
    if paths.ndim == 2:
        ax.plot(paths, **style)
        return _label_time(ax, len(paths))
    ax.plot(paths[..., 0], paths[..., 1], **style)
    ax.scatter(paths[-1, :, 0], paths[-1, :, 1], s=12, color="black", zorder=3)
    return _label_plane(ax)


def density(density: Density, solution: Solution | None = None, *, ax: Axes | None = None) -> Axes:
    """Outlines that hold 50%, 90% and 99% of the sheep, over the potential if a `solution` is given.

    For d = 1 they are quantiles through time, and both arguments need `times="all"`. For d = 2 they are the densest
    places at the end.
    """
    check_plottable(problem := density._flow.problem)
    ax = _backdrop(solution, ax)
    if problem.dimension == 1:
        times = density.times[np.unique(np.linspace(0, len(density.times) - 1, 51).round().astype(int))]
        bands = np.array([_central_bands(*map(np.asarray, density.on_grid(time))) for time in times])
        for index, line in enumerate(_OUTLINES.values()):
            ax.plot(times, bands[:, index], color=_INK, linestyle=line)
        _label_time(ax, problem.rounds)
    else:
        nodes, values = map(np.asarray, density.on_grid())
        ranked = np.sort(values, None)[::-1]
        for share, line in _OUTLINES.items():
            level = ranked[np.searchsorted(np.cumsum(ranked) / ranked.sum(), share)]
            ax.contour(nodes[..., 0], nodes[..., 1], values, [level], colors=_INK, linestyles=line)
        shown = nodes[values >= level / 10]
        if solution is None:
            ax.set(xlim=(shown[:, 0].min(), shown[:, 0].max()), ylim=(shown[:, 1].min(), shown[:, 1].max()))
        _label_plane(ax)
    for share, line in _OUTLINES.items():
        ax.plot([], [], color=_INK, linestyle=line, label=f"{share:.0%} of the sheep")
    ax.legend(loc="upper left")
    return ax


def _central_bands(nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
    below = (np.cumsum(values) - values / 2) / values.sum()
    held = values > 0
    return np.interp(0.5 + np.outer(list(_OUTLINES), [-0.5, 0.5]), below[held], nodes[held])


def _backdrop(solution: Solution | None, ax: Axes | None) -> Axes:
    ax = axes_or_new(ax)
    if solution is None:
        return ax
    if solution._dimension > 1:
        potential(solution, solution.times[-1], ax=ax, **_BACKDROP)
    else:
        times, positions = np.meshgrid(solution._solved.spread_of_times(201), *_region_lines(solution, 301))
        shade(ax, times, positions, _near(solution, "potential", positions[..., None], times), _POTENTIAL, **_BACKDROP)
    ax.autoscale_view()
    ax.autoscale(False)
    return ax


def check_plottable(problem: Problem) -> None:
    if problem.is_symmetric:
        raise ValueError("a game of many classes or experts cannot be plotted; plot a sweep, or what you query")
    if problem.dimension > 2:
        raise ValueError(f"only d = 1 and 2 can be plotted, not d={problem.dimension}")


def _label_time(ax: Axes, rounds: int | None) -> Axes:
    ax.set(xlabel="round" if rounds else r"time $\tau$", ylabel="position $s$")
    return ax


def _label_plane(ax: Axes) -> Axes:
    ax.set(xlabel="position $s_1$", ylabel="position $s_2$", aspect="equal")
    return ax


def _region_lines(solution: Solution, count: int) -> list[np.ndarray]:
    """For each axis of space, evenly spaced coordinates across the solution's region."""
    check_plottable(solution._solved.problem)
    low, high = np.asarray(solution._solved.extent())
    if not (high > low).all():
        raise ValueError("the solution covers only its start; solve with a region above 0 to plot it")
    return list(np.linspace(low, high, count).T)


@functools.partial(jit_with_functions, static_argnums=1)
def _near(solution: Solution, question: str, points: Float[Array, "*points d"], time: ArrayLike) -> Array:
    """The answers at the nearest points that have any, and NaN outside the region."""
    time = jnp.broadcast_to(time, points.shape[:-1])
    nearest = jax.vmap(solution._solved.nearest)(points.reshape(-1, points.shape[-1]), time.ravel())
    return getattr(solution, question)(solution._as_points(nearest.reshape(points.shape)), time)


def _checked(solution: Solution, question: str, times: Numbers) -> np.ndarray:
    """The times as an array. One that the solution cannot answer for raises, as in a query."""
    times = np.atleast_1d(np.asarray(times, float))
    for time in times:
        getattr(solution, question)(
            solution._as_points(solution._solved.nearest(solution._solved.problem.origin, time)), time
        )
    return times


def _on_plane(
    solution: Solution, question: str, time: Numbers | None, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both coordinates of a square of this many points to a side across the region, and the answers there."""
    x, y = np.meshgrid(*_region_lines(solution, count))
    if np.asarray(time).size != 1:
        raise ValueError(f"a plot in d=2 shows one time, not {time!r}")
    (time,) = _checked(solution, question, 0 if time is None else time)
    return x, y, np.asarray(_near(solution, question, np.stack([x, y], -1), time))


def _curves(
    solution: Solution, question: str, label: str, times: Numbers | None, ax: Axes | None, style: dict[str, Any]
) -> Axes:
    problem, (positions,) = solution._solved.problem, _region_lines(solution, 1201)
    if times is None:
        times = solution._solved.spread_of_times(_MOST_CURVES)
        if problem.rounds and question == "weights":
            times = times[times < problem.rounds]
    ax = axes_or_new(ax)
    for time in _checked(solution, question, times):
        name = f"round {time:g}" if problem.rounds else rf"$\tau$ = {time:g}"
        ax.plot(positions, _near(solution, question, positions[:, None], time), **styled(style, label=name))
    ax.set(xlabel="position $s$", ylabel=label)
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax
