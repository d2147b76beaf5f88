"""A region of the user's own, as the level set of a function."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import Matrix, Point, Scalar, float_type
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.functions import Function, Parametrised, name_of
from jaxdrift._numerics.gaussian import normal_cdf
from jaxdrift._numerics.kinks import negligible, root
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.modules import as_parameters, printed, unchecked
from jaxdrift._numerics.tables import short_sum
from jaxdrift.losses._base import evaluate
from jaxdrift.losses._payoff import Facts, StructuredLoss, indicator

_NEWTON_STEPS = 12
# In deviations of the blur. A steep level would throw a longer step so far that the search could not return.
_LONGEST_STEP = 2.0
# In deviations of the blur. A normal tail beyond it is 10⁻¹⁵.
_FAR = 8.0


class Region(StructuredLoss):
    """1 where `level(s, params) > 0` and 0 elsewhere, in any dimension, with gradients in `params`.

    `level` is continuous, and has a slope where it is zero. Parts of the boundary should lie several of a solver's
    cells apart, and a region that is mostly thinner than a cell is refused.
    """

    level: Parametrised = eqx.field(static=True)
    params: PyTree
    _facts: ClassVar[Facts] = Facts(is_staircase=True, may_be_thin=True)

    def __init__(self, level: Parametrised, params: PyTree = None):
        if not callable(level):
            raise ValueError(f"level must be a function of (s, params), not {level!r}")
        self.level, self.params = level, as_parameters(params, "params")

    def __repr__(self) -> str:
        return printed(f"Region[{name_of(self.level)}]", {"params": self.params})

    _dimension: ClassVar[None] = None

    def _function(self, s: Array) -> ArrayLike:
        return self.level(s, self.params)

    def _level(self, point: Point) -> Scalar:
        return evaluate(self._function, point)

    def _lowered(self, dimension: int) -> StructuredLoss:
        level = Function.of(Region._level, self, s=np.ones(dimension, float_type()))
        return unchecked(Region, level=_traced_level, params=level)

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        level, slope = jax.value_and_grad(self._level)(point)
        margin = jnp.nan_to_num(slack * short_sum(abs(slope)), posinf=0)
        return jnp.where(jnp.isnan(level), jnp.nan, indicator(level > margin))

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        return [self._level(point)[None]]

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        """Φ of the signed distance to the boundary, in deviations of the blur."""
        constant, fixed_point, fixed_spread = jax.lax.stop_gradient((self, point, spread))
        level = constant._level(fixed_point)

        def newton(move: Point, _: None) -> tuple[Point, None]:
            return move + jnp.nan_to_num(constant._towards_boundary(fixed_point, fixed_spread, move)[0]), None

        # A level can be undefined, or have no slope, on the way. So the search has no derivative, and is made again
        # with one only from where it is known to end on the boundary.
        found = jax.lax.scan(newton, jnp.zeros_like(point), length=_NEWTON_STEPS)[0]
        rest, _ = constant._towards_boundary(fixed_point, fixed_spread, found)
        near = (short_sum(rest * rest) < 1e-2) & (short_sum(found * found) < _FAR**2)
        moving, point, spread = stop_gradient_unless(near, (self, point, spread))
        for _ in range(2):
            rest, normal = moving._towards_boundary(point, spread, found)
            found = found + rest
        along = -short_sum(found * normal)
        # Past a corner the way to the boundary is not along its normal.
        across = found + along * normal
        distance = jnp.where(abs(along) > 1e-3, jnp.sign(level) * root(along * along + short_sum(across**2)), along)
        return jnp.where(near, normal_cdf(jnp.where(near, distance, 0)), constant._at(fixed_point, 0.0))

    def _towards_boundary(self, point: Point, spread: Matrix, move: Point) -> tuple[Point, Point]:
        """Newton's step from point + spread @ move, and the unit normal there. The step is NaN with no slope."""
        level, slope = jax.value_and_grad(lambda move: self._level(point + dot(move, spread.T)))(move)
        size = root(short_sum(slope * slope))
        size = jnp.where(size > negligible(size), size, jnp.nan)
        return -jnp.clip(level / size, -_LONGEST_STEP, _LONGEST_STEP) * (slope / size), slope / size


def _traced_level(s: Array, level: Function) -> Scalar:
    return level(s.reshape(-1))
