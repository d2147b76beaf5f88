"""Choosing between the ray and the full grid as the program runs, where the noise is traced."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._games.continuous import Game
from jaxdrift._radial.plan import RadialPlan, is_isotropic
from jaxdrift._schemes.continuous_field import ContinuousField
from jaxdrift._schemes.interface import Plan
from jaxdrift._validation.arrays import Point, Scalar
from jaxdrift._validation.checks import Check
from jaxdrift._validation.status import Status


@jax.custom_jvp
def _order(noise: Array) -> Int[Array, ""]:
    """How many times the program is being differentiated in the noise."""
    return jnp.zeros_like(noise, int, shape=())


@functools.partial(_order.defjvp, symbolic_zeros=True)
def _order_tangent(primals: tuple[Array], tangents: tuple[Any]) -> Any:
    moves = not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero)
    return _order(*primals) + int(moves), np.zeros((), jax.dtypes.float0)


def _only_if(condition: Bool[Array, ""], checks: Iterator[Check]) -> Iterator[Check]:
    return (check._replace(passed=check.passed | ~condition) for check in checks)


@dataclasses.dataclass(frozen=True)
class EitherPlan(Plan):
    ray: RadialPlan
    grid: Plan
    memory_limit: float

    @property
    def cells(self) -> int:
        return self.grid.cells

    @property
    def time_steps(self) -> int:
        return self.grid.time_steps

    @property
    def arrays(self) -> float:
        return self.grid.arrays + self.ray.arrays * self.ray.cells / self.cells

    @property
    def arrays_per_step(self) -> float:
        return self.grid.arrays_per_step

    def survey(self, game: Game) -> tuple[Any, Any]:
        return self.ray.survey(game), self.grid.survey(game)

    def checks(self, game: Game, survey: tuple[Any, Any]) -> Iterator[Check]:
        return _only_if(~is_isotropic(game._diffusions[0]), self.grid.checks(game, survey[1]))

    def run(self, game: Game, survey: tuple[Any, Any]) -> "EitherField":
        constant, order = jax.lax.stop_gradient(game), _order(game._diffusions)
        # The ray misses the effect of anisotropy. At the origin, symmetry makes that of second order.
        at_origin = (constant._origin == 0).all() & (self.ray.request.region == 0)
        isotropic = is_isotropic(constant._diffusions[0])
        on_ray = isotropic & (order <= at_origin.astype(order.dtype))

        def solved_if(wanted: Array, plan: Plan, survey: Any) -> Any:
            shapes = jax.eval_shape(plan.run, game, survey)
            return jax.lax.cond(wanted, plan.run, lambda *_: jax.tree.map(jnp.zeros_like, shapes), game, survey)

        ray, grid = solved_if(on_ray, self.ray, survey[0]), solved_if(~on_ray, self.grid, survey[1])
        plans = zip((on_ray, ~on_ray), (self.ray, self.grid), survey, strict=True)
        fits = _all_passed(check for used, plan, own in plans for check in _only_if(used, plan.checks(constant, own)))
        return EitherField(game, ray.request, grid.points, ray, grid, on_ray, fits)


def _all_passed(checks: Iterator[Check]) -> Bool[Array, ""]:
    return jnp.stack([check.passed for check in checks]).all()


class EitherField(ContinuousField):
    ray: ContinuousField
    grid: ContinuousField
    on_ray: Bool[Array, ""]
    fits: Bool[Array, ""]

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        return jax.lax.cond(
            self.on_ray, lambda ray, _: question(ray), lambda _, grid: question(grid), self.ray, self.grid
        )

    def value(self) -> Scalar:
        return self._ask(lambda field: field.value())

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        return self._ask(lambda field: field.before_deadline(point, theta))

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return self._ask(lambda field: field.error(point, time)) if self.request.estimate else None

    def differentiable_in_loss(self) -> Bool[Array, ""]:
        return self._ask(lambda field: field.differentiable_in_loss())

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        return self.ray.nodes(time)

    def checks(self) -> Iterator[Check]:
        yield Check(
            self.fits,
            lambda: "delta is too large for the grid, or the loss grows too fast; pass a solver with more points",
            Status.GRID_TOO_COARSE,
        )
        yield from _only_if(self.on_ray, self.ray.checks())
        yield from _only_if(~self.on_ray, self.grid.checks())
