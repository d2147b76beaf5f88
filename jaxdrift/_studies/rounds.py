"""The rounds of one play: both players' moves, whether they were legal, and what the sheep pay on the way."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdrift._core.problem import Problem
from jaxdrift._core.rounds_potential import costs_at, early_losses, losses_at
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Count, Flag, Scalar, epsilon, real
from jaxdrift._numerics.checks import Check, Status, Verdict, first_failure
from jaxdrift._numerics.failures import unless_failed, without_derivative
from jaxdrift._numerics.functions import Function, jit_with_functions
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.modules import printed
from jaxdrift._numerics.tables import take
from jaxdrift._studies.players import ILLEGAL_WEIGHTS, Move, PerSheep, Positions, best_move, score_move
from jaxdrift.solvers._symmetric.classes import chances_against

# From the start.
Moves = Float[Array, "sheep d"]

# What can go wrong in a round, in the order of the flags that each round returns. A text is given the round's surplus.
_FAULTS = (
    "a sheep left the lattice that was solved; pass solver=Recursion(band=inf), with room in its memory_limit",
    ILLEGAL_WEIGHTS,
    "the adversary made an illegal move: it gave a sheep a step that is not one of the game's steps",
    "the adversary made an illegal move: it broke constraint (1), since the mean of w·z − δ‖w‖ is {:.7g}",
)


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


class _Flock(NamedTuple):
    """The sheep between two rounds. Every sheep plays to the last round, and what it pays is weighted by its chance of
    still `playing`.

    Attributes:
        cells: The sum of each sheep's steps, in the lattice's coordinates or in whole votes or gains.
        places: Each sheep's place in the tables of a best response.
        paid: The mean of what they have paid so far.
        stopped: If the game may stop, whether each sheep has in one draw of that.
        last_moves: Where those that have stopped did so.
    """

    cells: Int[Array, "sheep d"]
    places: PerSheep
    paid: Scalar
    playing: Float[Array, " #sheep"]
    stopped: Bool[Array, " #sheep"]
    last_moves: Float[Array, "#sheep d"]

    def after_stops(
        self, problem: Problem, moves: Moves, played: Count, chances: Float[Array, " sheep"], key: PRNGKeyArray
    ) -> "_Flock":
        """Before a round, each sheep stops with its chance, and those that go on pay the running cost."""
        flock = self
        if problem.may_stop:
            drawn = jax.random.uniform(jax.random.fold_in(key, 1), chances.shape, chances.dtype) < chances
            flock = self.charged(early_losses(problem, moves, played), chances)._replace(
                playing=self.playing * (1 - chances), stopped=self.stopped | drawn, last_moves=self.shown(moves)
            )
        return flock if problem.running_cost is None else flock.charged(costs_at(problem, moves, played))

    def charged(
        self, amounts: Float[Array, " sheep"] | float, chances: Float[Array, " sheep"] | float = 1.0
    ) -> "_Flock":
        shares = self.playing * chances
        return self._replace(paid=self.paid + jnp.where(shares > 0, shares * amounts, 0).mean())

    def shown(self, moves: Moves) -> Moves:
        """Where the sheep are, given where they would be had none stopped."""
        return jnp.where(self.stopped[:, None], self.last_moves, moves)


# After a round: the sheep, the adversary's move, whether all sheep were on the lattice that was solved, and whether all
# their steps were the game's.
_Outcome = tuple[_Flock, Move, Flag, Flag]


@functools.partial(jit_with_functions, static_argnames=("sheep", "keep"))
def play_rounds(
    solution: Solution,
    sheep: int,
    key: PRNGKeyArray,
    shepherd: Function | None,
    adversary: Function | None,
    response: Any,
    keep: bool,
) -> tuple[Play, Verdict]:
    """A `shepherd` comes with an `adversary`, or with the best `response` to it."""
    solved: Any = jax.lax.stop_gradient(solution._solved)
    response, problem, noise = jax.lax.stop_gradient(response), solved.problem, solved.problem.noise
    positions_shape, everyone = (sheep, *np.shape(problem.start)), jnp.arange(sheep, dtype=jnp.int32)

    def moves_at(cells: Int[Array, "sheep d"], played: Count) -> Moves:
        return real(cells) * noise.unit if problem.is_symmetric else noise.frame.displacement(cells.astype(int), played)

    def positions_at(moves: Moves) -> Positions:
        return (problem.origin[None] + moves).reshape(positions_shape)

    def chosen(steps: Moves) -> tuple[PerSheep, Flag]:
        """Which of the game's steps these are, and whether they are any."""
        misses = abs(steps[:, None] - noise.steps[None]).max(-1)
        return misses.argmin(1).astype(jnp.int32), (misses.min(1) <= 1e-6 * jnp.abs(noise.steps).max()).all()

    def among_scores(flock: _Flock, scores: Moves, played: Array, key: PRNGKeyArray, seeds: Array) -> _Outcome:
        def ask(question: Callable[[Array, Array], Array]) -> Array:
            # In blocks, since a query of many experts holds every outcome.
            return jax.lax.map(lambda own: question(own, real(played)), scores, batch_size=1024)

        stops = jnp.full(sheep, 0.0 if problem.rate is None else problem.rate)
        if problem.adversary_stops:
            stops = ask(solved.stops) if response is None else response.stops(flock.cells, played)
        flock = flock.after_stops(problem, scores, played, stops, key)
        weights = ask(solved.weights) if shepherd is None else shepherd(scores, played)
        choices, known_steps = None, jnp.ones((), bool)
        if adversary is not None:
            choices, known_steps = chosen(adversary(scores, weights, played, key))
        elif response is not None:
            choices = response.choices(flock.cells, played, weights)

        if noise.are_experts:
            if choices is None:
                choices = jax.random.categorical(key, jnp.log(ask(solved.probabilities)))
            # Experts are bound by no constraint. The learner's gain counts against the regret instead.
            flock = flock.charged((weights * jnp.asarray(noise.steps)[choices]).sum(1))
            are_chances = abs(dot(weights, jnp.ones(problem.dimension)) + 1).max() < 1e-4
            move = Move(choices, jnp.zeros(()), jnp.where(are_chances, abs(weights).sum(), jnp.nan))
        else:
            # A constant in the weights would count for every vote alike.
            weights, delta = weights - weights.mean(1, keepdims=True), problem.scheduled_delta.peak() * noise.unit
            if choices is None:
                chances = list(jax.vmap(functools.partial(chances_against, problem))(weights).T)
                move = best_move(problem, delta, weights, chances, everyone, tags, seeds)
            else:
                move = score_move(problem, delta, weights, everyone, choices)
        taken = jnp.asarray(np.rint(noise.steps / noise.unit), jnp.int32)[move.choices]
        return flock._replace(cells=flock.cells + taken), move, jnp.ones((), bool), known_steps

    def on_lattice(flock: _Flock, moves: Moves, played: Array, key: PRNGKeyArray, seeds: Array) -> _Outcome:
        # Many sheep share a cell of this round's block, so the optimal moves are found for the cells.
        corner, rule, following, scale, stops, covers = solved.round_block(played)
        cells, places, kinds = flock.cells, flock.places, jnp.zeros(sheep, jnp.int32)
        for axis, size in enumerate(stops.shape):
            kinds = kinds * size + jnp.clip(cells[:, axis] - corner[axis].astype(jnp.int32), 0, size - 1)
        following = [values.ravel() for values in following]
        rule = dataclasses.replace(rule, delta=rule.delta.ravel()) if rule.delta.ndim else rule
        stops = stops.ravel()[kinds]
        if problem.adversary_stops and response is not None:
            stops = response.stops(places, played, flock.playing, jax.random.fold_in(key, 2))
        flock = flock.after_stops(problem, moves, played, stops, key)
        seen = positions_at(flock.shown(moves) if problem.adversary_stops else moves)

        best = rule.weights(following)
        weights, chances, delta = scale * jnp.stack(best, -1), rule.probabilities(following, best), rule.delta
        if shepherd is not None or problem.adversary_stops:
            delta, chances = delta[kinds] if delta.ndim else delta, [chance[kinds] for chance in chances]
            weights, kinds = weights[kinds] if shepherd is None else shepherd(seen, played), everyone
        # A sheep that the adversary has stopped has no weight, so its further steps count for nothing.
        playing = flock.playing if problem.adversary_stops else jnp.ones(1)
        weights, known_steps = weights * playing[:, None], jnp.ones((), bool)
        if adversary is not None:
            choices, known_steps = chosen(adversary(seen, weights[kinds].reshape(positions_shape), played, key))
            move = score_move(problem, delta, weights, kinds, choices)
        elif response is not None:
            choices, places = response.choices(places, played, playing, key)
            move = score_move(problem, delta, weights, kinds, choices)
        else:
            move = best_move(problem, delta, weights, chances, kinds, tags, seeds)
        taken = jnp.stack([take(jnp.asarray(axis, jnp.int32), move.choices) for axis in noise.lattice.offsets.T], -1)
        return flock._replace(cells=cells + taken, places=places), move, covers(cells), known_steps

    def play_round(flock: _Flock, inputs: tuple[Array, PRNGKeyArray, Array]) -> tuple[_Flock, tuple]:
        moves = moves_at(flock.cells, inputs[0])
        flock, move, in_band, known_steps = (among_scores if problem.is_symmetric else on_lattice)(
            flock, moves, *inputs
        )
        passed = in_band, jnp.isfinite(move.size), known_steps, move.surplus >= -64 * epsilon() * move.size
        return flock, (passed, move.surplus / sheep, positions_at(flock.shown(moves)) if keep else None)

    # Only the optimal adversary uses the bits, and only the others use the keys.
    tags, seeds = jnp.split(jax.random.bits(key, (sheep + 3 * problem.rounds,), jnp.uint32), [sheep])
    per_round = jnp.arange(problem.rounds), jax.random.split(key, problem.rounds), seeds.reshape(-1, 3)
    cells, count = jnp.zeros((sheep, problem.dimension), jnp.int32), sheep if problem.may_stop else 1
    flock = _Flock(cells, cells[:, 0], jnp.zeros(()), jnp.ones(count), jnp.zeros(count, bool), real(cells[:count]))
    flock, (passed, surplus, before) = jax.lax.scan(play_round, flock, per_round)

    first = jnp.stack(passed).all(0).argmin()
    checks = [] if response is None else list(response.verdict.checks())
    for kind, fault in enumerate(_FAULTS):
        status = Status.ILLEGAL_MOVE if kind else Status.BAND_TOO_NARROW
        checks.append(Check(passed[kind][first], "at t = {:.0f}, " + fault, status, (real(first), surplus[first])))
    outcome = jnp.where(solution.status == Status.OK, first_failure(checks), solution.status)

    moves = moves_at(flock.cells, problem.rounds)
    # Random steps hide how the loss depends on the game, so its derivative is NaN rather than 0.
    nan_gradient = without_derivative(solution._solved.problem)
    loss = unless_failed(outcome == Status.OK, flock.charged(losses_at(problem, moves)).paid, nan_gradient)
    final = positions_at(flock.shown(moves))
    paths = None if before is None else jnp.concatenate([before, final[None]])
    return Play(loss, solution.value, final, surplus, paths, outcome), Verdict.of(checks)
