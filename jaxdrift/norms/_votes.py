"""The norms of a weight for each class."""

import numbers

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Point
from jaxdrift._numerics.checks import GameError
from jaxdrift._numerics.kinks import root
from jaxdrift._numerics.linear import total
from jaxdrift.norms._base import Components, Gauge, Norm


class VoteNorm(Gauge, Norm):
    """The first weight less their mean, or else their length on the simplex of `steps.regular(classes − 1)`."""

    is_edge: bool = eqx.field(static=True)

    def __repr__(self) -> str:
        return "'edge'" if self.is_edge else "2"

    def _lowered(self, dimension: int) -> Gauge:
        return self

    def of(self, weights: Components) -> Float[Array, "*grid"]:
        others = [weight - weights[0] for weight in weights[1:]]
        return self.of_sums(total(others), total(each * each for each in others), len(weights))

    def of_sums(self, first: Float[Array, "*grid"], second: Float[Array, "*grid"], count: int) -> Float[Array, "*grid"]:
        """From the sum of each weight's excess over the first one, and the sum of their squares."""
        return -first / count if self.is_edge else root((count - 1) / count * (second - first * first / count))

    def gradient(self, weights: Point) -> Point:
        count, centred = len(weights), weights - weights.mean()
        if self.is_edge:
            return jnp.eye(1, count)[0] - 1 / count
        size = root((count - 1) / count * (centred * centred).sum())
        return (count - 1) / count * centred / jnp.where(size > 0, size, 1)


def as_vote_norm(norm: object) -> VoteNorm:
    if isinstance(norm, VoteNorm):
        return norm
    if not isinstance(norm, str | numbers.Real) or norm not in ("edge", 2):
        raise GameError(f"norm must be 'edge' or 2 in a game of many classes, not {norm!r}")
    return VoteNorm(norm == "edge")
