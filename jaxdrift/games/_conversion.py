"""A game as the solvers take it."""

from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxdrift._numerics.arrays import Point, float_type
from jaxdrift._numerics.checks import as_float
from jaxdrift._numerics.digests import digest_of_call, holds_own_code
from jaxdrift._numerics.functions import evaluate
from jaxdrift._numerics.modules import unchecked
from jaxdrift.games._coefficients import Coefficient, traced
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._schedule import batch_shape
from jaxdrift.games._stopping import as_stopping
from jaxdrift.losses._base import Loss, structured
from jaxdrift.losses._custom import as_loss
from jaxdrift.norms._base import Norm

GameType = TypeVar("GameType", bound=AbstractGame)


def as_game(game: GameType) -> GameType:
    """The game in the working precision. It may have been edited with `eqx.tree_at`, which converts nothing."""
    if not isinstance(game, AbstractGame):
        raise ValueError(f"game must be a Game or a DiscreteGame, not {game!r}")
    if shape := batch_shape(game.delta):
        raise ValueError(f"game has delta of shape {shape}; solve a batch with jax.vmap or jaxdrift.sweep")
    if np.ndim(game.start) > (game.dimension > 1) and isinstance(game.delta, Coefficient):
        raise ValueError("this is a batch of games; solve it with jax.vmap or jaxdrift.sweep")
    # A function may read something that has changed since it was last traced.
    given = {name: getattr(game, name, None) for name in ("delta", "running_cost", "drift", "diffusion")}
    changes: dict[str, object] = {
        name: traced(name, each, game.dimension) for name, each in given.items() if callable(each)
    }
    if type(game.stopping) is str:
        changes["stopping"] = as_stopping(game.stopping)
    loss = game.loss if isinstance(game.loss, Loss) else as_loss(game.loss, game.dimension)
    loss, norm = loss._without_closure(game.dimension), game.norm._without_closure(game.dimension)
    if changes or loss is not game.loss or norm is not game.norm:
        game = unchecked(type(game), **vars(game) | changes | {"loss": loss, "norm": norm})
    dtype = float_type()
    game = jax.tree.map(lambda leaf: leaf if _is_ready(leaf, dtype) else as_float(leaf, "a parameter"), game)
    if not holds_own_code((loss, norm)):
        return game
    code = digest_of_call(_loss_and_norm, game.loss, game.norm, np.ones(game.dimension, dtype))
    return unchecked(type(game), **vars(game) | {"_code": code})


def _loss_and_norm(loss: Loss, norm: Norm, point: Point) -> tuple[Array, ...]:
    size = evaluate(norm, point) if holds_own_code(norm) else point
    return structured(loss)._at(point, 0.0), structured(loss)._breakpoints(), size


def _is_ready(leaf: ArrayLike, dtype: np.dtype) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type
