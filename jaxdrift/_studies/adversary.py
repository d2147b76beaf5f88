"""An adversary for finitely many sheep, who must meet constraint (1) in every round and not just on average."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.linear import combine, total

Weights = Float[Array, "sheep d"]
Choices = Int[Array, " sheep"]


def _work(weights: Weights, steps: Float[Array, "*#sheep d"]) -> Float[Array, " sheep"]:
    return combine(steps.T, list(weights.T))


def surplus_of(game: DiscreteGame, weights: Weights, choices: Choices) -> tuple[Scalar, Scalar]:
    """The left side of (1) less its right side, and the size that its rounding is relative to."""
    surplus = _work(weights, game.steps[choices]) - game.delta * game.norm(weights)
    return surplus.sum(), abs(weights).sum() * abs(game.steps).max()


def choose_steps(game: DiscreteGame, weights: Weights, chances: Sequence[Array], key: PRNGKeyArray) -> Choices:
    """Draw each sheep's step by its `chances`, and then change a few so that (1) holds with next to nothing to spare.

    Any surplus comes straight off the average potential. Chance alone would leave one of order 1/√sheep in each round.
    """
    draw_key, turn_key = jax.random.split(key)
    draws = jax.random.uniform(draw_key, (len(weights),), jnp.float32)
    drawn = total((draws >= passed).astype(int) for passed in itertools.accumulate(chances[:-1]))
    surplus, size = surplus_of(game, weights, drawn)
    shortfall = 16 * epsilon() * size - surplus
    sign = jnp.where(shortfall > 0, 1, -1)

    # Only steps that the sheep might have drawn keep its potential on the supporting plane.
    options = [
        (jnp.where(chance > 256 * epsilon(), sign * _work(weights, step), -jnp.inf), jnp.asarray(index))
        for index, (step, chance) in enumerate(zip(game.steps, chances, strict=True))
    ]
    most, extreme = functools.reduce(
        lambda a, b: (jnp.maximum(a[0], b[0]), jnp.where(a[0] >= b[0], a[1], b[1])), options
    )
    gains = jnp.maximum(most - sign * _work(weights, game.steps[drawn]), 0)

    # The changes begin at a random sheep, or the first few would bear them all.
    first = jax.random.randint(turn_key, (), 0, len(weights))
    running = jnp.cumsum(gains)
    running += jnp.where(jnp.arange(len(weights)) < first, running[-1], 0) - (running[first] - gains[first])
    changed = jnp.where(shortfall > 0, running - gains < shortfall, running <= -shortfall)
    return jnp.where(changed & (gains > 0), extreme, drawn)
