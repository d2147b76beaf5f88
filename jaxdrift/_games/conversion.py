"""A game as the solvers take it."""

from typing import TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxdrift._games.common import AbstractGame
from jaxdrift._games.schedule import batch_shape
from jaxdrift._validation.arrays import as_float, float_type
from jaxdrift._validation.fields import unchecked
from jaxdrift.losses._base import Loss
from jaxdrift.losses._custom import as_loss

GameType = TypeVar("GameType", bound=AbstractGame)


def as_game(game: GameType) -> GameType:
    """The game in the working precision. It may have been edited with `eqx.tree_at`, which converts nothing."""
    if not isinstance(game, AbstractGame):
        raise ValueError(f"game must be a Game or a DiscreteGame, not {game!r}")
    if batch_shape(game.delta):
        raise ValueError(
            f"game has delta of shape {batch_shape(game.delta)}; solve a batch with jax.vmap or jaxdrift.sweep"
        )
    loss = game.loss if isinstance(game.loss, Loss) else as_loss(game.loss, game.dimension)
    loss, norm = loss._without_closure(game.dimension), game.norm._without_closure(game.dimension)
    if loss is not game.loss or norm is not game.norm:
        game = unchecked(type(game), **vars(game) | {"loss": loss, "norm": norm})
    dtype = float_type()
    return jax.tree.map(lambda leaf: leaf if _is_ready(leaf, dtype) else as_float(leaf, "a parameter"), game)


def _is_ready(leaf: ArrayLike, dtype: np.dtype) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type
