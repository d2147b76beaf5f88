"""Plots of losses and designs."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes

from jaxdrift._numerics.checks import as_float
from jaxdrift._numerics.digests import jit_by_code
from jaxdrift._studies.designing import Design
from jaxdrift.losses._base import Loss, LossLike, structured
from jaxdrift.losses._custom import as_loss
from jaxdrift.plot._canvas import axes_or_new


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
