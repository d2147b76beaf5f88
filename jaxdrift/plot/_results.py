"""Plots of losses, designs and sweeps, and what all plots share."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Float
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxdrift._numerics.checks import as_float
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift._studies.designing import Design
from jaxdrift.games._paths import suggestion
from jaxdrift.losses._base import LossLike
from jaxdrift.losses._lowering import as_payoff, checked_loss
from jaxdrift.losses._payoff import Payoff

if TYPE_CHECKING:
    import xarray as xr

_MOST_CURVES, _MOST_PANELS = 12, 36


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Importing it picks a back end, which a caller with axes has done already.

    return pyplot.subplots(layout="constrained")[1]


def styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The user's style over the defaults. Matplotlib refuses a property given under two names, such as `lw`."""
    return defaults | normalize_kwargs(style, Line2D)


def shade(ax: Axes | None, x: np.ndarray, y: np.ndarray, values: npt.ArrayLike, label: str, **style: Any) -> Axes:
    """A map of the values, beside a colour bar with this label."""
    ax = axes_or_new(ax)
    mesh = ax.pcolormesh(x, y, values, **styled(style, shading="nearest", rasterized=True))
    ax.figure.colorbar(mesh, ax=ax, label=label)
    return ax


@jit_with_functions
def _sampled(loss: Payoff, positions: Float[Array, " count"]) -> Float[Array, " count"]:
    return loss.sample(positions[:, None])


def loss(loss: LossLike, span: tuple[float, float] = (-3, 3), *, ax: Axes | None = None, **style: Any) -> Axes:
    """A loss in one dimension, over the `span` of positions."""
    positions, ax = np.linspace(*span, 1201), axes_or_new(ax)
    ax.plot(positions, _sampled(as_payoff(checked_loss(loss, 1), 1), as_float(positions, "span")), **style)
    ax.set(xlabel="position $s$", ylabel="loss $L(s)$")
    if "label" in style:
        ax.legend()
    return ax


def history(design: Design, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The objective of a `design` at each iteration."""
    ax = axes_or_new(ax)
    ax.plot(design.history, **style)
    ax.set(xlabel="iteration", ylabel="objective")
    return ax


def sweep(
    dataset: "xr.Dataset", variable: str = "value", *, x: str | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """A variable of a sweep against the axis `x`, by default the longest, with a curve for each value of the next.

    Further axes give panels, and the first is returned; on your own `ax` they give more curves. A band around a value
    is its error estimate. Two long numeric axes give a map.
    """
    if ax is None:
        return in_panels(dataset, variable, x, None, style)
    return _draw(*_chosen(dataset, variable, x), ax, style)


def in_panels(dataset: "xr.Dataset", variable: str, x: str | None, ax: Axes | None, style: dict[str, Any]) -> Axes:
    """They take the place of `ax`, which is alone in its figure."""
    data, x = _chosen(dataset, variable, x)
    others = [str(name) for name in data["y"].dims if name != x]

    def suits_a_panel(name: str) -> tuple[bool, int]:
        return data.sizes[name] <= _MOST_CURVES or _are_numbers(data, x, name), data.sizes[name]

    across = sorted(others, key=suits_a_panel)[:-1]
    if (count := math.prod(data.sizes[name] for name in across)) > _MOST_PANELS:
        raise ValueError(f"that is {count:,} panels, and the limit is {_MOST_PANELS}; choose some with dataset.sel")
    if not across:
        return _draw(data, x, axes_or_new(ax), style)
    columns = data.sizes[across[-1]] if len(across) > 1 else count if count < 4 else math.ceil(math.sqrt(count))
    figure, rows = axes_or_new(ax).figure, math.ceil(count / columns)
    assert isinstance(figure, Figure)
    figure.clear()
    figure.set_size_inches(1 + 3.4 * columns, 0.6 + 2.8 * rows)
    panels: list[Axes] = []
    for title, part in _parts(data, across):
        first = next(iter(panels), None)
        panels.append(_draw(part, x, figure.add_subplot(rows, columns, len(panels) + 1, sharey=first), style))
        panels[-1].set_title(title, fontsize="medium")
        if first is not None and (legend := panels[-1].get_legend()) is not None:
            legend.remove()
    return panels[0]


def _chosen(dataset: "xr.Dataset", variable: str, x: str | None) -> tuple["xr.Dataset", str]:
    """The variable as `y`, with its `band` if it has one, and without the axes of one value."""
    if variable not in dataset.data_vars:
        raise ValueError(f"the sweep has no variable {variable!r}; {suggestion(variable, map(str, dataset.data_vars))}")
    data = dataset[variable]
    if not data.dims:
        raise ValueError("the sweep has no axis to plot against")
    x = x or str(max(data.dims, key=lambda name: (_are_numbers(dataset, str(name)), data.sizes[name])))
    if x not in data.dims:
        raise ValueError(f"the sweep has no axis {x!r}; {suggestion(x, map(str, data.dims))}")
    chosen = data.to_dataset(name="y").assign_attrs(variable=variable)
    if variable == "value" and "error_estimate" in dataset:
        chosen["band"] = dataset["error_estimate"]
    return chosen.squeeze([name for name in data.dims if name != x and data.sizes[name] == 1]), x


def _draw(data: "xr.Dataset", x: str, ax: Axes, style: dict[str, Any]) -> Axes:
    others, variable = [str(name) for name in data["y"].dims if name != x], data.attrs["variable"]
    if (curves := data["y"].size // data.sizes[x]) > _MOST_CURVES:
        if len(others) > 1 or not _are_numbers(data, x, *others):
            raise ValueError(
                f"that is {curves:,} curves, and the limit is {_MOST_CURVES}; choose some with dataset.sel"
            )
        shade(ax, data[x].values, data[others[0]].values, data["y"].transpose(others[0], x), variable, **style)
        ax.set(xlabel=x, ylabel=others[0])
        return ax
    positions = data[x].values
    if _are_numbers(data, x) and not np.isfinite(positions).all():
        # An infinite number of rounds has no place on a numeric axis.
        positions = np.array([f"{number:g}" for number in positions])
    for label, curve in _parts(data, others):
        (line,) = ax.plot(positions, curve["y"], **styled(style, label=label, marker="o" * (len(positions) < 20)))
        if "band" in curve:
            low, high = curve["y"] - curve["band"], curve["y"] + curve["band"]
            ax.fill_between(positions, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    ax.set(xlabel=x, ylabel=variable)
    if others:
        ax.legend(fontsize="small")
    return ax


def _are_numbers(data: "xr.Dataset", *axes: str) -> bool:
    return all(data[name].dtype.kind in "fiu" for name in axes)


def _parts(data: "xr.Dataset", axes: list[str]) -> Iterator[tuple[str, "xr.Dataset"]]:
    """For each combination of these axes' values, its name and its data."""
    for index in itertools.product(*(range(data.sizes[name]) for name in axes)):
        part = data.isel(dict(zip(axes, index, strict=True)))
        yield ", ".join(_named(name, part[name].item()) for name in axes), part


def _named(axis: str, label: str | float) -> str:
    return label.replace("$", r"\$") if isinstance(label, str) else f"{axis} = {label:g}"
