"""Answering everywhere, for `region=inf`.

Far enough out a sheep meets only a straight tail of the loss. The potential there has the tail's slope, and the best
play no longer changes. So a query moves in to the edge of a finite region, and adds what the loss changes on the way.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdrift._core.accuracy import is_accurate
from jaxdrift._core.plan import Batch
from jaxdrift._core.potential import Potential, finite_point
from jaxdrift._core.problem import Problem, Request
from jaxdrift._core.rounds_potential import RoundsPotential
from jaxdrift._numerics.arrays import Flag, Point, Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check, GameError, Status

# In deviations: how far a sheep in the tail must be from the last bend of the loss; the same for a formula, whose small
# values keep their digits; and how far out a traced game's bends may lie.
CLEAR, CLEAR_OF_FORMULA, _TRACED = 6.0, 40.0, 8.0


def has_known_tails(problem: Problem) -> bool:
    return not problem.is_symmetric and not problem.functions and problem.loss.facts.has_straight_tails


def _probed_radius(problem: Problem) -> Scalar:
    """The distance from the origin beyond which the loss is seen to be straight on a line, and constant otherwise."""
    d = problem.dimension
    rays = np.vstack([np.eye(d), np.random.default_rng(0).normal(size=(64 * (d > 1), d))])
    rays = np.vstack([rays, -rays]) / np.tile(np.linalg.norm(rays, axis=1, keepdims=True), (2, 1))
    radii = np.append(np.arange(0, 64, 1 / 32), np.geomspace(64, 1e6, 256)) * problem.noise.deviations.max()
    losses = problem.loss.sample(radii[:, None, None] * rays.astype(float_type())[None])
    rises, gaps = jnp.diff(losses, axis=0), jnp.diff(radii)[:, None]
    bends = abs(rises - rises[-1:] * gaps / gaps[-1:]) if d == 1 else abs(losses[:-1] - losses[-1, 0])
    # A tail that only tends to a line, as a sigmoid's does, ends where the rest is negligible.
    allowed = 16 * epsilon() * (abs(losses[1:]) + abs(losses[:-1])) + 1e-12 * jnp.ptp(losses[:128])
    radius = jnp.where((bends <= allowed).all(1), 0, radii[1:]).max()
    return jnp.where(radius < radii[-8], radius, jnp.inf)


def _last_bend(problem: Problem) -> Scalar:
    """How many deviations from the start a sheep can be, and be driven to a bend of the loss."""
    radius = problem.loss.tail_radius(problem.dimension)
    if not problem.loss.facts.has_straight_tails:
        radius = jnp.maximum(radius, _probed_radius(problem))
    distances = radius + abs(problem.origin)
    if problem.rounds is not None:
        # Its small values keep their digits, so no sheep from the edge may reach a bend at all.
        distances += (problem.rounds + 4) * abs(problem.noise.steps).max(0)
    else:
        distances += problem.scheduled_delta.to_go(1.0) * problem.norm.either_way(jnp.eye(problem.dimension))
        distances += 0 if problem.drift is None else abs(problem.drift(problem.origin, jnp.zeros(())))
    return (distances / problem.noise.deviations).max()


def last_bend(problem: Problem, batch: Batch) -> float:
    """A static bound on `_last_bend`."""
    needed = batch.measure(_last_bend)
    if needed is None or not np.isfinite(needed).all():
        return _TRACED + 1.5 * math.sqrt(problem.rounds or 0)
    return 2.0 * math.ceil(needed.max() / 2)


def finite_request(problem: Problem, request: Request, batch: Batch, clear: float) -> Request:
    """The request with a region that reaches this `clear` of the last bend of the loss."""
    if problem.is_symmetric or problem.functions:
        cause = f"its {next(iter(problem.functions))} varies" if problem.functions else "its loss is one of scores"
        raise GameError(f"region=inf needs a game that is simple far away, but {cause}; pass a finite region")
    bound = last_bend(problem, batch)
    return dataclasses.replace(request, region=bound + clear, last_bend=bound)


def tail_checks(problem: Problem, request: Request) -> Iterator[Check]:
    if request.last_bend is not None:
        needed = _last_bend(problem)
        yield Check(
            needed < np.inf,
            "region=inf needs a loss that is flat, or on a line straight, far away; pass a finite region",
        )
        message = "the loss's tails begin {:.7g} deviations out, too far for region=inf where it is traced"
        yield Check(needed <= request.last_bend * (1 + 1e-4), message, Status.TOO_LARGE, (needed,))


def _moved_in(solved: Potential, point: Point, time: Scalar) -> Point:
    low, high = jax.lax.stop_gradient(solved.extent())
    if solved.problem.rounds is not None:
        # The nearest point of the lattice may lie further out.
        room = jax.lax.stop_gradient(2 * abs(solved.problem.noise.steps).max(0))
        low, high = low + room, high - room
    inside = jnp.where(point < low, low, jnp.where(point > high, high, point))
    return jnp.where((inside == point).all(), point, solved.nearest(inside, time))


def answer(solved: Potential, question: str, point: Point, time: Scalar) -> tuple[Array, Flag]:
    """The answer to the query of this name, and whether it is accurate."""
    inside = point if solved.request.last_bend is None else _moved_in(solved, point, time)
    result = getattr(solved, question)(inside, time)
    if solved.request.last_bend is not None and question == "potential":
        # The loss is read only in its tails, since beside a jump its slope is not the potential's.
        is_far, edge = (inside != point).any(), jax.lax.stop_gradient(solved.extent()[1])
        far, near = (solved.problem.loss.at(jnp.where(is_far, each, edge)) for each in (point, inside))
        result += jnp.where(is_far, far - near, 0)
    return result, is_accurate(solved, question, inside, time, result)


def query_checks(solved: Potential, question: str, point: Point, time: Scalar) -> Iterator[Check]:
    move = question != "potential"
    if solved.request.last_bend is not None:
        yield finite_point(point)
        if isinstance(solved, RoundsPotential):
            yield from RoundsPotential.query_checks(solved, point, time, move=move)
        point = _moved_in(solved, point, time)
    yield from solved.query_checks(point, time, move=move)
