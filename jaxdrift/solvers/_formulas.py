"""Potentials in closed form, as functions of the position and the time to go, θ = 1 − τ > 0.

The paper's table is corrected: its exponential row has an extra 2, and its interval row holds for |s| only.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm as normal
from jaxtyping import Array, Float

from jaxdrift._core.plan import Batch, Cost, Plan
from jaxdrift._core.potential import LimitPotential, Potential, finite_point
from jaxdrift._core.problem import LimitProblem, Problem, Request, ScoresProblem
from jaxdrift._core.rounding import position_rounding
from jaxdrift._core.solver import Scheme
from jaxdrift._numerics.arrays import Point, Scalar, epsilon
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.gaussian import normal_cdf
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.quadrature import gauss, split
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._symmetric.limit import score_nodes

Formula = Callable[[Problem, Point, Scalar], Scalar]

_DEVIATIONS = 12
_PANELS = 16
_ORDER = 10


def formula_for(problem: Problem) -> Formula | None:
    """The formula that the game's types show to apply, if any."""
    facts = problem.loss.facts
    if problem.rounds is not None or problem.noise.picks_variance or problem.terms:
        return None
    if problem.is_symmetric:
        return _plurality if facts.is_default and getattr(problem.norm, "is_edge", False) else None
    if facts.is_exponential:
        return _exponential
    if facts.is_half_space:
        return _half_space
    if problem.dimension == 1 and facts.is_monotone:
        return _monotone
    # Where the weights keep their direction only the integral of δ matters. A reflected sheep feels its timing.
    if (
        problem.dimension == 1
        and facts.rises_with_distance
        and problem.norm.is_unit_on_line
        and not problem.delta.switches
    ):
        return _interval if facts.is_interval else _reflected
    return None


def _plurality(problem: ScoresProblem, point: Point, theta: Scalar) -> Scalar:
    """Many classes. With the edge norm the drift is constant, so the scores are independent and normal."""
    leads = (point[0] - point[1:] + problem.scheduled_delta.to_go(theta)) * jnp.sqrt(len(point) / theta)
    # The sheep that lose from a long lead have an own score of about minus half of it.
    centre = jax.lax.stop_gradient(-jnp.clip(leads.min(), 0, 80) / 2)
    own = centre + np.linspace(-10, 10, 201)
    losing = -jnp.expm1(log_ndtr(own[:, None] + leads[None]).sum(1))
    return (losing * jnp.exp(-own * own / 2)).sum() * (0.1 / np.sqrt(2 * np.pi))


def _exponential(problem: LimitProblem, point: Point, theta: Scalar) -> Scalar:
    (rate,) = problem.loss.parameters()
    variance = (dot(rate, problem.noise.spread) ** 2).sum()
    return jnp.exp(dot(rate, point) + theta * variance / 2 - problem.scheduled_delta.to_go(theta) * problem.norm(-rate))


def _half_space(problem: LimitProblem, point: Point, theta: Scalar) -> Scalar:
    inward, offset = problem.loss.parameters()
    deviation = jnp.sqrt(theta) * jnp.linalg.norm(dot(inward, problem.noise.spread))
    return normal_cdf(
        (offset - dot(inward, point) - problem.scheduled_delta.to_go(theta) * problem.norm(inward)) / deviation
    )


def _monotone(problem: LimitProblem, point: Point, theta: Scalar) -> Scalar:
    """The weights keep one sign, so the drift is constant and the final position is Gaussian."""
    downhill = jnp.where(problem.loss.rising() > 0, -1.0, 1.0)
    loss, origin = problem.near_start(problem.loss)
    drift = problem.scheduled_delta.to_go(theta) * downhill * problem.norm(downhill)
    mean = (point if origin is None else point - origin)[0] + drift
    deviation = jnp.sqrt(theta) * problem.noise.spread[0, 0]
    if loss.facts.is_ramp:
        return _expected_ramp(loss, mean, deviation, downhill)
    reach = _DEVIATIONS * deviation
    return _expected_loss(loss, lambda r: normal.pdf(r, mean, deviation), mean - reach, mean + reach, jnp.zeros(0))


def _expected_ramp(loss: Payoff, mean: Scalar, deviation: Scalar, downhill: Scalar) -> Scalar:
    """Each gap adds its rise times the mean of Φ(z) over it, where Φ(z) is the chance to end uphill of a place.

    That mean is Δ(zΦ + Φ′)/Δz. Only a loss that falls with s may have a slope beyond its knots.
    """
    knots, heights, outer_slope = loss.parameters()
    z = (knots - mean) * downhill / deviation
    chances = normal_cdf(z)
    integrals = z * chances + normal.pdf(jnp.clip(z, -40, 40))
    widths = jnp.diff(knots) * downhill / deviation
    # A difference of integrals loses its digits where the chance hardly changes, and there the mean of its ends serves.
    is_level = (abs(widths) < 2 * epsilon() ** (1 / 3)) | (jnp.minimum(z[1:], z[:-1]) > 8)
    shares = jnp.where(is_level, (chances[1:] + chances[:-1]) / 2, jnp.diff(integrals) / widths)
    least = jnp.where(downhill > 0, heights[-1], heights[0])
    return least - downhill * (jnp.diff(heights) * shares).sum() + outer_slope * deviation * integrals[0]


def _in_deviations(problem: LimitProblem, point: Point, theta: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The deviation of the motion to come, and in those units the distance from 0 and the drift to come."""
    deviation = jnp.sqrt(theta) * problem.noise.spread[0, 0]
    # φ has zero slope at 0, so either branch gives its derivatives there. `abs` would lose the second.
    distance = jnp.where(point[0] < 0, -point[0], point[0])
    return deviation, distance / deviation, problem.scheduled_delta.to_go(theta) / deviation


def _interval(problem: LimitProblem, point: Point, theta: Scalar) -> Scalar:
    deviation, distance, drift = _in_deviations(problem, point, theta)
    width = problem.loss.parameters()[0] / deviation
    return normal_cdf(distance - width - drift) + jnp.exp(-2 * width * drift) * normal_cdf(drift - width - distance)


def _reflected(problem: LimitProblem, point: Point, theta: Scalar) -> Scalar:
    """Sheep drift towards 0, so |s| has the density (18) of a falling particle above a reflecting floor."""
    deviation, distance, drift = _in_deviations(problem, point, theta)

    def density(position: Array) -> Array:
        r = position / deviation
        # Each exponential factor is merged with its Gaussian, since alone it can overflow.
        mirrored = jnp.exp(2 * distance * drift + normal.logpdf(r + distance + drift))
        settled = 2 * drift * jnp.exp(log_ndtr(drift - r - distance) - 2 * r * drift)
        return (normal.pdf(r - distance + drift) + mirrored + settled) / deviation

    centre = jnp.maximum(distance - drift, 0)
    low, high = jnp.maximum(centre - _DEVIATIONS, 0), centre + _DEVIATIONS
    # A strong drift packs the sheep into a thin layer on the floor, which needs panels of its own.
    layer = np.array([1.0, 2.5, 5, 10, 20]) / jnp.maximum(drift, 1)
    return _expected_loss(problem.loss, density, low * deviation, high * deviation, layer * deviation, floor=0.0)


def _expected_loss(
    loss: Payoff,
    density: Callable[[Array], Array],
    low: Scalar,
    high: Scalar,
    cuts: Float[Array, " cuts"],
    floor: float = -math.inf,
) -> Scalar:
    # A loss that grows fast moves the paths that matter out of that window, which then widens to hold them.
    probes = (low + high) / 2 + (high - low) * np.linspace(-1.5, 1.5, 19)
    shares = abs(loss.sample(probes[:, None])) * density(probes)
    peak = probes[jnp.where(jnp.isfinite(shares) & (probes >= floor), shares, 0).argmax()]
    peak = jnp.where(jnp.nanmax(shares) > 0, peak, (low + high) / 2)
    reach = (high - low) * 0.35
    low, high = jnp.maximum(jnp.minimum(low, peak - reach), floor), jnp.maximum(high, peak + reach)
    low, high, cuts = jax.lax.stop_gradient((low, high, cuts))
    panels = split((low + high) / 2, (high - low) / _PANELS, _PANELS // 2, jnp.concatenate([loss.breakpoints(), cuts]))
    _, weights, values = panels.sample(lambda s: jnp.stack([density(s), loss.sample(s[..., None])]), gauss(_ORDER))
    # The masses add up to 1, unless the nodes are so far from the origin that they round.
    masses, losses = weights * values[0], values[1]
    return (masses * losses).sum() / masses.sum()


class ClosedForm(Scheme):
    """Formulas and quadrature, accurate to rounding.

    They cover `Exponential` and `HalfSpace` in any dimension. In one dimension they also cover every loss whose type
    shows it to be monotone, or symmetric and rising with |s| if δ is constant. The diffusion must be one
    matrix. They cover the limit of `games.multiclass` with its default loss and norm. Any other game is refused.
    """

    _is_exact: ClassVar = True
    _is_formula: ClassVar = True
    _takes_scores: ClassVar = True

    def _refusal(self, problem: Problem) -> str | None:
        if formula_for(problem) is not None:
            return None
        if problem.is_symmetric:
            return "ClosedForm has a formula only for many classes with the default loss and norm"
        cause = f"cannot take {problem.terms[0]}" if problem.terms else "has no formula for this loss"
        cause += "" if problem.terms else f" in d={problem.dimension} with this norm, delta and diffusion"
        return f"ClosedForm {cause}; use solvers.HighOrder(), or leave the solver out"

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        # A node of the quadrature takes about 150 operations.
        updates = 1e4 * problem.dimension if problem.is_symmetric else 150 * _PANELS * _ORDER
        return FormulaPlan(request, Cost(updates, 8 * epsilon()))


@dataclasses.dataclass(frozen=True)
class FormulaPlan(Plan):
    request: Request
    cost: Cost

    def measure(self, problem: Problem) -> tuple[None, Iterable[Check]]:
        if formula_for(problem) not in (_monotone, _reflected):
            return None, ()
        nearby = problem.loss.sample(problem.origin[None] + np.array([[-3.0], [0], [3]]) * problem.noise.spread)
        rounding = position_rounding(problem, (nearby.min(), nearby.max()))
        return None, () if rounding is None else [rounding.check()]

    def run(self, problem: Problem, measured: None) -> tuple[Potential, Iterable[Check]]:
        return FormulaPotential(problem, self.request), ()


class FormulaPotential(LimitPotential):
    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        formula = formula_for(self.problem)
        assert formula is not None
        return formula(self.problem, point, theta)

    @property
    def is_elementwise(self) -> bool:
        return formula_for(self.problem) in (_exponential, _half_space, _interval)

    def region_check(self, point: Point, time: Scalar) -> Check:
        return finite_point(point) if self.problem.is_symmetric else super().region_check(point, time)

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        if self.problem.is_symmetric:
            return score_nodes(self.problem, self.request, math.sqrt(2 / self.problem.dimension))
        return super().nodes(time)
