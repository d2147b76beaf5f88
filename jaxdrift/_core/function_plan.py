"""Running a solver that gives φ as a function."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdrift._core.plan import Plan
from jaxdrift._core.potential import NODES_PER_AXIS, ContinuousField, Field, Request
from jaxdrift._core.rounds_potential import Cell, DiscreteField
from jaxdrift._numerics.arrays import Count, Point, Scalar, float_type
from jaxdrift._numerics.digests import digest_of_call
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.linear import mesh
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._rounds import PerStep
from jaxdrift.losses._base import loss_at

PointFunction = Callable[[Float[Array, "*d"], Scalar], Scalar]


class GivesFunctions(Protocol):
    def potential(self, game: AbstractGame) -> PointFunction: ...
    def error(self, game: AbstractGame) -> PointFunction | None: ...
    def cost(self, game: AbstractGame) -> float: ...


@dataclasses.dataclass(frozen=True)
class FunctionPlan(Plan[AbstractGame, None]):
    """`code` is a digest of what the solver computes, which may change with anything that it reads."""

    solver: GivesFunctions
    request: Request
    code: str | None = None

    def with_code(self, game: AbstractGame) -> "FunctionPlan":
        def query(game: AbstractGame) -> tuple[Scalar, Scalar | None]:
            field = self.run(game, None)
            return field.value(), field.error(game._origin, jnp.zeros(()))

        return dataclasses.replace(self, code=digest_of_call(query, game))

    def survey(self, game: AbstractGame) -> None:
        return None

    def updates(self, game: AbstractGame) -> float:
        return self.solver.cost(game)

    def run(self, game: AbstractGame, survey: None) -> Field:
        # A GPU's products would otherwise keep only three digits.
        with jax.default_matmul_precision("highest"):
            phi = _as_pytree(self.solver.potential(game), game, f"{type(self.solver).__name__}.potential")
            error = self.solver.error(game) if self.request.estimate else None
            bound = None if error is None else _as_pytree(error, game, f"{type(self.solver).__name__}.error")
        if isinstance(game, Game):
            return FunctionField(game, self.request, NODES_PER_AXIS.get(game.dimension, 3), phi, bound)
        assert isinstance(game, DiscreteGame)
        rounds = None if self.request.times == "all" else tuple(map(int, self.request.times))
        return DiscreteFunctionField(game, rounds, self.request.shown_region, phi, bound)


def _as_pytree(function: PointFunction, game: AbstractGame, name: str) -> PointFunction:
    """What the function closes over becomes its leaves, so that a query does not repeat the solver's work."""
    if not callable(function):
        raise ValueError(f"{name} must return a function of (s, t), not {function!r}")

    def scalar(s: Array, t: Scalar) -> Scalar:
        if (result := jnp.asarray(function(s, t), float_type())).shape != ():
            raise ValueError(f"the function from {name} must return a scalar for one point, not shape {result.shape}")
        return result

    traced = jax.make_jaxpr(scalar)(jnp.zeros(game.start.shape, float_type()), jnp.zeros((), float_type()))
    program = traced.jaxpr
    return jax.tree_util.Partial(lambda leaves, s, t: jax.core.eval_jaxpr(program, leaves, s, t)[0], traced.consts)


def _at(function: PointFunction, game: AbstractGame, point: Point, time: Scalar | Int[Array, ""]) -> Scalar:
    return function(point.reshape(game.start.shape).astype(float_type()), time.astype(float_type()))


class FunctionField(ContinuousField):
    phi: PointFunction
    bound: PointFunction | None

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        return _at(self.phi, self.game, point, 1 - theta)

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return None if self.bound is None else jnp.where(time >= 1, 0, _at(self.bound, self.game, point, time))


class DiscreteFunctionField(DiscreteField):
    phi: PointFunction
    bound: PointFunction | None

    def _of_cell(self, cell: Cell, played: Count) -> Scalar:
        point, is_over = self.game._origin + self.game._frame.displacement(cell, played), played == self.game.rounds
        final = loss_at(*stop_gradient_unless(jnp.asarray(is_over), (self.game._loss, point)))
        return jnp.where(is_over, final, _at(self.phi, self.game, point, jnp.where(is_over, 0, played)))

    def value(self) -> Scalar:
        return self.potential(self.game._origin, jnp.zeros(()))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        return self._of_cell(*self.locate(point, time))

    def following(self, cell: Cell, played: Count) -> PerStep:
        return list(jax.vmap(self._of_cell, (0, None))(cell[None] + self.game._lattice.offsets, played + 1))

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return None if self.bound is None else _at(self.bound, self.game, point, time)

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        played = self.known_round(time)
        cells = mesh([jnp.arange(played * span + 1) for span in self.game._lattice.span.tolist()])
        return jnp.broadcast_to(self.game._origin, cells.shape) + self.game._frame.displacement(cells, played)
