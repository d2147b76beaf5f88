"""When a continuous game's potential is kept, and how a query reads it."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._calculus.interpolation import lagrange_weights
from jaxdrift._schemes.plan import Request
from jaxdrift._validation.arrays import Scalar

# With times="all", snapshots are evenly spaced in √θ, in which the potential stays smooth as it nears the deadline.
_SNAPSHOTS = {1: 96, 2: 32, 3: 16}


def snapshot_thetas(request: Request, dimension: int) -> tuple[float, ...]:
    """The times to go at which snapshots are kept, ascending to 1."""
    if request.times == "all":
        return tuple((np.linspace(0, 1, _SNAPSHOTS[dimension] + 1) ** 2).tolist())
    return tuple(1 - time for time in reversed(request.times) if time < 1)


def snapshot_weights(
    request: Request, thetas: tuple[float, ...], theta: Scalar
) -> tuple[Int[Array, ""], Float[Array, " used"]]:
    """The first snapshot that this time to go needs, and the weights of those from there on."""
    if request.times == "all":
        return lagrange_weights(jnp.sqrt(theta) * (len(thetas) - 1), len(thetas))
    return (np.array(thetas[1:]) + thetas[:-1] < 2 * theta).sum(), jnp.ones(1)
