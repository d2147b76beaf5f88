"""The adapter for a user's own solver, which takes the game and gives φ as a function."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.plan import Cost, Plan
from jaxdrift._core.potential import LimitPotential, Potential
from jaxdrift._core.problem import Problem, Request
from jaxdrift._core.rounds import PerStep
from jaxdrift._core.rounds_potential import Cell, RoundsPotential, known_round
from jaxdrift._numerics.arrays import Count, Point, Scalar, float_type
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.functions import Function
from jaxdrift._numerics.linear import mesh
from jaxdrift.games._common import AbstractGame

PointFunction = Callable[[Float[Array, "*d"], Scalar], Scalar]


def traced_solver(solver: Any, game: AbstractGame) -> Function:
    """The solver's work, as a function with no arguments. It returns φ, and the bound on its error if there is one.

    What those two close over are their arrays, so a query does not repeat the work.
    """
    if any(isinstance(leaf, jax.Array) or hasattr(leaf, "__setitem__") for leaf in jax.tree.leaves(solver)):
        raise ValueError(f"the settings of {type(solver).__name__} are static, so give an array as a tuple")

    def traced(function: PointFunction, name: str) -> Function:
        name = f"{type(solver).__name__}.{name}"
        if not callable(function):
            raise ValueError(f"{name} must return a function of (s, t), not {function!r}")
        point, time = np.zeros(np.shape(game.start), float_type()), np.zeros((), float_type())
        result = Function.of(lambda s, t: jnp.asarray(function(s, t), float_type()), s=point, t=time)
        if (shape := result.program.results.shape) != ():
            raise ValueError(f"the function from {name} must return a scalar for one point, not shape {shape}")
        return result

    def solve(solver: Any, game: AbstractGame) -> tuple[Function, Function | None]:
        phi, error = traced(solver.potential(game), "potential"), solver.error(game)
        return phi, None if error is None else traced(error, "error")

    return Function.of(solve, solver, game)


@dataclasses.dataclass(frozen=True)
class OwnPlan(Plan):
    request: Request
    cost: Cost

    def run(self, problem: Problem, measured: None) -> tuple[Potential, Iterable[Check]]:
        assert problem.own_solver is not None
        phi, bound = problem.own_solver()
        kind = OwnLimitPotential if problem.rounds is None else OwnRoundsPotential
        return kind(problem, self.request, phi, bound if self.request.estimate else None), ()


def _at(function: Function, problem: Problem, point: Point, time: Scalar | Int[Array, ""]) -> Scalar:
    return function(point.reshape(problem.start.shape), time)


class OwnLimitPotential(LimitPotential):
    phi: Function
    bound: Function | None

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        return _at(self.phi, self.problem, point, 1 - theta)

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return None if self.bound is None else jnp.where(time >= 1, 0, _at(self.bound, self.problem, point, time))


class OwnRoundsPotential(RoundsPotential):
    phi: Function
    bound: Function | None

    def _of_cell(self, cell: Cell, played: Count) -> Scalar:
        point = self.problem.origin + self.problem.noise.frame.displacement(cell, played)
        is_over = jnp.asarray(played == self.problem.rounds)
        loss, end = stop_gradient_unless(is_over, (self.problem.loss, point))
        return jnp.where(is_over, loss(end), _at(self.phi, self.problem, point, jnp.where(is_over, 0, played)))

    def value(self) -> Scalar:
        return self.potential(self.problem.origin, jnp.zeros(()))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        return self._of_cell(*self.locate(point, time))

    def following(self, cell: Cell, played: Count) -> PerStep:
        return list(jax.vmap(self._of_cell, (0, None))(cell[None] + self.problem.noise.lattice.offsets, played + 1))

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return None if self.bound is None else _at(self.bound, self.problem, point, time)

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        played, frame = known_round(self.problem, time), self.problem.noise.frame
        cells = mesh([jnp.arange(played * span + 1) for span in frame.lattice.span.tolist()])
        return jnp.broadcast_to(self.problem.origin, cells.shape) + frame.displacement(cells, played)
