"""A small network for the potential."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrift._numerics.arrays import Scalar
from jaxdrift.solvers._sampled.control import Control, Vectors, as_float32

_WIDTH, _SECOND_WIDTH = 32, 16
# Features of a jump are √θ wide. This is added to θ to keep them finite.
_LEAST_THETA = 0.001
# The widths of the soft maxima over a region's sides, in deviations of the noise that is still to come.
_SOFTNESS = (0.5, 1.5)

PerPath = Float[Array, " paths"]


class Network(eqx.Module):
    """Two hidden layers. Half of the first sharpens towards the deadline, as φ does at a jump or a kink.

    Every layer also sees summaries of the place: the time, three sums of squares, and how far it is outside each
    region that the loss knows of. A network would be slow to learn those in many dimensions.
    """

    first: Float[Array, "width axes+summaries"]
    second: Float[Array, "second width+summaries"]
    last: Float[Array, " second+summaries"]
    squares: Float[Array, " axes"]

    def __init__(self, axes: int, regions: int, key: PRNGKeyArray):
        summaries = 6 + regions * len(_SOFTNESS)
        random = jax.random.normal(key, (_WIDTH + _SECOND_WIDTH, max(axes, _WIDTH) + summaries), jnp.float32)
        sizes = np.repeat([0.03 / math.sqrt(axes), 0.3], [axes, summaries])
        self.first = random[:_WIDTH, : axes + summaries] * as_float32(sizes)[None]
        self.second = random[_WIDTH:, : _WIDTH + summaries] / math.sqrt(_WIDTH)
        # The sheep begin by heading into the regions, which they might never find by chance.
        self.last = as_float32(np.repeat([0, 0.02], [_SECOND_WIDTH + 6, summaries - 6]))
        self.squares = jnp.zeros(axes, jnp.float32)

    def __call__(self, places: Vectors, theta: Scalar, stretched: Vectors, regions: list[Vectors]) -> PerPath:
        root, squares = jnp.sqrt(theta + _LEAST_THETA), places * places - (1 - theta)
        clock = [jnp.full_like(places[0], each) for each in (1, 2 * theta - 1, 2 * root - 1)]
        sums = [squares.sum(0), self.squares @ squares, (places * stretched).sum(0)]
        outside = [_soft_maximum(sides, share * root) for sides in regions for share in _SOFTNESS]
        summaries = jnp.stack([*clock, *(each / math.sqrt(4 * len(places)) for each in sums), *outside])

        inner = self.first @ jnp.concatenate([places, summaries])
        hidden = jax.nn.silu(inner * jnp.where(np.arange(_WIDTH) < _WIDTH // 2, 1 / root, 1)[:, None])
        outer = self.second @ jnp.concatenate([hidden, summaries])
        return self.last @ jnp.concatenate([jnp.tanh(outer), summaries])


def _soft_maximum(sides: Vectors, width: Scalar) -> PerPath:
    """Less its value where all are 0."""
    return sides[0] if len(sides) == 1 else width * (jax.nn.logsumexp(sides / width, 0) - math.log(len(sides)))


class Fit(eqx.Module):
    """φ is `level` + `scale` × the network.

    Attributes:
        metric: The squared length of a move of s, less its mean over directions.
        units: For each region, the deviations of its sides' levels.
        least: The least payoff that sheep with no drift met; `most` is the greatest.
    """

    network: Network
    metric: Float[Array, "axes axes"]
    units: list[Float[Array, " sides"]]
    level: Scalar
    scale: Scalar
    least: Scalar
    most: Scalar

    def standardised(self, control: Control, places: Vectors, theta: Scalar) -> PerPath:
        regions = [sides / unit[:, None] for sides, unit in zip(control.sides(places), self.units, strict=True)]
        return self.network(places, as_float32(theta), self.metric @ places, regions)

    def with_slopes(self, control: Control, places: Vectors, theta: Scalar) -> tuple[PerPath, Vectors]:
        values, pull = jax.vjp(lambda places: self.standardised(control, places, theta), places)
        return values, pull(jnp.ones_like(values))[0]
