"""The `play` function."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, check_memory, planned
from jaxdrift._core.problem import Problem, Request, lower
from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import gigabytes_of
from jaxdrift._numerics.checks import GameError, Status, as_count, enforce
from jaxdrift._studies.players import OwnAdversary, Shepherd, traced_adversary, traced_shepherd
from jaxdrift._studies.rounds import Play, play_rounds
from jaxdrift._studies.strategies import Response, best_response
from jaxdrift.games._common import as_game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.solvers import Recursion
from jaxdrift.solvers._lattice.potential import LatticePotential
from jaxdrift.solvers._solve import solve
from jaxdrift.solvers._symmetric.rounds import SortedPotential


def play(
    game: DiscreteGame | SymmetricGame,
    *,
    sheep: int,
    key: PRNGKeyArray,
    shepherd: Shepherd | None = None,
    adversary: OwnAdversary | None = None,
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
            is the best response to the shepherd, so with many sheep `loss` comes to its `worst_case`. It draws its
            steps, and then changes as few as it needs to meet (1) with none to spare.
        trajectories: Whether to keep the positions of every round.
        solver: A `Recursion`. The default keeps the whole lattice if that fits in memory.
        throw: Whether an illegal move raises `ValueError`. If not, or where it is traced, the `loss` is NaN and the
            `status` is `ILLEGAL_MOVE`.

    Positions, weights and steps are `(sheep,)` for d = 1 and `(sheep, d)` otherwise. Both players are compiled, so
    they are written with `jax.numpy`, and `t` is traced. An adversary who may stop does so at the best time, and a
    sheep that is stopped has no weight. A game that stops at random is played to its last round, since the loss is the
    mean over when it stops.
    """
    problem = lower(as_game(game), "all", throw=throw)
    if problem.rounds is None:
        raise ValueError("play needs a DiscreteGame; call game.discretize(rounds)")
    sheep = as_count(sheep, "sheep")
    if not isinstance(key, jax.Array) or key.shape != (() if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else (2,)):
        raise ValueError(f"key must be one random key, such as jax.random.key(0), not {key!r}")
    limit = getattr(solver, "memory_limit", DEFAULT_MEMORY_LIMIT)
    arrays = (
        4 * len(problem.noise.steps)
        + 4 * bool(problem.terms)
        + problem.dimension * (4 + (2 * problem.rounds if trajectories else 0))
    )
    check_memory(gigabytes_of(arrays * sheep), limit, "use fewer sheep or no trajectories")
    if solver is None and not problem.is_symmetric:
        # A legal adversary can send a few sheep anywhere, so a band is the last resort.
        whole = planned(Recursion(np.inf, memory_limit=np.inf), problem, Request())
        solver = Recursion(np.inf if whole.cost.gigabytes <= DEFAULT_MEMORY_LIMIT else None)
    solution = solve(game, solver, times="all", region=0, throw=throw)
    if not isinstance(solution._solved, LatticePotential | SortedPotential):
        raise ValueError("sheep play a DiscreteGame, on the lattice of solvers.Recursion()")

    response = _response_to(problem, shepherd, throw) if shepherd is not None and adversary is None else None
    result, verdict = play_rounds(
        solution,
        sheep,
        key,
        None if shepherd is None else traced_shepherd(shepherd, problem, sheep),
        None if adversary is None else traced_adversary(adversary, problem, sheep, key),
        response,
        trajectories,
    )
    if throw:
        enforce(verdict.checks())
    return result


def _response_to(problem: Problem, shepherd: Shepherd, throw: bool) -> Response:
    try:
        response = best_response(problem, shepherd, playable=True)
        enforce(response.verdict.checks() if throw else ())
    except GameError as error:
        if error.status == Status.ILLEGAL_MOVE:
            raise
        raise GameError(f"{error}. To play this shepherd, pass an adversary", error.status) from error
    return response
