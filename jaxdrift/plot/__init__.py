"""Plots. Each function draws on the matplotlib axes `ax`, or on new ones, labels them, and returns them."""

from jaxdrift._numerics.checks import require_extra

require_extra("plot", "matplotlib")

from jaxdrift.plot._results import history, loss, sweep  # noqa: E402
from jaxdrift.plot._solutions import density, potential, stopping, trajectories, weights  # noqa: E402

__all__ = ["density", "history", "loss", "potential", "stopping", "sweep", "trajectories", "weights"]
