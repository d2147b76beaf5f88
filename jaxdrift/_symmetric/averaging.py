"""A loss that jumps, on a grid of scores."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._games.symmetric import SymmetricGame
from jaxdrift._validation.arrays import Point, Scalar, float_type
from jaxdrift._validation.failures import without_derivative

Losses = Float[Array, "*nodes"]


def cell_means(game: SymmetricGame, spacing: Scalar | float, scores: Float[Array, "*nodes d"]) -> Losses:
    """The mean of the loss over the cell around each node. One that cannot jump is just read there."""
    *jumps_in_arrays, jumps = game._loss._dependence(count := game.dimension).jumps
    if not jumps:
        return game._loss._sample(scores)
    # On a lattice rule of prime size the differences of two scores are evenly spread. Its points are tilted off the
    # ties, and their opposites then share a tie evenly.
    size = 127 if game._loss._may_hide_breaks else 17
    turns = np.arange(size)[:, None] * np.array([pow(29, score, size) for score in range(count)])[None] % size
    half = (turns + 0.5 + 1e-2 * np.arange(count)[None]) / size - 0.5
    offsets = np.concatenate([half, -half])

    def add_sample(sums: Losses, offset: Point) -> tuple[Losses, None]:
        return sums + game._loss._sample(scores + jnp.broadcast_to(offset * spacing, scores.shape)), None

    sums = jax.lax.scan(add_sample, jnp.zeros(scores.shape[:-1]), jnp.asarray(offsets, float_type()))[0]
    # Samples miss the motion of a jump.
    moving = [leaf for leaf, moves in zip(jax.tree.leaves(game._loss), jumps_in_arrays, strict=True) if moves]
    return sums / len(offsets) + (without_derivative(moving) if moving else 0)


def may_hide_jump(game: SymmetricGame) -> bool:
    return game._loss._may_hide_breaks and game._loss._dependence(game.dimension).jumps[-1]
