"""Finding a root within a bracket.

Each evaluation is a whole solve. The one bracketing method of optimistix is bisection, which takes 48 of them to
calibrate an edge of a two-sided loss, where this takes 13: nearly four times the wait. SciPy's cannot be traced.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdrift._validation.arrays import Scalar, epsilon

Pair = Float[Array, " 2"]

_MOST_EVALUATIONS = 200


class Bracket(NamedTuple):
    """The newest point, the opposite end, and the point last dropped; the function there; and it at the first ends."""

    points: Float[Array, " 3"]
    values: Float[Array, " 3"]
    at_ends: Pair
    evaluations: Int[Array, ""]

    @property
    def root(self) -> Scalar:
        return self.points[jnp.argmin(abs(self.values[:2]))]


def narrow(function: Callable[[Scalar], Scalar], ends: Pair) -> Bracket:
    """Narrow the bracket to rounding by Chandrupatla's method: inverse quadratic steps where they are safe, and
    otherwise bisection. It stops at once if the function is NaN or keeps its sign. The function is compiled once."""

    def least_share(bracket: Bracket) -> Scalar:
        newest, opposite, _ = bracket.points
        return epsilon() * (2 * abs(bracket.root) + epsilon() * abs(ends).max()) / abs(opposite - newest)

    def next_point(bracket: Bracket) -> Scalar:
        (a, b, c), (fa, fb, fc) = bracket.points, bracket.values
        across, up = (a - b) / (c - b), (fa - fb) / (fc - fb)
        quadratic = fa / (fb - fa) * fc / (fb - fc) + (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
        share = jnp.where((up**2 < across) & ((1 - up) ** 2 < 1 - across), quadratic, 0.5)
        return a + jnp.clip(share, least_share(bracket), 1 - least_share(bracket)) * (b - a)

    def step(bracket: Bracket) -> Bracket:
        count = bracket.evaluations
        point = jnp.where(count < 2, ends[jnp.minimum(count, 1)], next_point(bracket))
        value = function(point)
        same_side = (count >= 2) & (jnp.sign(value) == jnp.sign(bracket.values[0]))
        kept = jnp.where(same_side, jnp.array([1, 0]), jnp.array([0, 1]))
        points, values = jnp.append(point, bracket.points[kept]), jnp.append(value, bracket.values[kept])
        return Bracket(points, values, bracket.at_ends.at[count].set(value, mode="drop"), count + 1)

    def go_on(bracket: Bracket) -> Array:
        straddles = jnp.sign(bracket.values[:2]).prod() < 0
        unfinished = straddles & (least_share(bracket) < 0.5) & (bracket.evaluations < _MOST_EVALUATIONS)
        return (bracket.evaluations < 2) | unfinished

    unknown = jnp.zeros(3, ends.dtype)
    return jax.lax.while_loop(go_on, step, Bracket(unknown, unknown, unknown[:2], jnp.zeros((), int)))
