"""A round of a symmetric game, for sheep that each have a score for every class or expert."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdrift._calculus.linear import dot
from jaxdrift._games.symmetric import Multiclass, SymmetricGame
from jaxdrift._play.adversary import Move, best_move, score_move
from jaxdrift._schemes.solution import Solution
from jaxdrift._symmetric.classes import chances_against
from jaxdrift._validation.arrays import Scalar

Scores = Float[Array, "sheep d"]


def for_each(question: Callable[[Array, Array], Array], scores: Scores, played: Int[Array, ""]) -> Array:
    """In blocks, since a query of many experts holds every outcome."""
    return jax.lax.map(lambda own: question(own, played.astype(float)), scores, batch_size=1024)


def played_round(
    solution: Solution,
    scores: Scores,
    played: Int[Array, ""],
    weights: Scores,
    choices: Int[Array, " sheep"] | None,
    randomness: tuple[PRNGKeyArray, Array, Array],
) -> tuple[Move, Float[Array, " sheep"]]:
    """The adversary's move, which is the best one unless its `choices` are given, and each sheep's cost of the round.

    Experts are bound by no constraint. The learner's gain counts against the regret instead.
    """
    game, (key, tags, seeds), everyone = solution._game, randomness, jnp.arange(len(scores), dtype=jnp.int32)
    assert isinstance(game, SymmetricGame)
    if isinstance(game, Multiclass):
        # A constant in the weights would count for every vote alike.
        weights, delta = weights - weights.mean(1, keepdims=True), game.delta * game.unit
        if choices is not None:
            return score_move(game, delta, weights, everyone, choices), jnp.zeros(len(scores))
        chances = list(jax.vmap(functools.partial(chances_against, game))(weights).T)
        return best_move(game, delta, weights, chances, everyone, tags, seeds), jnp.zeros(len(scores))
    if choices is None:
        law = for_each(solution._field.probabilities, scores, played)
        choices = jax.random.categorical(key, jnp.log(law)).astype(jnp.int32)
    work = (weights * jnp.asarray(game.steps)[choices]).sum(1)
    return Move(choices, jnp.zeros(()), _size_if_chances(weights)), work


def _size_if_chances(weights: Scores) -> Scalar:
    """NaN, which makes the move illegal, unless each sheep's weights add up to −1."""
    return jnp.where(abs(dot(weights, jnp.ones(weights.shape[1])) + 1).max() < 1e-4, abs(weights).sum(), jnp.nan)
