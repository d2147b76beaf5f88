"""The `play` function."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch, LoopPlan, check_memory
from jaxdrift._core.potential import Request
from jaxdrift._core.solution import Solution
from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Scalar, all_known, epsilon, float_type, gigabytes_of, namespace, real, show
from jaxdrift._numerics.checks import Check, Status, as_count, enforce, first_failure
from jaxdrift._numerics.failures import unless_failed, without_derivative
from jaxdrift._numerics.modules import printed
from jaxdrift._numerics.tables import take
from jaxdrift._studies.accounts import Accounts
from jaxdrift._studies.adversary import Move, best_move, for_each, played_round, score_move
from jaxdrift.games._conversion import as_game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.solvers import Recursion
from jaxdrift.solvers._solve import solve

Positions = Float[Array, "sheep *d"]
Cells = Int[Array, "sheep d"]
_State = tuple[Cells, Accounts]
# The rounds played, a key, and random bits.
_Round = tuple[Int[Array, ""], PRNGKeyArray, Array]
Shepherd = Callable[[Positions, Int[Array, ""]], ArrayLike]
Adversary = Callable[[Positions, Positions, Int[Array, ""], PRNGKeyArray], ArrayLike]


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


class _Verdicts(NamedTuple):
    """What the referee saw in a round."""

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
            "the shepherd made an illegal move: its weights are not finite, or for experts do not add up to −1",
            "the adversary made an illegal move: it gave a sheep a step that is not one of the game's steps",
            "the adversary made an illegal move: it broke constraint (1), since the mean of w·z − δ‖w‖ is {}",
        )
        for kind, fault in enumerate(faults):
            yield Check(
                passed[kind, first],
                lambda fault=fault: f"at t = {first}, {fault.format(show(self.surplus[first]))}",  # type: ignore[misc]
                Status.ILLEGAL_MOVE if kind else Status.BAND_TOO_NARROW,
            )


def play(
    game: DiscreteGame | SymmetricGame,
    *,
    sheep: int,
    key: PRNGKeyArray,
    shepherd: Shepherd | None = None,
    adversary: Adversary | None = None,
    trajectories: bool = False,
    solver: Solver | None = None,
    throw: bool = True,
) -> Play:
    """Play a discrete game with this many `sheep`, who all begin at its start.

    Args:
        game: A `DiscreteGame`, or one of `games` with rounds. Among experts, each sheep is a learner of its own, whose
            weights add up to −1, and `loss` is their mean regret.
        sheep: How many.
        key: A `jax.random.key`.
        shepherd: `shepherd(positions, t)` returns the weights for the round after t rounds. The default is optimal.
        adversary: `adversary(positions, weights, t, key)` returns each sheep's step, one of `game.steps`. The default
            draws the best steps for the weights, then changes as few as it needs to meet (1) with none to spare.
        trajectories: Whether to keep the positions of every round.
        solver: A `Recursion`. The default keeps the whole lattice if that fits in memory.
        throw: Whether an illegal move raises `ValueError`. If not, or where it is traced, the `loss` is NaN and the
            `status` is `ILLEGAL_MOVE`.

    Positions, weights and steps are `(sheep,)` for d = 1 and `(sheep, d)` otherwise. Both players are compiled, so
    they are written with `jax.numpy`, and `t` is traced. An adversary who may stop does so at the best time, and a
    sheep that is stopped has no weight. A game that stops at random is played to its last round, since the loss is the
    mean over when it stops.
    """
    if not isinstance(game := as_game(game), DiscreteGame | SymmetricGame) or game.rounds is None:
        raise ValueError("play needs a DiscreteGame; call game.discretize(rounds)")
    sheep = as_count(sheep, "sheep")
    if not isinstance(key, jax.Array) or key.shape != (() if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else (2,)):
        raise ValueError(f"key must be one random key, such as jax.random.key(0), not {key!r}")
    limit = getattr(solver, "memory_limit", DEFAULT_MEMORY_LIMIT)
    arrays = (
        4 * len(game.steps) + 4 * bool(game._terms) + game.dimension * (4 + (2 * game.rounds if trajectories else 0))
    )
    check_memory(gigabytes_of(arrays * sheep), limit, "use fewer sheep or no trajectories")
    solver = solver or (_widest(game) if isinstance(game, DiscreteGame) else None)
    solution = solve(game, solver, times="all", region=0, throw=throw)
    result, verdicts = _play(solution, sheep, key, shepherd, adversary, trajectories)
    if throw and (seen := all_known(verdicts)) is not None:
        with jax.core.eval_context():
            enforce(seen.checks())
    return result


def _widest(game: DiscreteGame) -> Recursion:
    """A legal adversary can send a few sheep anywhere, so a band is the last resort."""
    whole = Recursion(np.inf, memory_limit=np.inf)._fit(game, Request("all"), Batch.of(game))
    assert isinstance(whole, LoopPlan)
    return Recursion(np.inf if whole.gigabytes <= DEFAULT_MEMORY_LIMIT else None)


@eqx.filter_jit
def _play(
    solution: Solution,
    sheep: int,
    key: PRNGKeyArray,
    shepherd: Shepherd | None,
    adversary: Adversary | None,
    keep: bool,
) -> tuple[Play, _Verdicts]:
    constant = jax.lax.stop_gradient(solution)
    game = constant._game
    assert isinstance(game, DiscreteGame | SymmetricGame)
    assert game.rounds is not None
    positions_shape = (sheep, *np.shape(game.start))

    def places(moves: Float[Array, "sheep d"]) -> Positions:
        return (game._origin[None] + moves).reshape(positions_shape)

    def as_vectors(move: ArrayLike, name: str) -> Float[Array, "sheep d"]:
        move = jnp.asarray(move, float_type())
        if move.shape not in (positions_shape, (sheep, game.dimension), positions_shape[1:]):
            raise ValueError(f"{name} must return the shape of the positions, {positions_shape}, not {move.shape}")
        return jnp.broadcast_to(move.reshape(-1, game.dimension), (sheep, game.dimension))

    def chosen(steps: ArrayLike) -> tuple[Int[Array, " sheep"], Bool[Array, ""]]:
        """Which of the game's steps these are, and whether they are any."""
        misses = abs(as_vectors(steps, "adversary")[:, None] - game.steps[None]).max(-1)
        return misses.argmin(1).astype(jnp.int32), (misses.min(1) <= 1e-6 * jnp.abs(game.steps).max()).all()

    def judged(move: Move, in_band: Bool[Array, ""], known_steps: Bool[Array, ""]) -> _Verdicts:
        has_drift = move.surplus >= -64 * epsilon() * move.size
        return _Verdicts(in_band, jnp.isfinite(move.size), known_steps, has_drift, move.surplus / sheep)

    def play_scores(state: _State, inputs: _Round) -> tuple[_State, tuple[_Verdicts, Positions | None]]:
        assert isinstance(game, SymmetricGame)
        (cells, accounts), (played, key, seeds) = state, inputs
        scores, stops = real(cells) * game.unit, jnp.full(sheep, 0.0 if game._rate is None else game._rate)
        accounts = accounts.before_round(game, scores, played, stops, key)
        weights = (
            for_each(constant._field.weights, scores, played)
            if shepherd is None
            else as_vectors(shepherd(scores, played), "shepherd")
        )
        choices, known_steps = (
            (None, jnp.ones((), bool)) if adversary is None else chosen(adversary(scores, weights, played, key))
        )
        move, costs = played_round(constant, scores, played, weights, choices, (key, tags, seeds))
        cells += jnp.asarray(np.rint(game.steps / game.unit), cells.dtype)[move.choices]
        return (cells, accounts.charged(costs)), (
            judged(move, jnp.ones((), bool), known_steps),
            accounts.moves(scores) if keep else None,
        )

    def play_round(state: _State, inputs: _Round) -> tuple[_State, tuple[_Verdicts, Positions | None]]:
        assert isinstance(game, DiscreteGame)
        (cells, accounts), (played, key, seeds) = state, inputs
        corner, rule, following, scale, stops, covers = constant._round_block(played)
        shape = following[0].shape
        kinds = jnp.zeros(sheep, cells.dtype)
        for axis, size in enumerate(shape):
            kinds = kinds * size + jnp.clip(cells[:, axis] - corner[axis].astype(cells.dtype), 0, size - 1)
        following, moves = [values.ravel() for values in following], game._frame.displacement(cells.astype(int), played)
        rule = dataclasses.replace(rule, delta=rule.delta.ravel()) if rule.delta.ndim else rule
        accounts = accounts.before_round(game, moves, played, stops.ravel()[kinds], key)
        positions = places(accounts.moves(moves))
        seen = positions if game._adversary_stops else places(moves)

        # Many sheep share a cell, so the optimal moves are found for the cells.
        if shepherd is None:
            best = rule.weights(following)
            weights, chances, delta = scale * jnp.stack(best, -1), rule.probabilities(following, best), rule.delta
        else:
            delta = rule.delta[kinds] if rule.delta.ndim else rule.delta
            weights = as_vectors(shepherd(seen, played), "shepherd")
            chances = dataclasses.replace(rule, delta=delta).probabilities(
                [values[kinds] for values in following], list(weights.T)
            )
            kinds = jnp.arange(sheep, dtype=cells.dtype)
        if game._adversary_stops:
            # A sheep that the adversary has stopped has no weight, so its further steps count for nothing.
            delta, chances = delta[kinds] if delta.ndim else delta, [chance[kinds] for chance in chances]
            weights, kinds = weights[kinds] * accounts.playing[:, None], jnp.arange(sheep, dtype=cells.dtype)

        known_steps = jnp.ones((), bool)
        if adversary is None:
            move = best_move(game, delta, weights, chances, kinds, tags, seeds)
        else:
            choices, known_steps = chosen(adversary(seen, weights[kinds].reshape(positions_shape), played, key))
            move = score_move(game, delta, weights, kinds, choices)
        verdicts = judged(move, covers(cells), known_steps)
        taken = jnp.stack([take(jnp.asarray(axis, cells.dtype), move.choices) for axis in game._lattice.offsets.T], -1)
        return (cells + taken, accounts), (verdicts, positions if keep else None)

    # Only the default adversary uses the bits, and only another uses the keys.
    tags, seeds = jnp.split(jax.random.bits(key, (sheep + 3 * game.rounds,), jnp.uint32), [sheep])
    per_round = jnp.arange(game.rounds), jax.random.split(key, game.rounds), seeds.reshape(-1, 3)
    cells = jnp.zeros((sheep, game.dimension), jnp.int32)
    (cells, accounts), (verdicts, before) = jax.lax.scan(
        play_round if isinstance(game, DiscreteGame) else play_scores, (cells, Accounts.opened(game, sheep)), per_round
    )
    moves = (
        game._frame.displacement(cells.astype(int), game.rounds)
        if isinstance(game, DiscreteGame)
        else real(cells) * game.unit
    )
    final = places(accounts.moves(moves))
    status = jnp.where(solution.status == Status.OK, first_failure(verdicts.checks()), solution.status)
    # Random steps hide how the loss depends on the game, so its derivative is NaN rather than 0.
    nan_gradient = without_derivative(solution._game)
    loss = unless_failed(
        status == Status.OK,
        accounts.mean_loss(game, moves),
        nan_gradient,
    )
    paths = None if before is None else jnp.concatenate([before, final[None]])
    result = Play(loss, solution.value, final, verdicts.surplus, paths, status)
    return result, jax.tree.map(
        lambda seen: jnp.where(solution.status == Status.OK, seen, jnp.ones_like(seen)), verdicts
    )
