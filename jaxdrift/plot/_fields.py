"""Plots of a solution."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Numbers
from jaxdrift.plot._canvas import POTENTIAL, axes_or_new, label_plane, near, region_lines, shade, styled, time_label

_MOST_CURVES = 6
_STOP_COLOUR = "#e6a157"


def potential(solution: Solution, times: Numbers | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The potential: for d = 1 a curve for each of `times`, by default the kept ones; for d = 2 a map at one time.

    A discrete game's curves are steps. `style` goes to matplotlib's `plot` or `pcolormesh`.
    """
    if solution._dimension == 1:
        return _curves(solution, "potential", POTENTIAL, times, ax, style)
    x, y = np.meshgrid(*region_lines(solution, 161))
    values = near(solution, "potential", np.stack([x, y], -1), _one_time(solution, "potential", times))
    shade(ax := axes_or_new(ax), x, y, values, **style)
    return label_plane(ax)


def weights(solution: Solution, times: Numbers | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The shepherd's weights: for d = 1 a curve for each of `times`; for d = 2 arrows at one time.

    `style` goes to matplotlib's `plot` or `quiver`.
    """
    if solution._dimension == 1:
        return _curves(solution, "weights", "weight $w^*$", times, ax, style)
    x, y = np.meshgrid(*region_lines(solution, 21))
    arrows = np.asarray(near(solution, "weights", np.stack([x, y], -1), _one_time(solution, "weights", times)))
    longest = np.nanmax(np.linalg.norm(arrows, axis=-1)) or 1
    ax = axes_or_new(ax)
    ax.quiver(x, y, *np.moveaxis(arrows, -1, 0), **styled(style, scale=18 * longest, pivot="middle"))
    return label_plane(ax)


def stopping(solution: Solution, time: float | None = None, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The region where the adversary stops: for d = 1 over the kept times, and for d = 2 at one `time`.

    Solve with `times="all"` to see all of it. `style` goes to matplotlib's `pcolormesh`.
    """
    if not (problem := solution._solved.problem).adversary_stops:
        raise ValueError("only a game with stopping='adversary' has a region where it stops")
    if solution._dimension == 1:
        times = solution._solved.spread_of_times(101) if time is None else _checked(solution, "stops", time)
        x, y = np.meshgrid(times[times < problem.in_own_time(problem.deadline)], *region_lines(solution, 301))
        stops = near(solution, "stops", y[..., None], x)
    else:
        x, y = np.meshgrid(*region_lines(solution, 161))
        stops = near(solution, "stops", np.stack([x, y], -1), _one_time(solution, "stops", time))
    colours = ListedColormap(["white", _STOP_COLOUR])
    ax = axes_or_new(ax)
    ax.pcolormesh(x, y, stops, **styled(style, shading="nearest", rasterized=True, cmap=colours, vmin=0, vmax=1))
    ax.legend(handles=[Patch(color=_STOP_COLOUR, label="the adversary stops")], loc="upper right")
    if solution._dimension > 1:
        return label_plane(ax)
    ax.set(xlabel=time_label(problem), ylabel="position $s$")
    return ax


def _checked(solution: Solution, question: str, times: Numbers | None) -> np.ndarray:
    times = np.atleast_1d(np.asarray(times, float))
    for time in times:
        getattr(solution, question)(
            solution._as_points(solution._solved.nearest(solution._solved.problem.origin, time)), time
        )
    return times


def _one_time(solution: Solution, question: str, times: Numbers | None) -> float:
    if np.asarray(times).size != 1:
        raise ValueError(f"a plot in d=2 shows one time, not {times!r}")
    return _checked(solution, question, 0 if times is None else times)[0]


def _curves(
    solution: Solution, question: str, label: str, times: Numbers | None, ax: Axes | None, style: dict[str, Any]
) -> Axes:
    problem, (positions,) = solution._solved.problem, region_lines(solution, 1201)
    if times is None:
        times = solution._solved.spread_of_times(_MOST_CURVES)
        if problem.rounds and question == "weights":
            times = times[times < problem.rounds]
    ax = axes_or_new(ax)
    for time in _checked(solution, question, times):
        name = f"round {time:g}" if problem.rounds else rf"$\tau$ = {time:g}"
        ax.plot(positions, near(solution, question, positions[:, None], time), **styled(style, label=name))
    ax.set(xlabel="position $s$", ylabel=label)
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax
