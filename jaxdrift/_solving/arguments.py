"""Turning the arguments of `solve` into a game, a solver and a request."""

from typing import Any

import jax
import numpy as np

from jaxdrift._closed_form.formulas import formula_for
from jaxdrift._games.common import AbstractGame
from jaxdrift._games.continuous import Game
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._games.schedule import batch_shape
from jaxdrift._radial.solver import Radial, is_default_for
from jaxdrift._schemes.interface import Request, Solver
from jaxdrift._validation.arrays import as_float, as_size, float_type, show
from jaxdrift._validation.fields import unchecked
from jaxdrift.losses._base import Loss
from jaxdrift.losses._custom import as_loss
from jaxdrift.solvers import ClosedForm, HighOrder, Recursion

MOST_TIMES = 10**6


def as_game(game: Any) -> Any:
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


def _is_ready(leaf: Any, dtype: np.dtype) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type


def choose_solver(game: AbstractGame, solver: Solver | None) -> Solver:
    """The default depends on the game's types alone, so that eager and traced calls agree. Where a known
    anisotropy rules `Radial` out, it would itself hand the game to `HighOrder`."""
    if solver is None:
        if not isinstance(game, Game):
            return Recursion()
        return ClosedForm() if formula_for(game) else Radial() if is_default_for(game) else HighOrder()
    check_solver(solver)
    if not isinstance(game, solver._solves):
        remedy = "call game.discretize(rounds)" if isinstance(game, Game) else "use solvers.Recursion()"
        raise ValueError(
            f"solver {type(solver).__name__} is for a {solver._solves.__name__}, not a {type(game).__name__}; {remedy}"
        )
    return solver


def check_solver(solver: Any) -> None:
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an instance from jaxdrift.solvers, such as HighOrder(), not {solver!r}")


def as_request(game: AbstractGame, times: Any, region: Any) -> Request:
    region = as_size(region, "region", zero=True)
    if isinstance(times, str) and times == "all":
        return Request("all", region)
    if (count := len(times) if isinstance(times, range | list) else getattr(times, "size", 0)) > MOST_TIMES:
        raise ValueError(f"times has {count:,} entries, over the limit of {MOST_TIMES:,}; pass times='all'")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(times)):
        raise ValueError("times is static, so it cannot be traced; pass Python numbers, or times='all'")
    values = np.asarray([] if times is None else list(times) if isinstance(times, range) else times).ravel()
    if values.dtype.kind not in "fiu":
        raise ValueError(f"times must be a list of numbers or 'all', not {times!r}")
    if isinstance(game, DiscreteGame):
        if not ((values >= 0) & (values <= game.rounds) & (abs(values - np.round(values)) < 1e-6)).all():
            raise ValueError(f"times must be whole rounds from 0 to {game.rounds}, not {show(values)}")
        return Request(tuple(sorted({0, *np.round(values).astype(int).tolist()})), region)
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"times must lie in [0, 1], not {show(values)}")
    return Request(tuple(sorted({0.0, *values.astype(float).tolist()})), region)
