"""Digests of what the user's own code computes, by which a sweep notices that it was edited."""

import re
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, PyTree

from jaxdrift._games.coefficients import Coefficient
from jaxdrift._schemes.plan import Request
from jaxdrift._schemes.solver import Solver
from jaxdrift._storage.plain import is_own, own_parts
from jaxdrift._sweeps.groups import Group
from jaxdrift._validation.arrays import Point, Scalar, float_type
from jaxdrift._validation.digests import digest_of
from jaxdrift._validation.functions import evaluate
from jaxdrift._validation.status import GameError
from jaxdrift.losses import Loss, Region
from jaxdrift.losses._base import structured
from jaxdrift.norms import Norm

Part = Loss | Norm | Coefficient

# What these run is not in the traced program.
_OPAQUE = re.compile(r"(pure|io)_callback|ffi_call")


def own_programs(
    groups: Sequence[Group], solvers: Sequence[Solver | None], *, with_gradients: bool
) -> Iterator[ClosedJaxpr]:
    """The user's own code in these groups, each part in its game's dimension."""
    seen = set()
    for group, solver in zip(groups, solvers, strict=True):
        for part in () if group.fault else own_parts(group.template):
            if (key := (id(part), group.template.dimension)) not in seen:
                seen.add(key)
                yield _traced(part, group.template.dimension, with_gradients)
        if solver is not None and is_own(solver):
            try:
                plan = solver._plan(group.stand_in, Request(), group.batch)
            except GameError:
                continue  # The group meets this fault again when it is solved.
            yield jax.make_jaxpr(lambda game, plan=plan: plan.run(game, plan.survey(game)).value())(group.stand_in)


def code_digest(programs: Sequence[ClosedJaxpr]) -> str | None:
    """None if some of their code cannot be seen."""
    return None if any(_OPAQUE.search(str(traced)) for traced in programs) else digest_of(programs)


def _traced(part: Part, dimension: int, with_gradients: bool) -> ClosedJaxpr:
    def function(part: Part, point: Point) -> Scalar:
        if isinstance(part, Coefficient):
            return part._at(point[1:], point[0]).sum()
        if not isinstance(part, Loss):
            return evaluate(part, point)
        return own._level(point) if isinstance(own := structured(part), Region) else own._at(point, 0.0)

    def everything(part: Part, point: Point) -> PyTree[Array]:
        # A rule for derivatives shows only in a derivative.
        result = (jax.value_and_grad(function, (0, 1)) if with_gradients else function)(part, point)
        return result, structured(part)._breakpoints() if isinstance(part, Loss) else None

    return jax.make_jaxpr(everything)(part, np.ones(dimension + isinstance(part, Coefficient), float_type()))
