"""Choosing between the ray and the full grid as the program runs, where the noise is traced."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrift._core.plan import Plan
from jaxdrift._core.potential import ContinuousField
from jaxdrift._core.reach import Reach
from jaxdrift._numerics.arrays import Point, Scalar
from jaxdrift._numerics.checks import Check, GameError
from jaxdrift.games._continuous import Game
from jaxdrift.solvers._radial.plan import RaySurvey, is_isotropic

Answer = TypeVar("Answer")
Surveys = tuple[RaySurvey, Reach]


def _only_if(condition: Bool[Array, ""], checks: Iterator[Check]) -> Iterator[Check]:
    return (check._replace(passed=check.passed | ~condition) for check in checks)


def _run_if(wanted: Bool[Array, ""], plan: Plan, game: Game, survey: RaySurvey | Reach) -> ContinuousField:
    shapes = jax.eval_shape(plan.run, game, survey)
    return jax.lax.cond(wanted, plan.run, lambda *_: jax.tree.map(jnp.zeros_like, shapes), game, survey)


@dataclasses.dataclass(frozen=True)
class EitherPlan(Plan[Game, Surveys]):
    ray: Plan[Game, RaySurvey]
    grid: Plan[Game, Reach]

    def updates(self, game: Game) -> float:
        return self.grid.updates(game)

    @property
    def reverse_mode_refusal(self) -> GameError | None:
        return self.grid.reverse_mode_refusal or self.ray.reverse_mode_refusal

    def survey(self, game: Game) -> Surveys:
        return self.ray.survey(game), self.grid.survey(game)

    def checks(self, game: Game, survey: Surveys) -> Iterator[Check]:
        on_ray = is_isotropic(game._diffusions[0])
        yield from _only_if(on_ray, self.ray.checks(game, survey[0]))
        yield from _only_if(~on_ray, self.grid.checks(game, survey[1]))

    def run(self, game: Game, survey: Surveys) -> "EitherField":
        on_ray = is_isotropic(jax.lax.stop_gradient(game)._diffusions[0])
        ray, grid = _run_if(on_ray, self.ray, game, survey[0]), _run_if(~on_ray, self.grid, game, survey[1])
        return EitherField(game, ray.request, grid.points, ray, grid, on_ray)


class EitherField(ContinuousField):
    ray: ContinuousField
    grid: ContinuousField
    on_ray: Bool[Array, ""]

    def _ask(self, question: Callable[[ContinuousField], Answer]) -> Answer:
        return jax.lax.cond(
            self.on_ray, lambda ray, _: question(ray), lambda _, grid: question(grid), self.ray, self.grid
        )

    def value(self) -> Scalar:
        return self._ask(lambda field: field.value())

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        return self._ask(lambda field: field.before_deadline(point, theta))

    def stops(self, point: Point, time: Scalar) -> Scalar:
        return self._ask(lambda field: field.stops(point, time))

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return self._ask(lambda field: field.error(point, time)) if self.request.estimate else None

    def differentiable_in_loss(self) -> Bool[Array, ""]:
        return self._ask(lambda field: field.differentiable_in_loss())

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        return self.ray.nodes(time)

    def checks(self) -> Iterator[Check]:
        yield from _only_if(self.on_ray, self.ray.checks())
        yield from _only_if(~self.on_ray, self.grid.checks())
