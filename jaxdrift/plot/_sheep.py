"""Plots of the sheep, over the potential."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxdrift._core.density import Density
from jaxdrift._core.solution import Solution
from jaxdrift._studies.rounds import Play
from jaxdrift.plot._canvas import (
    axes_or_new,
    check_plottable,
    label_plane,
    near,
    region_lines,
    shade,
    styled,
    time_label,
)
from jaxdrift.plot._fields import potential

_BACKDROP: dict[str, Any] = {"cmap": "Blues", "alpha": 0.75}
_SHARES = (0.5, 0.9, 0.99)
_INK = "tab:red"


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
        ax.set(xlabel="round", ylabel="position $s$")
        return ax
    ax.plot(paths[..., 0], paths[..., 1], **style)
    ax.scatter(paths[-1, :, 0], paths[-1, :, 1], s=12, color="black", zorder=3)
    return label_plane(ax)


def density(density: Density, solution: Solution | None = None, *, ax: Axes | None = None) -> Axes:
    """Outlines that hold 50%, 90% and 99% of the sheep, over the potential if a `solution` is given.

    For d = 1 they are quantiles through time, and both arguments need `times="all"`. For d = 2 they are the densest
    places at the end.
    """
    check_plottable(problem := density._flow.problem)
    ax = _backdrop(solution, ax)
    styles = dict(zip(_SHARES, ("solid", "dashed", "dotted"), strict=True))
    if problem.dimension == 1:
        times = density.times[np.unique(np.linspace(0, len(density.times) - 1, 51).round().astype(int))]
        bands = np.array([_central_bands(*map(np.asarray, density.on_grid(time))) for time in times])
        for index, line in enumerate(styles.values()):
            ax.plot(times, bands[:, index], color=_INK, linestyle=line)
        ax.set(xlabel=time_label(problem), ylabel="position $s$")
    else:
        nodes, values = map(np.asarray, density.on_grid())
        ranked = np.sort(values, None)[::-1]
        for share, line in styles.items():
            level = ranked[np.searchsorted(np.cumsum(ranked) / ranked.sum(), share)]
            ax.contour(nodes[..., 0], nodes[..., 1], values, [level], colors=_INK, linestyles=line)
        shown = nodes[values >= level / 10]
        if solution is None:
            ax.set(xlim=(shown[:, 0].min(), shown[:, 0].max()), ylim=(shown[:, 1].min(), shown[:, 1].max()))
        label_plane(ax)
    for share, line in styles.items():
        ax.plot([], [], color=_INK, linestyle=line, label=f"{share:.0%} of the sheep")
    ax.legend(loc="upper left")
    return ax


def _central_bands(nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
    below = (np.cumsum(values) - values / 2) / values.sum()
    held = values > 0
    return np.interp(0.5 + np.outer(_SHARES, [-0.5, 0.5]), below[held], nodes[held])


def _backdrop(solution: Solution | None, ax: Axes | None) -> Axes:
    ax = axes_or_new(ax)
    if solution is None:
        return ax
    if solution._dimension > 1:
        potential(solution, solution.times[-1], ax=ax, **_BACKDROP)
    else:
        times, positions = np.meshgrid(solution._solved.spread_of_times(201), *region_lines(solution, 301))
        shade(ax, times, positions, near(solution, "potential", positions[..., None], times), **_BACKDROP)
    ax.autoscale_view()
    ax.autoscale(False)
    return ax
