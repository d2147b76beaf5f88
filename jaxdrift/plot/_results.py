"""Plots of losses, sweeps and designs."""

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes

from jaxdrift._design.designing import Design
from jaxdrift._games.paths import suggestion
from jaxdrift._validation.arrays import as_float
from jaxdrift._validation.digests import jit_by_code
from jaxdrift.losses._base import Loss, LossLike, structured
from jaxdrift.losses._custom import as_loss
from jaxdrift.plot._canvas import axes_or_new, shade, styled

if TYPE_CHECKING:
    import xarray as xr

_MOST_CURVES = 12


@jit_by_code
def _sampled(loss: Loss, positions: Float[Array, " count"]) -> Float[Array, " count"]:
    return structured(loss)._sample(positions[:, None])


def loss(loss: LossLike, span: tuple[float, float] = (-3, 3), *, ax: Axes | None = None, **style: Any) -> Axes:
    """A loss in one dimension, over the `span` of positions."""
    positions, ax = np.linspace(*span, 1201), axes_or_new(ax)
    ax.plot(positions, _sampled(as_loss(loss, 1), as_float(positions, "span")), **style)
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
    """A variable of a sweep against the axis `x`, by default the longest, with a curve for each choice of the others.

    Two long numeric axes give a map instead.
    """
    if variable not in dataset.data_vars:
        raise ValueError(f"the sweep has no variable {variable!r}; {suggestion(variable, map(str, dataset.data_vars))}")
    data = dataset[variable]
    if not data.dims:
        raise ValueError("the sweep has no axis to plot against")
    x = x or str(max(data.dims, key=lambda name: (data[name].dtype.kind in "fiu", data.sizes[name])))
    if x not in data.dims:
        raise ValueError(f"the sweep has no axis {x!r}; {suggestion(x, map(str, data.dims))}")
    data = data.squeeze([name for name in data.dims if name != x and data.sizes[name] == 1])
    others, curves = [str(name) for name in data.dims if name != x], math.prod(data.shape) // data.sizes[x]
    is_map = curves > _MOST_CURVES and len(others) == 1 and all(data[name].dtype.kind in "fiu" for name in data.dims)
    if curves > _MOST_CURVES and not is_map:
        raise ValueError(f"that is {curves:,} curves, and the limit is {_MOST_CURVES}; choose some with dataset.sel")
    ax = axes_or_new(ax)
    if is_map:
        shade(ax, data[x].values, data[others[0]].values, data.transpose(others[0], x), variable, **style)
        ax.set(xlabel=x, ylabel=others[0])
        return ax
    # An infinite number of rounds has no place on a numeric axis.
    positions = data[x].values if data[x].dtype.kind == "U" or np.isfinite(data[x]).all() else _texts(data[x].values)
    for index in itertools.product(*(range(data.sizes[name]) for name in others)):
        curve = data.isel(dict(zip(others, index, strict=True)))
        names = [_named(name, curve[name].item()) for name in others]
        ax.plot(positions, curve, **styled(style, label=", ".join(names), marker="o" if len(positions) < 20 else ""))
    ax.set(xlabel=x, ylabel=variable)
    if others:
        ax.legend(fontsize="small")
    return ax


def _texts(numbers: np.ndarray) -> list[str]:
    return [f"{number:g}" for number in numbers]


def _named(axis: str, label: str | float) -> str:
    return label.replace("$", r"\$") if isinstance(label, str) else f"{axis} = {label:g}"
