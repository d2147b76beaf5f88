"""One round of recursion (2): its value, and both players' best moves.

Each takes `following`, the potential after the round at s + z for each step z, as a list of arrays over s.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.envelope import Support, best_fair_draw, support
from jaxdrift._native.chain import Stage
from jaxdrift._numerics.arrays import Matrix, Point, Values, epsilon, real
from jaxdrift._numerics.failures import non_negative
from jaxdrift._numerics.kinks import magnitude
from jaxdrift._numerics.linear import combine, inverse, shifted, total
from jaxdrift.norms._base import Components, Gauge
from jaxdrift.steps._draws import MOST_SUBSETS
from jaxdrift.steps._lattice import Lattice, simplex

Stacked = Float[Array, "rows *points"]
# A score for a subset of the steps, and the weights or the chances that go with it.
Scored = tuple[Values, Stacked]
PerStep = list[Values]
# The potential after each step, or the block of the lattice that holds them all.
Later = PerStep | Array


# On a line, the simplex method is quicker than trying every pair from about this many steps on.
_MANY_ON_A_LINE = 9


class LineRound(eqx.Module):
    """(5) for two steps, where every norm is a multiple of the rise plus a multiple of its size."""

    skew: Values
    pull: Values
    kernel = "line round"

    def value(self, following: PerStep) -> Values:
        first, second = following
        rise = second - first
        # The plain mean keeps a symmetric potential symmetric to the last bit.
        return (first + second) * 0.5 + self.skew * rise - self.pull * magnitude(rise)

    def back(self, potential: Float[Array, " cells"]) -> Float[Array, " cells-1"]:
        return self.value([potential[:-1], potential[1:]])


class Round(eqx.Module):
    """A round, in the coordinates of the lattice. `to_weights` takes the slopes along them to the weights, and
    `zero_step` is where a step of zero would lead. δ is one number, or has one for each cell."""

    lattice: Lattice = eqx.field(static=True)
    delta: Values
    norm: Gauge
    to_weights: Matrix
    zero_step: Point

    @property
    def kernel(self) -> str:
        return f"plane round {self.norm.kernel}"

    def simplified(self) -> "Round | LineRound":
        """A rule with the same `value` and `back`."""
        if len(self.lattice.offsets) > 2:
            return self
        odd, even = self.norm.on_line(self.to_weights[0, 0])
        return LineRound(self.zero_step[0] - 0.5 - self.delta * odd, self.delta * even)

    def following(self, potential: Float[Array, "*outer"]) -> PerStep:
        return [shifted(potential, offset, self.lattice.span) for offset in self.lattice.offsets]

    def back(self, potential: Float[Array, "*outer"]) -> Float[Array, "*inner"]:
        """The potential one round earlier, on a block of the lattice that is a span shorter."""
        return self.value(self.following(potential)) if self.lattice.is_simplex else _least_bound(self, potential)

    def value(self, following: PerStep) -> Values:
        if len(following) == 2:
            return self.simplified().value(following)
        if not self.lattice.is_simplex:
            return _least_bound(self, following)
        slopes = _rises(following)
        return following[0] + (combine(self.zero_step, slopes) - self.delta * self.norm.of(self._weights(slopes)))

    def weights(self, following: PerStep) -> Components:
        """The shepherd's w*."""
        if self.lattice.is_simplex:
            return self._weights(_rises(following))
        # At δ = 0 planes that meet above the origin tie. The steepest gives the derivative in δ from the right.
        delta = jnp.where(self.delta == 0, epsilon() ** 0.5 / abs(self.to_weights).max(), self.delta)
        if self._has_many_steps:
            slopes = self._worst_support(following, delta).slopes
            return self._weights(list(jnp.moveaxis(slopes, -1, 0)))
        return list(self._best_plane(lambda plane: self._bound(plane, following, delta)))

    def drift(self, weights: Components) -> Components:
        """The mean step with which the adversary just meets constraint (1)."""
        return [self.delta * component for component in self.norm.direction(weights)]

    def probabilities(self, following: PerStep, weights: Components) -> PerStep:
        """The adversary's chance of each step: of all with the mean `drift`, those with the highest mean potential."""
        drift = self.drift(weights)
        target = [rest - combine(row, drift) for rest, row in zip(self.zero_step, self.to_weights.T, strict=True)]
        if self._has_many_steps:
            chances = support(self.lattice, following, jnp.stack(target, -1)).chances
            return list(non_negative(jnp.moveaxis(chances, -1, 0)))

        def candidate(plane: Array) -> Scored:
            chances = _times(plane.T, [jnp.ones_like(target[0]), *target])
            mean_rise = combine(chances[1:], _rises(following))
            return jnp.where(chances.min(0) > -256 * epsilon(), -mean_rise, jnp.inf), chances

        return list(non_negative(self._best_plane(candidate)))

    @property
    def _has_many_steps(self) -> bool:
        return not self.lattice.takes_drift or (
            self.lattice.dimension == 1 and len(self.lattice.offsets) >= _MANY_ON_A_LINE
        )

    def _worst_support(self, following: PerStep, delta: Values) -> Support:
        """The envelope is concave, so on a line the shepherd's choice of drift is one of the two furthest."""

        def at(mean: Float[Array, "*#points d"]) -> Support:
            return support(self.lattice, following, jnp.broadcast_to(mean, (*following[0].shape, mean.shape[-1])))

        if self.lattice.dimension > 1:
            return at(self.zero_step)
        odd, even = self.norm.on_line(self.to_weights[0, 0])
        both = jax.vmap(at)(jnp.stack([self.zero_step[0] - delta * (odd + side * even) for side in (1, -1)])[..., None])
        is_lower = both.height[0] <= both.height[1]
        slopes, chances = (jnp.where(is_lower[..., None], part[0], part[1]) for part in both[1:])
        return Support(both.height.min(0), slopes, chances)

    def _weights(self, slopes: Components) -> Components:
        return [combine(row, slopes) for row in self.to_weights]

    def _bound(self, plane: Array, following: PerStep, delta: Values) -> Scored:
        """What the shepherd secures, less following[0], with the slope of the plane through one subset of the steps."""
        rises = _rises(following)
        slopes = [combine(row[1:], rises) for row in plane[1:]]
        offsets = real(self.lattice.offsets)
        worst = -combine(offsets[0] - self.zero_step, slopes)
        for rise, offset in zip(rises, offsets[1:], strict=True):
            worst = jnp.maximum(worst, rise - combine(offset - self.zero_step, slopes))
        return worst - delta * self.norm.of(self._weights(slopes)), _times(self.to_weights, slopes)

    def _best_plane(self, candidate: Callable[[Array], Scored]) -> Stacked:
        """What comes with the least score that `candidate` gives any subset of the steps.

        It is one array, chosen in a real loop. Given separate arrays, XLA computes the scores again for each, rounds
        them differently, and at a tie mixes two subsets.
        """

        def keep_better(best: Scored, plane: Array) -> tuple[Scored, None]:
            score, other = candidate(plane)
            return (jnp.minimum(best[0], score), jnp.where(best[0] <= score, best[1], other)), None

        planes = jnp.asarray(self.lattice.planes)
        score, first = candidate(planes[0])
        if len(planes) == 1:
            return first
        worst = jnp.full_like(score, jnp.inf), jnp.full_like(first, jnp.nan)
        return jax.lax.scan(keep_better, worst, planes)[0][1]


class VaryingRound(Stage):
    """For a kernel: d + 1 steps, and a δ for each cell. It follows the round `unit(rule)`."""

    zero_step: Point
    delta: Values
    scalars: ClassVar = ("zero_step",)

    @staticmethod
    def unit(rule: Round) -> Round | LineRound:
        """The round that takes the norm of the weights off the first step's potential, and does nothing else."""
        return Round(rule.lattice, jnp.ones(()), rule.norm, rule.to_weights, 0 * rule.zero_step).simplified()

    @property
    def kernel(self) -> str:
        return f"varying {'line' if self.zero_step.shape[-1] == 1 else 'plane'} round"

    def after(self, later: Float[Array, "*outer"], before: Values) -> Values:
        following = [shifted(later, offset, 1) for offset in simplex(later.ndim).offsets]
        return following[0] + (combine(self.zero_step, _rises(following)) + self.delta * (before - following[0]))


def _times(matrix: Float[Array, "rows columns"], fields: Sequence[Values]) -> Stacked:
    return combine(matrix.T.reshape(matrix.T.shape + (1,) * fields[0].ndim), [field[None] for field in fields])


def _rises(following: PerStep) -> list[Values]:
    return [value - following[0] for value in following[1:]]


def _per_step(rule: Round, later: Later) -> PerStep:
    return later if isinstance(later, list) else rule.following(later)


@jax.custom_jvp
def _least_bound(rule: Round, later: Later) -> Values:
    """(2) for any step set. A branch that is given a block, and not a copy for each step, reads it in place."""

    def general(later: Later) -> Values:
        following = _per_step(rule, later)
        if rule._has_many_steps:
            return rule._worst_support(following, rule.delta).height
        return _over_planes(rule, following)

    lattice = rule.lattice
    if lattice.origin is None or lattice.dimension == 1 or lattice.subsets > MOST_SUBSETS:
        return general(later)
    # With no drift, the adversary's best distribution is one of a few that are known beforehand.
    is_fair = (rule.delta == 0).all() & (abs(rule.zero_step - np.array(lattice.origin)).max() <= 64 * epsilon())
    return jax.lax.cond(is_fair, lambda later: best_fair_draw(lattice, _per_step(rule, later)), general, later)


def _over_planes(rule: Round, following: PerStep) -> Values:
    """Every plane's slope is a legal choice of weights, and the best choice is among them. The loop of `_best_plane`
    would find the same, and takes a third longer on a line."""
    planes = jnp.asarray(rule.lattice.planes)

    def bound(plane: Array) -> Values:
        return rule._bound(plane, following, rule.delta)[0]

    least, _ = jax.lax.scan(
        lambda least, plane: (jnp.minimum(least, bound(plane)), None), bound(planes[0]), planes[1:], unroll=3
    )
    return following[0] + least


@_least_bound.defjvp
def _least_bound_tangent(primals: tuple[Round, Later], tangents: tuple[Round, Later]) -> tuple[Values, Values]:
    # The envelope theorem. Differentiating the winning plane would, at a tie, weigh the steps with negative
    # "probabilities", and those grow exponentially over the rounds.
    rule, following = primals[0], _per_step(*primals)
    weights = rule.weights(following)
    chances = rule.probabilities(following, weights)

    def payoff(rule: Round, later: Later) -> Values:
        mean_cell = [combine(axis, chances) for axis in rule.lattice.offsets.T.astype(float).tolist()]
        slopes = [combine(row, weights) for row in inverse(rule.to_weights)]
        work = total((rest - cell) * slope for rest, cell, slope in zip(rule.zero_step, mean_cell, slopes, strict=True))
        return combine(chances, _per_step(rule, later)) + work - rule.delta * rule.norm.of(weights)

    return _least_bound(*primals), jax.jvp(payoff, primals, tangents)[1]
