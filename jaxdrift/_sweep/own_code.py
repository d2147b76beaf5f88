"""The user's own code in a sweep, traced, so that a digest can tell whether it has changed."""

import functools
import uuid

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, PyTree

from jaxdrift._core.plan import Plan
from jaxdrift._core.problem import Request, lower
from jaxdrift._core.solver import Solver, plan_for, with_solver
from jaxdrift._numerics.arrays import Point, Scalar, float_type
from jaxdrift._numerics.checks import GameError
from jaxdrift._numerics.functions import OPAQUE, digest_of
from jaxdrift._sweep.groups import Group
from jaxdrift._sweep.plain import is_own, own_parts
from jaxdrift._sweep.record import UNKNOWN_CODE
from jaxdrift.games._coefficients import Coefficient
from jaxdrift.games._common import AbstractGame
from jaxdrift.losses import Loss, Region
from jaxdrift.losses._base import declared_breakpoints, evaluate, takes_time
from jaxdrift.losses._lowering import is_structured
from jaxdrift.norms import Norm

Part = Loss | Norm | Coefficient


def code_digest(groups: list[Group]) -> str | None:
    """A digest of the user's own code in these groups, each part in its game's dimension; None if there is none."""
    programs, seen = [], set()
    for group in groups:
        for part in () if group.fault else own_parts(group.template):
            if (key := (id(part), group.template.dimension)) not in seen:
                seen.add(key)
                programs.append(_traced(part, group.template.dimension, bool(group.description.gradients)))
        if group.is_solvable and is_own(group.solver):
            try:
                plan = plan_for(group.solver, group.stand_in, group.problem, Request(), group.batch)
            except GameError:
                continue  # The group meets this fault again when it is solved.
            programs.append(jax.make_jaxpr(functools.partial(_value_by, group.solver, plan))(group.stand_in))
    if any(OPAQUE.search(str(traced)) for traced in programs):
        return UNKNOWN_CODE + uuid.uuid4().hex
    return digest_of(programs) if programs else None


def _value_by(solver: Solver, plan: Plan, game: AbstractGame) -> Scalar:
    problem = with_solver(lower(game, check=False), game, solver)
    return plan.run(problem, plan.measure(problem)[0])[0].value()


def _traced(part: Part, dimension: int, with_gradients: bool) -> ClosedJaxpr:
    def function(part: Part, point: Point) -> Scalar:
        if isinstance(part, Loss) and is_structured(part) and not isinstance(part, Region):
            return part._at(point, 0.0)
        with jax.default_matmul_precision("highest"):
            if isinstance(part, Coefficient):
                return part._at(point[1:], point[0]).sum()
            if isinstance(part, Norm):
                return jnp.asarray(part(point), float_type())
            if isinstance(part, Region) and type(part).__call__ is Region.__call__:
                return evaluate(part._function, point)
            return evaluate(part, point[1:], point[0]) if takes_time(part) else evaluate(part, point)

    def everything(part: Part, point: Point) -> PyTree[Array]:
        # A rule for derivatives shows only in a derivative.
        result = (jax.value_and_grad(function, (0, 1)) if with_gradients else function)(part, point)
        return result, declared_breakpoints(part) if isinstance(part, Loss) else None

    has_time = isinstance(part, Coefficient) or takes_time(part)
    return jax.make_jaxpr(everything)(part, np.ones(dimension + has_time, float_type()))
