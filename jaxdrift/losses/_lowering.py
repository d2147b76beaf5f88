"""From a loss as the user gave it to a `Payoff`. The user's own code is traced here.

A loss whose function is not the declared one becomes a term that promises only what its program shows. So no shortcut
outlives a subclass that changes the function.
"""

from typing import ClassVar, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdrift._numerics.arrays import Point, Scalar, epsilon, float_type
from jaxdrift._numerics.checks import GameError, as_float
from jaxdrift._numerics.failures import nan_gradient_unless, straight_through
from jaxdrift._numerics.functions import Function, check_function
from jaxdrift._numerics.modules import unchecked
from jaxdrift._numerics.tables import count_below, take
from jaxdrift._numerics.thresholds import comparisons, thresholds
from jaxdrift.losses._base import Loss, LossLike, Sum, as_loss, declared_breakpoints, evaluate, takes_time
from jaxdrift.losses._payoff import STAIRCASE, Facts, Payoff, Staircase, StructuredLoss


class TracedLoss(StructuredLoss):
    """A loss of the user's own, known only by its values and its declared breakpoints. It may be held at a `time`."""

    function: Function
    declared: Function
    time: Scalar | None
    _facts: ClassVar[Facts] = Facts(may_hide_breaks=True)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return self.declared()

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        if not isinstance(slack, float):
            point = straight_through(self._snapped(point, slack), point)
        return self.function(point) if self.time is None else self.function(point, self.time)

    def _snapped(self, point: Point, slack: Scalar) -> Point:
        declared = self._breakpoints()
        if len(point) > 1 or not len(declared):
            return snapped(point, slack)
        nearest = declared[jnp.argmin(abs(declared - point))]
        return jnp.where(abs(nearest - point) <= slack, nearest, snapped(point, slack))


class TracedStaircase(Staircase, StructuredLoss):
    """A loss of the user's own on a line, whose program shows that it only compares s with thresholds."""

    loss: TracedLoss
    _facts: ClassVar[Facts] = STAIRCASE

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        if not isinstance(slack, float):
            return self.loss._at(point, slack)
        # A grid looks just beside each threshold, where the function's own rounding could show it the wrong side.
        edges = self._breakpoints()
        level = take(self._levels(), count_below(edges, point[0]))
        return jnp.where((edges == point).any(), self.loss._at(point, slack), level)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        edges = thresholds(self.loss.function)
        # Where two coincide, nothing shows how much of the jump each of them moves.
        ties = jnp.pad(_coincide(edges), 1)
        return edges + nan_gradient_unless(~ties.any(), jnp.where(ties[1:] | ties[:-1], edges, 0))

    def _levels(self) -> Float[Array, " levels"]:
        """The function midway between the thresholds, and well beyond the outer ones. Between two that coincide it
        keeps the level before them."""
        edges = jax.lax.stop_gradient(self._breakpoints())
        beyond = 1 + 2 * abs(edges).max(keepdims=True)
        middles = jnp.where(_coincide(edges), -jnp.inf, (edges[1:] + edges[:-1]) / 2)
        return jax.vmap(self.loss.function)(jax.lax.cummax(jnp.concatenate([-beyond, middles, beyond]))[:, None])


def _coincide(edges: Float[Array, " breaks"]) -> Bool[Array, " gaps"]:
    return jnp.diff(edges) <= 16 * epsilon() * abs(edges[1:])


def is_structured(loss: Loss) -> TypeGuard[StructuredLoss]:
    kind = type(loss)
    return kind.__call__ is StructuredLoss.__call__ and kind.breakpoints is StructuredLoss.breakpoints


def as_payoff(loss: Loss, dimension: int, time: ArrayLike | None = None) -> Payoff:
    """Lower a loss, at this time. The user's own code is traced here, and so reads what it closes over afresh."""
    if time is None and takes_time(loss):
        raise ValueError(f"this needs a loss of s alone, but {loss!r} also takes the time")

    def lowered(term: Loss) -> StructuredLoss:
        if is_structured(term):
            return term._lowered(dimension)
        held = {"t": as_float(time, "t")} if takes_time(term) else {}  # type: ignore[arg-type]
        function = Function.of(evaluate, term, s=np.ones(dimension, float_type()), **held)
        declared = Function.of(declared_breakpoints, term)
        traced = unchecked(TracedLoss, function=function, declared=declared, time=held.get("t"))
        if dimension == 1 and not held and not declared.program.results.size and comparisons(function.program.jaxpr):
            return unchecked(TracedStaircase, loss=traced)
        return traced

    if type(loss) is Sum:
        return Payoff(tuple(map(lowered, loss.terms)), loss.weights, loss.constant)
    return Payoff((lowered(loss),))


def checked_loss(loss: LossLike, dimension: int) -> Loss:
    """Convert the argument `loss`, and check that it fits the dimension."""
    loss = as_loss(loss)
    if loss._dimension not in (None, dimension):
        raise GameError(
            f"loss {loss!r} is for d={loss._dimension}, but the game has d={dimension}; steps or diffusion set d"
        )
    for term in loss.terms if type(loss) is Sum else [loss]:
        if dimension > 1 and not isinstance(term, StructuredLoss) and len(declared_breakpoints(term)):
            raise GameError(f"the loss's breakpoints are for d=1, but the game has d={dimension}")
        if not is_structured(term) or hasattr(term, "_function"):
            shapes = [() if dimension == 1 else (dimension,)] + [()] * takes_time(term)
            check_function("loss", getattr(term, "_function", term), *shapes)
    return loss


def snapped(points: Float[Array, "*shape"], slack: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """The simple fractions within `slack` of these numbers, where there are any."""
    # A function compares with thresholds such as 0.3 or 1/3, and 3 * 0.1 > 0.3. Dividing whole numbers gives the very
    # float that the user wrote: the denominator is 10⁴·lcm(1, …, 16), or in float32 10³·9. The barrier keeps the
    # compiler from multiplying by a reciprocal.
    denominator = jax.lax.optimization_barrier(jnp.asarray(7207200000.0 if epsilon() < 1e-10 else 9000.0))
    fractions = jnp.round(points * denominator) / denominator
    return jnp.where(abs(fractions - points) <= slack, fractions, points)
