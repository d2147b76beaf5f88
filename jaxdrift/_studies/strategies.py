"""The `worst_case` function."""

import jax
import jax.numpy as jnp

from jaxdrift._core.problem import Problem, lower
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.checks import GameError, Status, enforce, first_failure
from jaxdrift._numerics.failures import nan_gradient_unless, unless_failed
from jaxdrift._numerics.functions import forget_old_code
from jaxdrift._studies.experts_response import ExpertsResponse, experts_response
from jaxdrift._studies.players import Shepherd
from jaxdrift._studies.sheep_response import SheepResponse, sheep_response
from jaxdrift.games._common import as_game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.solvers._solve import value

Response = SheepResponse | ExpertsResponse


def worst_case(game: DiscreteGame | SymmetricGame, shepherd: Shepherd) -> Scalar:
    """The most that an adversary can make this strategy lose. It is exact, and never below `value(game)`.

    Args:
        game: A `DiscreteGame`, with very many sheep; or `games.experts` with rounds, where the loss is the regret.
        shepherd: `shepherd(positions, t)` returns the weights for the round after t rounds, as in `play`. A sheep's
            weight depends on its own position alone, though all may share a factor, such as one that normalises them.
            Among experts, each row of weights is minus the chances of following them, and must add up to −1. It may be
            an Equinox module.

    It works under `jit` and `vmap`, and is differentiable in the shepherd's arrays and in the game's. A strategy or a
    game that cannot be graded raises `ValueError`, or gives NaN where that is traced.
    """
    game = as_game(game)
    problem = lower(game, throw=True)
    if problem.rounds is None:
        raise ValueError("worst_case needs a game with rounds; call game.discretize(rounds)")
    response = best_response(problem, shepherd, playable=False)
    enforce(response.verdict.checks())
    ok = (problem.status == Status.OK) & (first_failure(response.verdict.checks()) == Status.OK)
    if problem.delta.is_function:
        # Only a solve tells whether the steps can meet such a δ wherever sheep go.
        ok &= ~jnp.isnan(value(jax.lax.stop_gradient(game)))
    return unless_failed(ok, response.loss, nan_gradient_unless(ok, response.loss))


def best_response(problem: Problem, shepherd: Shepherd, *, playable: bool) -> Response:
    forget_old_code()
    if not problem.is_symmetric:
        return sheep_response(problem, shepherd)
    if not problem.noise.are_experts:
        raise GameError("there is no best response to be had in a game of many classes")
    return experts_response(problem, shepherd, playable)
