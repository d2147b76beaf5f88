"""Families of losses to design in, whose shape holds for every value of their `params`.

Weights that must not be negative are squares. Unlike exponentials, they reach zero at a finite parameter, where the
objective is still smooth, so an optimiser gets to the boundary of the family, which is where its optima lie.
"""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Numbers, Point, Scalar, eagerly, epsilon
from jaxdrift._numerics.checks import as_float, enforce, require
from jaxdrift._numerics.modules import changed
from jaxdrift.losses._base import Loss
from jaxdrift.losses._curves import Absolute, Hinge, Pinball
from jaxdrift.losses._lowering import is_structured
from jaxdrift.losses._payoff import Facts, Payoff, Staircase, StructuredLoss
from jaxdrift.losses._polylines import Knots, Polyline, as_knots, interpolate

Params = Float[Array, " params"]

# Marks a field that defines the family. It gets zero gradient, and `design` leaves it alone.
_FIXED = {"fixed": True}


def _as_params(params: Numbers, count: int) -> Params:
    array = as_float(params, "params", ndim=(1,))
    if len(array) != count:
        raise ValueError(f"params needs {count} entries for these knots, not {len(array)}")
    return array


def _proportions(params: Params) -> Params:
    """Positive weights, in proportion to the squares, for parameters of any size."""
    largest = stop_gradient(abs(params).max())
    return (params / jnp.where(largest > 0, largest, 1)) ** 2 + epsilon() ** 2


def _running_sum(terms: Float[Array, " count"]) -> Float[Array, " count+1"]:
    return jnp.concatenate([jnp.zeros(1), jnp.cumsum(terms)])


class ConvexMajorant(Polyline, StructuredLoss):
    """A convex loss, linear between its `knots`, that is at least `target` and touches it, whatever its `params`.

    `target` is piecewise constant or piecewise linear, and is bounded on both sides of a jump. It and the `knots` are
    fixed, and get zero gradient. The loss is a sum of hinges at the inner knots and a constant; `params` are the
    square roots of their weights, and can be left out. If the target's type is monotone, as `ZeroOne` is, so is the
    loss: a majorant that turns back is nowhere better, and a monotone one has a closed form.
    """

    target: StructuredLoss = eqx.field(metadata=_FIXED)
    knots: Knots = eqx.field(metadata=_FIXED)
    params: Params

    def __init__(self, target: Loss, knots: Numbers, params: Numbers | None = None):
        if not isinstance(target, Staircase | Polyline | Absolute | Hinge | Pinball) or not is_structured(target):
            raise ValueError(f"target must be a piecewise constant or linear loss, such as ZeroOne(), not {target!r}")
        self.target, self.knots = target, as_knots(knots, least=3)
        params = eagerly(_first_guess, target, self.knots) if params is None else params
        self.params = _as_params(params, 1 + (len(self.knots) - 2) * (1 if self._facts.is_monotone else 2))

    @property
    def _facts(self) -> Facts:  # type: ignore[override]
        return Facts(is_monotone=self.target._facts.is_monotone, has_straight_tails=True)

    def _rising(self) -> Scalar | float:
        return stop_gradient(self.target._rising())

    def _breakpoints(self) -> Knots:
        return stop_gradient(self.knots)

    def _heights(self) -> Knots:
        target, knots = stop_gradient((self.target, self.knots))
        points, excess, (floor, tilt), end_slopes = _above_a_line(target, knots)
        weights = _proportions(self.params)
        if self._facts.is_monotone:
            falling, rising = (jnp.where(side, weights[1:], 0) for side in (self._rising() <= 0, self._rising() > 0))
        else:
            falling, rising = weights[1:].reshape(2, -1)
        falls, rises, gaps = _running_sum(falling[::-1]), _running_sum(rising), jnp.diff(knots)
        shape = weights[0] + _running_sum(falls * gaps[::-1])[::-1] + _running_sum(rises * gaps)
        # Both are linear between the points, so the least multiple of the shape that will do shows there or far away.
        available = jnp.concatenate([interpolate(knots, shape, points), falls[-1:], rises[-1:]])
        scale = (jnp.concatenate([excess, end_slopes]) / jnp.where(available > 0, available, jnp.inf)).max()
        return floor + tilt * knots + scale * (1 + 4 * epsilon()) * shape


def _above_a_line(
    target: StructuredLoss, knots: Knots
) -> tuple[Array, Array, tuple[Scalar, Scalar], Float[Array, " 2"]]:
    """The knots and the target's breakpoints; its height at them over a line beneath; the line's intercept and slope;
    and how steeply the target leaves the line, to the left and to the right."""
    points = jnp.concatenate([knots, target._breakpoints()])
    highs = lows = Payoff((target,)).sample(points[:, None])
    if isinstance(target, Staircase):
        levels = target._levels()
        highs = highs.at[len(knots) :].max(jnp.maximum(levels[:-1], levels[1:]))
        lows = jnp.full_like(lows, levels.min())
    beyond = Payoff((target,)).sample(
        jnp.stack([points.min() - np.array([2.0, 1]), points.max() + np.array([1.0, 2])])[..., None]
    )
    left, right = beyond[:, 1] - beyond[:, 0]
    tilt = jnp.clip(0, jnp.minimum(left, right), jnp.maximum(left, right))
    floor = (lows - tilt * points).min()
    return points, highs - floor - tilt * points, (floor, tilt), jnp.stack([tilt - left, right - tilt])


@jax.jit
def _first_guess(target: StructuredLoss, knots: Knots) -> Params:
    """Hinges that open towards where the target is higher. The others start small, since zero has no gradient."""
    points, excess, _, end_slopes = _above_a_line(*stop_gradient((target, knots)))
    inner = slice(1, len(knots) - 1)
    higher = excess[None] > excess[inner, None]
    left = (higher & (points[None] < knots[inner, None])).any(1) | (end_slopes[0] > 0)
    right = (higher & (points[None] > knots[inner, None])).any(1) | (end_slopes[1] > 0)
    wanted = [left | right] if target._facts.is_monotone else [left, right]
    return jnp.where(jnp.concatenate([jnp.zeros(1, bool), *wanted]), 1.0, 0.01)


class Monotone(Polyline, StructuredLoss):
    """A loss that goes from `left` at the first of its `knots` to `right` at the last, and never turns back.

    It is linear between the knots and flat beyond them. `params`, one for each gap, are the square roots of the gaps'
    shares of the change; by default the loss is a straight ramp. All else is fixed, and gets zero gradient.
    """

    knots: Knots = eqx.field(metadata=_FIXED)
    left: Scalar = eqx.field(metadata=_FIXED)
    right: Scalar = eqx.field(metadata=_FIXED)
    params: Params
    _facts: ClassVar[Facts] = Facts(is_monotone=True, is_ramp=True, is_flat_far_away=True, has_straight_tails=True)

    def __init__(self, knots: Numbers, left: ArrayLike = 1.0, right: ArrayLike = 0.0, params: Numbers | None = None):
        self.knots = as_knots(knots)
        self.left, self.right = as_float(left, "left", ndim=(0,)), as_float(right, "right", ndim=(0,))
        ramp = eagerly(lambda knots: jnp.sqrt(abs(jnp.diff(stop_gradient(knots)))), self.knots)
        self.params = _as_params(ramp if params is None else params, len(self.knots) - 1)

    def _breakpoints(self) -> Knots:
        return stop_gradient(self.knots)

    def _heights(self) -> Knots:
        done = _running_sum(_proportions(self.params))
        return stop_gradient(self.left) + self._rising() * (done / done[-1])

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        knots = self._breakpoints()
        return super()._at(jnp.clip(point, knots[0], knots[-1]), slack)

    def _rising(self) -> Scalar:
        return stop_gradient(self.right - self.left)

    def _parameters(self) -> tuple[Array, ...]:
        return self._breakpoints(), self._heights(), jnp.zeros(())

    def _seen_from(self, origin: Point) -> StructuredLoss:
        return changed(self, knots=self.knots - origin[0])


class Lipschitz(Polyline, StructuredLoss):
    """A loss whose slope never exceeds `constant` in size, and which equals `level` at s = 0.

    It is linear between its `knots`, and continues its end slopes. Each gap's slope is `constant` times the sine of
    its entry in `params`; by default the loss is flat. All else is fixed, and gets zero gradient.
    """

    knots: Knots = eqx.field(metadata=_FIXED)
    constant: Scalar = eqx.field(metadata=_FIXED)
    level: Scalar = eqx.field(metadata=_FIXED)
    params: Params
    _facts: ClassVar[Facts] = Facts(has_straight_tails=True)

    def __init__(
        self, knots: Numbers, constant: ArrayLike = 1.0, level: ArrayLike = 0.0, params: Numbers | None = None
    ):
        self.knots = as_knots(knots)
        self.constant, self.level = as_float(constant, "constant", ndim=(0,)), as_float(level, "level", ndim=(0,))
        self.params = _as_params(np.zeros(len(self.knots) - 1) if params is None else params, len(self.knots) - 1)
        enforce([require("constant", self.constant, lambda x: x >= 0, "at least 0")])

    def _breakpoints(self) -> Knots:
        return stop_gradient(self.knots)

    def _heights(self) -> Knots:
        knots, constant, level = stop_gradient((self.knots, self.constant, self.level))
        heights = _running_sum(constant * jnp.sin(self.params) * jnp.diff(knots))
        return level + heights - interpolate(knots, heights, jnp.zeros(()))
