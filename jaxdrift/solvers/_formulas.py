"""Potentials in closed form, as functions of the position and the time to go, θ = 1 − τ > 0.

The paper's table is corrected: its exponential row has an extra 2, and its interval row holds for |s| only.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm as normal
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._core.function_plan import FunctionField, FunctionPlan, PointFunction
from jaxdrift._core.plan import Batch, Plan
from jaxdrift._core.potential import Field, Request
from jaxdrift._core.rounding import position_rounding
from jaxdrift._core.running import solve_by
from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Point, Scalar, float_type
from jaxdrift._numerics.checks import Check, GameError
from jaxdrift._numerics.gaussian import normal_cdf
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.quadrature import gauss, split
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._schedule import Schedule, drift_to_go
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.losses._base import Shape, StructuredLoss
from jaxdrift.solvers._symmetric.planning import has_formula
from jaxdrift.solvers._symmetric.plurality import PluralityPlan


class ClosedForm(Solver):
    """Formulas and quadrature, accurate to rounding.

    They cover `Exponential` and `HalfSpace` in any dimension. In one dimension they also cover every loss whose type
    shows it to be monotone, or symmetric and rising with |s| if δ is constant. The diffusion must be one
    matrix. They cover the limit of `games.multiclass` with its default loss and norm. Any other game is refused.
    """

    _is_exact: ClassVar = True

    def refusal(self, game: AbstractGame) -> str | None:
        if isinstance(game, SymmetricGame):
            return (
                None
                if has_formula(game)
                else "ClosedForm has a formula only for many classes with the default loss and norm"
            )
        if game._terms:
            return f"ClosedForm cannot take {game._terms[0]}; use solvers.HighOrder(), or leave the solver out"
        if isinstance(game, Game) and formula_for(game) is not None:
            return None
        return (
            f"ClosedForm has no formula for the loss {type(game.loss).__name__} in d={game.dimension} with this "
            "norm, delta and diffusion; use solvers.HighOrder(), or leave the solver out"
        )

    def potential(self, game: AbstractGame) -> PointFunction:
        if (refusal := self.refusal(game)) is not None:
            raise GameError(refusal)
        if isinstance(game, SymmetricGame):
            return solve_by(game, PluralityPlan(Request("all")), throw=True).potential
        return jax.tree_util.Partial(_potential, game)

    def cost(self, game: AbstractGame) -> float:
        """A node of the quadrature takes about 150 operations."""
        return 150 * QUADRATURE_NODES

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        return PluralityPlan(request) if isinstance(game, SymmetricGame) else FormulaPlan(self, request)

    def _is_for(self, game: AbstractGame) -> bool:
        return game._is_limit


def _potential(game: Game, s: ArrayLike, t: ArrayLike) -> Scalar:
    formula = formula_for(game)
    assert formula is not None
    return formula(game, jnp.asarray(s, float_type()).reshape(-1), 1 - jnp.asarray(t, float_type()))


class FormulaField(FunctionField):
    @property
    def is_elementwise(self) -> bool:
        return not uses_quadrature(self.game)


@dataclasses.dataclass(frozen=True)
class FormulaPlan(FunctionPlan):
    def run(self, game: AbstractGame, survey: None) -> Field:
        return FormulaField(**vars(super().run(game, survey)))

    def checks(self, game: AbstractGame, survey: None) -> Iterator[Check]:
        assert isinstance(game, Game)
        if uses_quadrature(game):
            nearby = game._loss._sample(game._origin[None] + np.array([[-3.0], [0], [3]]) * game._spread)
            if (rounding := position_rounding(game, (nearby.min(), nearby.max()))) is not None:
                yield rounding.check()


Formula = Callable[[Game, Point, Scalar], Scalar]

_DEVIATIONS = 12
_PANELS = 16
_ORDER = 10
QUADRATURE_NODES = _PANELS * _ORDER


def formula_for(game: Game) -> Formula | None:
    """The formula that the game's types show to apply, if any."""
    shape = game._loss._shape
    if game._picks_variance or game._terms:
        return None
    if Shape.EXPONENTIAL in shape:
        return _exponential
    if Shape.HALF_SPACE in shape:
        return _half_space
    if game.dimension == 1 and Shape.MONOTONE in shape:
        return _monotone
    # Where the weights keep their direction only the integral of δ matters. A reflected sheep feels its timing.
    if isinstance(game.delta, Schedule):
        return None
    if game.dimension == 1 and Shape.RISES_WITH_DISTANCE in shape and game._norm._is_unit_on_line:
        return _interval if Shape.INTERVAL in shape else _reflected
    return None


def uses_quadrature(game: Game) -> bool:
    return formula_for(game) in (_monotone, _reflected)


def _exponential(game: Game, point: Point, theta: Scalar) -> Scalar:
    (rate,) = game._loss._shape_parameters()
    variance = (dot(rate, game._spread) ** 2).sum()
    return jnp.exp(
        dot(rate, point) + theta * variance / 2 - drift_to_go(game._scheduled_delta, theta) * game._norm(-rate)
    )


def _half_space(game: Game, point: Point, theta: Scalar) -> Scalar:
    inward, offset = game._loss._shape_parameters()
    deviation = jnp.sqrt(theta) * jnp.linalg.norm(dot(inward, game._spread))
    return normal_cdf(
        (offset - dot(inward, point) - drift_to_go(game._scheduled_delta, theta) * game._norm(inward)) / deviation
    )


def _monotone(game: Game, point: Point, theta: Scalar) -> Scalar:
    """The weights keep one sign, so the drift is constant and the final position is Gaussian."""
    downhill = jnp.where(game._loss._rising() > 0, -1.0, 1.0)
    loss, origin = game._near_start(game._loss)
    mean = (point if origin is None else point - origin)[0] + drift_to_go(
        game._scheduled_delta, theta
    ) * downhill * game._norm(downhill)
    deviation = jnp.sqrt(theta) * game._spread[0, 0]
    reach = _DEVIATIONS * deviation
    return _expected_loss(loss, lambda r: normal.pdf(r, mean, deviation), mean - reach, mean + reach, jnp.zeros(0))


def _in_deviations(game: Game, point: Point, theta: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The deviation of the motion to come, and in those units the distance from 0 and the drift to come."""
    deviation = jnp.sqrt(theta) * game._spread[0, 0]
    # φ has zero slope at 0, so either branch gives its derivatives there. `abs` would lose the second.
    distance = jnp.where(point[0] < 0, -point[0], point[0])
    return deviation, distance / deviation, drift_to_go(game._scheduled_delta, theta) / deviation


def _interval(game: Game, point: Point, theta: Scalar) -> Scalar:
    deviation, distance, drift = _in_deviations(game, point, theta)
    width = game._loss._shape_parameters()[0] / deviation
    return normal_cdf(distance - width - drift) + jnp.exp(-2 * width * drift) * normal_cdf(drift - width - distance)


def _reflected(game: Game, point: Point, theta: Scalar) -> Scalar:
    """Sheep drift towards 0, so |s| has the density (18) of a falling particle above a reflecting floor."""
    deviation, distance, drift = _in_deviations(game, point, theta)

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
    return _expected_loss(game._loss, density, low * deviation, high * deviation, layer * deviation)


def _expected_loss(
    loss: StructuredLoss, density: Callable[[Array], Array], low: Scalar, high: Scalar, cuts: Float[Array, " cuts"]
) -> Scalar:
    low, high, cuts = jax.lax.stop_gradient((low, high, cuts))
    panels = split((low + high) / 2, (high - low) / _PANELS, _PANELS // 2, jnp.concatenate([loss._breakpoints(), cuts]))
    nodes, weights, losses = panels.sample(lambda s: loss._sample(s[..., None]), gauss(_ORDER))
    # The masses add up to 1, unless the nodes are so far from the origin that they round.
    masses = weights * density(nodes)
    return (masses * losses).sum() / masses.sum()
