"""The potential of a user's game, asked of its solution."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import lower
from jaxdrift._core.solution import Solution
from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Scalar, is_traced, real
from jaxdrift._numerics.checks import GameError
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.games._symmetric import Multiclass
from jaxdrift.solvers._solve import solve
from jaxdrift.training._plurality import Labels, Losses, Scores, Times


class SolvedGame(eqx.Module):
    """φ at any scores and at any share of the game's time."""

    solution: Solution
    classes: int = eqx.field(static=True)

    def __call__(self, behind: Scores, is_label: Labels, t: Times, last_time: Scalar) -> Losses:
        solved, times = self.solution._solved, t * last_time
        if solved.problem.is_symmetric:
            # The first class takes the label's place among the rivals.
            scores = -jnp.where(is_label, behind[:1], behind).at[0].set(0)
            return self.solution.potential(real(scores.T), times)
        margins, rounds = real(behind.sum(0)), solved.problem.rounds
        if rounds is None:
            return self.solution.potential(margins, times)
        # In straight lines between the points of the nearest round's lattice.
        played = jnp.broadcast_to(real(jnp.round(times * rounds)), margins.shape)
        cell = abs(solved.problem.noise.frame.basis).reshape(())
        below = jax.vmap(solved.nearest)(margins[:, None] - cell / 2, played)[:, 0]
        low, high = self.solution.potential(jnp.stack([below, below + cell]), played)
        return low + (margins - below) / cell * (high - low)


def solved_game(game: AbstractGame, solver: Solver | None, last_time: Scalar) -> SolvedGame:
    """A game is refused here unless its solution answers at every margin until `last_time`."""
    game = as_game(game)._in_unit_time()
    problem, has_classes = lower(game), isinstance(game, Multiclass)
    if has_classes and problem.rounds is not None:
        raise ValueError("logits are not whole votes, so a training loss takes games.multiclass without rounds")
    if not has_classes and problem.dimension > 1:
        raise ValueError(f"a training loss takes a game in one dimension, or games.multiclass, and not {game!r}")
    try:
        solution = solve(game, solver, times="all", region=np.inf)
    except GameError as error:
        message = f"a training loss needs a game and a solver that answer at any logits: {error}"
        raise GameError(message, error.status) from error
    if not has_classes and problem.rounds is None and not is_traced((solution, last_time)):
        _check_answers(solution, float(last_time))
    return SolvedGame(solution, problem.dimension if has_classes else 2)


def _check_answers(solution: Solution, last_time: float) -> None:
    """A grid is least accurate just before the deadline, and in training it cannot be refined."""
    times = 1 - np.geomspace(1, max(1 - last_time, 1e-6), 25)
    is_answered = np.asarray(_is_answered(solution, times))
    if not is_answered.all():
        raise GameError(
            f"this game's potential is not known to 1% at τ = {times[is_answered.argmin()]:.6g}; pass a lower "
            "last_time, or name a grid, as in solver=solvers.HighOrder(points=...), to get its answers unchecked"
        )


@jax.jit
def _is_answered(solution: Solution, times: Float[Array, " times"]) -> Array:
    low, high = solution._solved.extent()[:, 0]
    margins = jnp.linspace(low, high, 4001)
    return jax.lax.map(lambda time: ~jnp.isnan(solution.potential(margins, time)).any(), times)
