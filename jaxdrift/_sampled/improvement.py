"""How much a better drift would gain. Simulation bounds φ from above, and this measures the distance from below.

A drift v whose own potential is J costs about E∫∇J·(v − v*)dτ more than the best, where v* is the best against ∇J.
The network only approximates ∇J. So many paths are sent from one place, and their payoffs correct its slope there.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrift._sampled.control import Control, as_float32
from jaxdrift._sampled.network import Fit
from jaxdrift._sampled.paths import Devices, noise, simulate
from jaxdrift._validation.arrays import Scalar

# The first steps, three tenths of the time that is left, serve as the move away from the place.
_STEPS, _FIRST, _PATHS = 12, 2, 1536


def improvement(
    control: Control, fit: Fit, place: Float[Array, " axes"], time: Scalar, key: PRNGKeyArray, devices: Devices
) -> Scalar:
    """The gain in a unit of time, at this place."""
    times = time + (1 - time) * (1 - np.linspace(1, 0, _STEPS + 1) ** 2)
    moves = noise(key, times, len(place), _PATHS, devices)
    paths = simulate(control, fit, times, jnp.broadcast_to(place[:, None], moves.shape[1:]), moves)
    hedged = paths.payoffs - paths.hedges
    errors = as_float32((hedged - hedged.mean()) / (times[_FIRST] - time))[None] * moves[:_FIRST].sum(0)
    # With alternate signs only the noise of the mean is left, and so the gain that noise alone would seem to bring.
    corrections = errors @ as_float32(np.resize([[1, 1], [1, -1]], (_PATHS, 2)) / _PATHS)
    slopes, positions = paths.slopes[0, :, :1] + corrections, paths.positions[0, :2]
    taken, best = paths.velocities[0, :, :1], control.velocities(slopes, positions, *times[:2])
    seeming, by_noise = (slopes * (taken - best)).sum(0)
    return seeming - by_noise
