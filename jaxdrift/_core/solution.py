"""The solution of a game."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxdrift._core.everywhere import answer, query_checks
from jaxdrift._core.potential import Potential
from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import (
    EitherArray,
    Flag,
    Point,
    Scalar,
    all_known,
    is_traced,
    known,
    left_to_right,
    peek,
    rearranged,
    show,
)
from jaxdrift._numerics.checks import GameError, Status, as_float, enforce, first_failure
from jaxdrift._numerics.failures import nan_gradient_unless, unless_failed
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift._numerics.modules import changed, printed

Points = Float[ArrayLike, "*points"]
QueryTimes = Float[ArrayLike, "*#points"]
Flags = Bool[Array, " count"]

# Each query gathers a patch of up to 6⁴ numbers, so a whole grid of them is answered in batches.
_QUERIES_AT_ONCE = 2**14
_FEW_QUERIES = 64


class Solution(eqx.Module):
    """What `solve` returns.

    Queries take many points `s`: any array for d = 1, and `(..., d)` otherwise. `t` is a kept τ, or a kept round of a
    discrete game, and broadcasts against the points. Both may be traced. A discrete solution answers on round t's
    lattice only. A query that cannot be answered raises `ValueError`, or is NaN where it is traced.

    If the solver chose its own grid, each query is checked. An eager one that the grid is too coarse for solves the
    game again on a finer grid.

    Attributes:
        value: The potential at the start: the minimax loss.
        error_estimate: A bound, in all but rare cases, on the error of `value`; None if the solver has none.
        status: A code of `Status`; 0 is `OK`.
    """

    value: Scalar
    error_estimate: Scalar | None
    status: Int[Array, ""]
    _solved: Potential
    _nan_gradient: Scalar
    _finer: Callable[[Problem], "Solution | None"] | None = eqx.field(static=True, default=None)
    # The kept times between the two ends, which the problem holds as data that may be traced.
    _between: tuple[float, ...] = eqx.field(static=True, default=())

    def __repr__(self) -> str:
        code = known(self.status)
        status = Status(int(code)).name if code is not None and code.ndim == 0 else self.status
        fields = {"value": self.value, "error_estimate": self.error_estimate, "status": status, "times": self.times}
        return printed("Solution", fields)

    @property
    def times(self) -> np.ndarray:
        """The kept times. For a continuous game solved with `times="all"`, the two ends of the range."""
        problem = self._solved.problem
        kept = changed(problem.kept, between=np.array(self._between) if self._between else None)
        times = np.array(kept.listed(problem.rounds))
        return times if problem.horizon is None else times * peek(problem.horizon)[..., None]

    def potential(self, s: Points, t: QueryTimes = 0) -> Float[Array, "*points"]:
        """φ at time t, or after t rounds: the minimax loss of a sheep at s."""
        return self._ask("potential", s, t)

    def weights(self, s: Points, t: QueryTimes = 0) -> Float[Array, "*points"]:
        """The shepherd's best weights w* = −∇φ, for the round about to be played. They have the shape of `s`."""
        return self._as_points(self._ask("weights", s, t))

    def drift(self, s: Points, t: QueryTimes = 0) -> Float[Array, "*points"]:
        """The adversary's best drift, δ times a subgradient of the norm at w*. It has the shape of `s`."""
        return self._as_points(self._ask("drift", s, t))

    def diffusion(self, s: Points, t: QueryTimes = 0) -> Float[Array, "*points d d"]:
        """The matrix D that the adversary picks, along two last axes. In a discrete game, its step's second moment."""
        return self._ask("diffusion", s, t)

    def probabilities(self, s: Points, t: QueryTimes = 0) -> Float[Array, "*points k"]:
        """The adversary's best chance of taking each of the `steps` of a discrete game, along a last axis."""
        return self._ask("probabilities", s, t)

    def stops(self, s: Points, t: QueryTimes = 0) -> Float[Array, "*points"]:
        """1 where the adversary ends the game, and 0 where it goes on. In a discrete game that stops at random, the
        chance of that. Where both are as good for the adversary, as where the loss is greatest, it may be either."""
        return self._ask("stops", s, t)

    def on_grid(self, t: ArrayLike = 0) -> tuple[Float[Array, "*grid"], Float[Array, "*grid"]]:
        """Nodes, and the potential on them. For d ≥ 2 the nodes have a last axis of coordinates.

        A discrete game's nodes are its lattice. A continuous game's span the region, `points` to an axis;
        a radial game's in d > 3 lie on its diagonal.
        """
        self._check_single()
        time = as_float(t, "t", ndim=(0,))
        nodes = self._solved.nodes(time)
        potential = self.potential(self._as_points(nodes), time)
        return (nodes, potential) if self._dimension > 1 else left_to_right(nodes, potential)

    # What follows is private to the package, and is all that plots, players, learners and tuning may ask.

    @property
    def _dimension(self) -> int:
        return self._solved.problem.dimension

    def _as_points(self, vectors: Float[Array, "*points d"]) -> Array:
        return rearranged(lambda vectors: vectors[..., 0], vectors) if self._dimension == 1 else vectors

    def _check_single(self) -> None:
        if self.status.ndim:
            raise ValueError("this is a batch of solutions; query it under jax.vmap, as it was made")

    def _ask(self, question: str, s: Points, t: QueryTimes) -> Array:
        self._check_single()
        points, times = as_float(s, "s"), as_float(t, "t")
        if self._dimension > 1 and points.shape[-1:] != (self._dimension,):
            raise ValueError(f"s must have a last axis of {self._dimension} coordinates, but has shape {points.shape}")
        shape = np.broadcast_shapes(points.shape[: points.ndim - (self._dimension > 1)], times.shape)
        # Eagerly the rows repeat up to one of a few lengths, so that a new number seldom compiles.
        count = length = math.prod(shape)
        if 1 < count <= _QUERIES_AT_ONCE and not is_traced((self, points, times)):
            length = max(_FEW_QUERIES, 4 ** math.ceil(math.log(count, 4)))
        points = _flatten(points, shape, length, (self._dimension,) * (self._dimension > 1))
        times = _flatten(times, shape, length) if times.ndim else times
        answers = self._answers(question, points, times)
        return rearranged(lambda flat: flat[:count].reshape(shape + flat.shape[1:]), answers)

    def _answers(self, question: str, points: Array, times: Array) -> Array:
        answers, *verdicts = _answer(changed(self, _between=()), question, points, times)
        fair, accurate = map(known, verdicts)
        if fair is not None and not fair.all():
            self._explain(question, points, times, int(np.argmin(fair)))
        if accurate is None or accurate.all():
            return answers
        finer = None if self._finer is None else self._finer(self._solved.problem)
        if finer is not None:
            return finer._answers(question, points, times)
        index = int(np.argmin(accurate))
        raise GameError(
            f"no affordable grid gives the {question} at s = {show(points[index])} and "
            f"t = {show(times[index] if times.ndim else times)} to 1%; ask further from the deadline or from a jump, "
            "or name a grid, as in solvers.HighOrder(points=...), to get its answer unchecked",
            Status.TOLERANCE_NOT_MET,
        )

    def _explain(self, question: str, points: Array, times: Array, index: int) -> None:
        values = all_known((self._solved, points, times))
        if values is None:
            return
        solved, points, times = values
        with jax.core.eval_context():
            time = solved.problem.in_unit_time(times[index] if times.ndim else times)
            enforce(query_checks(solved, question, points[index].reshape(-1), time))


def _flatten(array: Array, shape: tuple[int, ...], length: int, entry: tuple[int, ...] = ()) -> Array:
    """A row for each query, repeated up to the length."""

    def flat(array: EitherArray) -> EitherArray:
        xp = array.__array_namespace__()
        rows = xp.broadcast_to(array, shape + entry).reshape(math.prod(shape), *entry)
        return rows if len(rows) == length else xp.resize(rows, (length, *entry))

    return rearranged(flat, array)


def _are_few(solution: Solution, question: str, points: Array, times: Array) -> bool:
    return len(points) <= _FEW_QUERIES


@functools.partial(jit_with_functions, is_light=_are_few, static_argnums=1)
def _answer(solution: Solution, question: str, points: Array, times: Array) -> tuple[Array, Flags, Flags]:
    """The answers, whether each query was a fair one, and whether it is accurate.

    There is a time for each point, or one for all.
    """
    solved, is_solved = solution._solved, solution.status == Status.OK
    constant = jax.lax.stop_gradient(solved)
    times = solved.problem.in_unit_time(times)
    points, time_axis = points.reshape(len(points), solved.problem.dimension), 0 if times.ndim else None

    def is_fair(point: Point, time: Scalar) -> Flag:
        return jnp.asarray(first_failure(query_checks(constant, question, point, time)) == Status.OK)

    fair = jax.vmap(is_fair, (0, time_axis))(*jax.lax.stop_gradient((points, times)))
    # Stand-ins keep a NaN or an infinity in one query out of the gradient that all queries share.
    inside = jnp.where(fair[:, None], points, solved.problem.origin[None])
    if times.ndim:
        results, accurate = _in_batches(functools.partial(answer, solved, question), inside, jnp.where(fair, times, 0))
    else:
        time = jnp.where(jnp.isfinite(times), times, 0)
        then = solved.at_time(time)
        ask = functools.partial(answer, then, question, time=time)
        results, accurate = jax.vmap(ask)(inside) if then.is_elementwise else _in_batches(ask, inside)

    if question in ("drift", "diffusion") and solved.problem.horizon is not None:
        results /= solved.problem.horizon

    def checked(ok: Flag, point: Point, time: Scalar, result: Array) -> Array:
        return unless_failed(ok, result, solution._nan_gradient + nan_gradient_unless(ok, (point, time, result)))

    results = jax.vmap(checked, (0, 0, time_axis, 0))(fair & accurate & is_solved, points, times, results)
    return results, fair | ~is_solved, accurate | ~(fair & is_solved)


def _in_batches(function: Callable[..., PyTree[Array]], *columns: Array) -> PyTree[Array]:
    if (count := len(columns[0])) == 1:
        return jax.tree.map(lambda result: result[None], function(*(column[0] for column in columns)))
    if (batches := math.ceil(count / _QUERIES_AT_ONCE)) <= 1:
        return jax.vmap(function)(*columns)
    # Equal batches share one program, where a remainder would take a second.
    size = math.ceil(count / batches)
    padded = (jnp.pad(each, [(0, batches * size - count)] + [(0, 0)] * (each.ndim - 1), "edge") for each in columns)
    stacked = [each.reshape(batches, size, *each.shape[1:]) for each in padded]
    results = jax.lax.map(lambda batch: jax.vmap(function)(*batch), stacked)
    return jax.tree.map(lambda result: result.reshape(batches * size, *result.shape[2:])[:count], results)
