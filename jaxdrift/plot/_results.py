"""Plots of losses and designs."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes

from jaxdrift._numerics.checks import as_float
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift._studies.designing import Design
from jaxdrift.losses._base import LossLike
from jaxdrift.losses._payoff import Payoff, as_payoff, checked_loss
from jaxdrift.plot._canvas import axes_or_new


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
