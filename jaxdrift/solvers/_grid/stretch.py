"""A line whose cells are as wide as the noise, so that one time step suits them all."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Point, Scalar
from jaxdrift._numerics.interpolation import smoothed
from jaxdrift.losses._payoff import Facts, Payoff, StructuredLoss

_KNOTS_PER_DEVIATION = 4
_KNOTS = 120
# How far from its centre a stretched line can go, in deviations.
LONGEST_STRETCH = _KNOTS / _KNOTS_PER_DEVIATION - 2
# The width changes by at most this share of itself in a deviation, unless the noise does.
_STEEPEST = 1.2


class Stretch(eqx.Module):
    """A smooth map from the grid's coordinate to the position. Both are about `centre` at the start. It has no
    derivative in the game, since any map gives the same potential.

    Attributes:
        moves: From the centre to the position at each knot. The knots are `unit` apart.
        bounds: The positions that no sheep gets beyond. The loss need not be defined there, and is held constant.
    """

    centre: Scalar
    unit: Scalar
    moves: Float[Array, " knots"]
    bounds: Float[Array, " 2"]

    def position(self, coordinate: Point) -> Point:
        knot = jnp.clip((coordinate - self.centre) / self.unit, 3 - _KNOTS, _KNOTS - 3)
        # A second derivative in the start takes four derivatives of the map.
        return (self.centre + smoothed(self.moves, knot[0]))[None]

    def coordinate(self, position: Point) -> Point:
        def newton(coordinate: Point, _: None) -> tuple[Point, None]:
            found, slope = jax.jvp(self.position, (coordinate,), (jnp.ones_like(coordinate),))
            return coordinate - jnp.where(slope > 0, (found - position) / jnp.where(slope > 0, slope, 1), 0), None

        return jax.lax.scan(newton, self.roughly(jax.lax.stop_gradient(position)), length=4)[0]

    def roughly(self, positions: Float[Array, " count"]) -> Float[Array, " count"]:
        """Their coordinates, to a hundredth of a deviation."""
        return self.centre + self.unit * jnp.interp(
            positions - self.centre, self.moves, jnp.arange(-_KNOTS, _KNOTS + 1.0)
        )

    def of_loss(self, loss: Payoff) -> Payoff:
        return Payoff.of(_Stretched, loss=loss, stretch=self)


def fit_stretch(
    centre: Scalar,
    deviation: Scalar,
    probes: Float[Array, " probes"],
    widths: Float[Array, " probes"],
    bounds: Float[Array, " 2"],
) -> tuple[Stretch, Scalar]:
    """A map that takes a step of one `deviation` to about these `widths` at the `probes`, and the most that it falls
    short by, as a factor."""

    # Noise that grows in proportion to the distance would otherwise widen the cells all the way back to the centre.
    distances = abs(probes - centre)
    growth = jnp.where(distances > 6 * deviation, widths / distances, 0).max()
    steepest = jnp.maximum(_STEEPEST, 2 * growth * (jnp.hypot(growth, 1) + growth))

    # Each probe also asks for its neighbours' widths, which the noise may have between them.
    around = jnp.pad(widths, 1, mode="edge")
    demands = jnp.maximum(widths, jnp.maximum(around[2:], around[:-2]))

    def width_at(move: Scalar) -> Scalar:
        # Each probe's demand fades with the distance, which rounds off any kink or jump in the widths.
        distance = centre + jnp.clip(move, probes[0] - centre, probes[-1] - centre) - probes
        return jnp.maximum((demands - steepest * (jnp.hypot(distance, demands) - demands)).max(), demands.min())

    def outwards(moves: Array, _: None) -> tuple[Array, Array]:
        step = np.array([-1.0, 1.0]) / _KNOTS_PER_DEVIATION
        moves += step * jax.vmap(width_at)(moves + step / 2 * jax.vmap(width_at)(moves))
        return moves, moves

    left, right = jax.lax.scan(outwards, jnp.zeros(2, widths.dtype) * deviation, length=_KNOTS)[1].T
    rises = jnp.diff(jnp.concatenate([left[::-1], jnp.zeros(1), right]))
    rises = jnp.convolve(jnp.pad(rises, 2, mode="edge"), np.array([1, 4, 6, 4, 1]) / 16, "valid", precision="highest")
    moves = jnp.concatenate([-jnp.cumsum(rises[_KNOTS - 1 :: -1])[::-1], jnp.zeros(1), jnp.cumsum(rises[_KNOTS:])])
    found = jnp.interp(probes - centre, (moves[1:] + moves[:-1]) / 2, rises * _KNOTS_PER_DEVIATION)
    return Stretch(centre, deviation / _KNOTS_PER_DEVIATION, moves, bounds), (widths / found).max()


class _Stretched(StructuredLoss):
    loss: Payoff
    stretch: Stretch

    @property
    def _facts(self) -> Facts:  # type: ignore[override]
        return Facts(may_hide_breaks=self.loss.facts.may_hide_breaks)

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return self.loss.at(jnp.clip(self.stretch.position(point), *self.stretch.bounds), slack)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jax.vmap(self.stretch.coordinate)(self.loss.breakpoints()[:, None])[:, 0]
