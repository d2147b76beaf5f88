"""Plots. Each function draws on the matplotlib axes `ax`, or on new ones, labels them, and returns them."""

from jaxdrift._numerics.checks import require_extra

require_extra("plot", "matplotlib")

from jaxdrift.plot._fields import potential, stopping, weights  # noqa: E402
from jaxdrift.plot._results import history, loss  # noqa: E402
from jaxdrift.plot._sheep import density, trajectories  # noqa: E402
from jaxdrift.plot._sweeps import sweep  # noqa: E402

__all__ = ["density", "history", "loss", "potential", "stopping", "sweep", "trajectories", "weights"]
