"""The rounds of one play: both players' moves, and whether they were legal."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Flag, Scalar, epsilon, namespace, real, show
from jaxdrift._numerics.checks import Check, Status, first_failure
from jaxdrift._numerics.failures import unless_failed, without_derivative
from jaxdrift._numerics.functions import Function, jit_with_functions
from jaxdrift._numerics.modules import printed
from jaxdrift._numerics.tables import take
from jaxdrift._studies.accounts import Accounts
from jaxdrift._studies.adversary import Move, best_move, for_each, played_round, score_move
from jaxdrift._studies.players import ILLEGAL_WEIGHTS, Positions

Cells = Int[Array, "sheep d"]


# With each sheep's place in the tables of a best response.
_State = tuple[Cells, Int[Array, " sheep"], Accounts]


# The rounds played, a key, and random bits.
_Round = tuple[Int[Array, ""], PRNGKeyArray, Array]


class Play(eqx.Module):
    """What `play` returns. Positions have no axis of coordinates when d = 1.

    Attributes:
        loss: The sheep's average loss, with their running costs. If the game stops at random, it is the mean over the
            round in which it does.
        bound: The game's value. By (3), `loss` is at most this whenever the shepherd is the optimal one.
        positions: Where the sheep end. If the game stops at random, each has drawn its own last round.
        surplus: For each round, the average of w·z − δ‖w‖ over the sheep, which (1) keeps from being negative.
        trajectories: The positions after 0, 1, …, T rounds, or None if they were not asked for.
        status: A code of `Status`; 0 is `OK`.
    """

    loss: Scalar
    bound: Scalar
    positions: Positions
    surplus: Float[Array, " rounds"]
    trajectories: Float[Array, "rounds+1 sheep *d"] | None
    status: Int[Array, ""]

    def __repr__(self) -> str:
        return printed("Play", {"loss": self.loss, "bound": self.bound})


class Verdicts(NamedTuple):
    """Whether each round was legal."""

    in_band: Bool[Array, "*rounds"]
    finite_weights: Bool[Array, "*rounds"]
    known_steps: Bool[Array, "*rounds"]
    enough_drift: Bool[Array, "*rounds"]
    surplus: Float[Array, "*rounds"]

    def checks(self) -> Iterator[Check]:
        passed = namespace(self.surplus).stack(self[:4])
        first = passed.all(0).argmin()
        faults = (
            "a sheep left the lattice that was solved; pass solver=Recursion(band=inf), with room in its memory_limit",
            ILLEGAL_WEIGHTS,
            "the adversary made an illegal move: it gave a sheep a step that is not one of the game's steps",
            "the adversary made an illegal move: it broke constraint (1), since the mean of w·z − δ‖w‖ is {}",
        )
        for kind, fault in enumerate(faults):
            yield Check(
                passed[kind, first],
                lambda fault=fault: f"at t = {first}, {fault.format(show(self.surplus[first]))}",  # type: ignore[misc]
                Status.ILLEGAL_MOVE if kind else Status.BAND_TOO_NARROW,
            )


@functools.partial(jit_with_functions, static_argnames=("sheep", "keep"))
def play_rounds(
    solution: Solution,
    sheep: int,
    key: PRNGKeyArray,
    shepherd: Function | None,
    adversary: Function | None,
    response: Any,
    keep: bool,
) -> tuple[Play, Verdicts]:
    """A `shepherd` comes with an `adversary`, or with the best `response` to it."""
    response = jax.lax.stop_gradient(response)
    solved: Any = jax.lax.stop_gradient(solution._solved)
    problem = solved.problem
    assert problem.rounds is not None
    positions_shape = (sheep, *np.shape(problem.start))

    def positions_at(moves: Float[Array, "sheep d"]) -> Positions:
        return (problem.origin[None] + moves).reshape(positions_shape)

    def chosen(steps: Float[Array, "sheep d"]) -> tuple[Int[Array, " sheep"], Flag]:
        """Which of the game's steps these are, and whether they are any."""
        misses = abs(steps[:, None] - problem.noise.steps[None]).max(-1)
        return misses.argmin(1).astype(jnp.int32), (misses.min(1) <= 1e-6 * jnp.abs(problem.noise.steps).max()).all()

    def judged(move: Move, in_band: Flag, known_steps: Flag) -> Verdicts:
        has_drift = move.surplus >= -64 * epsilon() * move.size
        return Verdicts(in_band, jnp.isfinite(move.size), known_steps, has_drift, move.surplus / sheep)

    def play_scores(state: _State, inputs: _Round) -> tuple[_State, tuple[Verdicts, Positions | None]]:
        (cells, places, accounts), (played, key, seeds) = state, inputs
        scores, stops = real(cells) * problem.noise.unit, jnp.full(sheep, 0.0 if problem.rate is None else problem.rate)
        if problem.adversary_stops:
            stops = for_each(solved.stops, scores, played) if response is None else response.stops(cells, played)
        accounts = accounts.before_round(problem, scores, played, stops, key)
        weights = for_each(solved.weights, scores, played) if shepherd is None else shepherd(scores, played)
        choices, known_steps = None, jnp.ones((), bool)
        if adversary is not None:
            choices, known_steps = chosen(adversary(scores, weights, played, key))
        elif response is not None:
            choices = response.choices(cells, played, weights)
        move, costs = played_round(solved, scores, played, weights, choices, (key, tags, seeds))
        cells += jnp.asarray(np.rint(problem.noise.steps / problem.noise.unit), cells.dtype)[move.choices]
        return (cells, places, accounts.charged(costs)), (
            judged(move, jnp.ones((), bool), known_steps),
            accounts.moves(scores) if keep else None,
        )

    def play_round(state: _State, inputs: _Round) -> tuple[_State, tuple[Verdicts, Positions | None]]:
        (cells, places, accounts), (played, key, seeds) = state, inputs
        corner, rule, following, scale, stops, covers = solved.round_block(played)
        shape = following[0].shape
        kinds = jnp.zeros(sheep, cells.dtype)
        for axis, size in enumerate(shape):
            kinds = kinds * size + jnp.clip(cells[:, axis] - corner[axis].astype(cells.dtype), 0, size - 1)
        following, moves = (
            [values.ravel() for values in following],
            problem.noise.frame.displacement(cells.astype(int), played),
        )
        rule = dataclasses.replace(rule, delta=rule.delta.ravel()) if rule.delta.ndim else rule
        stops = stops.ravel()[kinds]
        if problem.adversary_stops and response is not None:
            stops = response.stops(places, played, accounts.playing, jax.random.fold_in(key, 2))
        accounts = accounts.before_round(problem, moves, played, stops, key)
        positions = positions_at(accounts.moves(moves))
        seen = positions if problem.adversary_stops else positions_at(moves)

        # Many sheep share a cell, so the optimal moves are found for the cells.
        best = rule.weights(following)
        weights, chances, delta = scale * jnp.stack(best, -1), rule.probabilities(following, best), rule.delta
        if shepherd is not None or problem.adversary_stops:
            delta, chances = delta[kinds] if delta.ndim else delta, [chance[kinds] for chance in chances]
            weights = weights[kinds] if shepherd is None else shepherd(seen, played)
            kinds = jnp.arange(sheep, dtype=cells.dtype)
        # A sheep that the adversary has stopped has no weight, so its further steps count for nothing.
        playing = accounts.playing if problem.adversary_stops else jnp.ones(1)
        weights, known_steps = weights * playing[:, None], jnp.ones((), bool)
        if adversary is not None:
            choices, known_steps = chosen(adversary(seen, weights[kinds].reshape(positions_shape), played, key))
            move = score_move(problem, delta, weights, kinds, choices)
        elif response is not None:
            choices, places = response.choices(places, played, playing, key)
            move = score_move(problem, delta, weights, kinds, choices)
        else:
            move = best_move(problem, delta, weights, chances, kinds, tags, seeds)
        verdicts = judged(move, covers(cells), known_steps)
        taken = jnp.stack(
            [take(jnp.asarray(axis, cells.dtype), move.choices) for axis in problem.noise.lattice.offsets.T], -1
        )
        return (cells + taken, places, accounts), (verdicts, positions if keep else None)

    # Only the optimal adversary uses the bits, and only the others use the keys.
    tags, seeds = jnp.split(jax.random.bits(key, (sheep + 3 * problem.rounds,), jnp.uint32), [sheep])
    per_round = jnp.arange(problem.rounds), jax.random.split(key, problem.rounds), seeds.reshape(-1, 3)
    cells = jnp.zeros((sheep, problem.dimension), jnp.int32)
    (cells, _, accounts), (verdicts, before) = jax.lax.scan(
        play_scores if problem.is_symmetric else play_round,
        (cells, cells[:, 0], Accounts.opened(problem, sheep)),
        per_round,
    )
    moves = (
        problem.noise.frame.displacement(cells.astype(int), problem.rounds)
        if not problem.is_symmetric
        else real(cells) * problem.noise.unit
    )
    final = positions_at(accounts.moves(moves))
    checks = [*([] if response is None else response.verdict.checks()), *verdicts.checks()]
    status = jnp.where(solution.status == Status.OK, first_failure(checks), solution.status)
    # Random steps hide how the loss depends on the game, so its derivative is NaN rather than 0.
    nan_gradient = without_derivative(solution._solved.problem)
    loss = unless_failed(
        status == Status.OK,
        accounts.mean_loss(problem, moves),
        nan_gradient,
    )
    paths = None if before is None else jnp.concatenate([before, final[None]])
    result = Play(loss, solution.value, final, verdicts.surplus, paths, status)
    return result, jax.tree.map(
        lambda seen: jnp.where(solution.status == Status.OK, seen, jnp.ones_like(seen)), verdicts
    )
