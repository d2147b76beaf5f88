"""What every kind of game shares."""

import abc
from collections.abc import Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Numbers, Scalar, float_type
from jaxdrift._numerics.checks import Check, GameError, as_float, finite, require
from jaxdrift._numerics.modules import as_constructed, changed, restore_fields
from jaxdrift.games._coefficients import (
    Coefficient,
    Delta,
    Schedule,
    Stopping,
    StoppingLike,
    Varying,
    as_coefficient,
    as_scalar_term,
    as_stopping,
    batch_shape,
)
from jaxdrift.games._noise import Diffusions, LatticeSteps, Scores
from jaxdrift.losses._base import Loss, LossLike
from jaxdrift.losses._lowering import checked_loss
from jaxdrift.norms._base import Norm, NormLike
from jaxdrift.norms._gauges import as_norm

UNIT_STEPS = [-1.0, 1.0]
# The arguments of a game that are rates per unit of time. Each is checked, and scaled by a horizon.
COEFFICIENTS = ("delta", "running_cost", "stopping", "drift", "diffusion")
GameType = TypeVar("GameType", bound="AbstractGame")


class AbstractGame(eqx.Module):
    """A loss, a drift δ in a norm, a start, and what may be paid before the deadline.

    A game holds what the user stated. Solvers get the `Problem` that it is lowered into.
    """

    loss: Loss
    delta: Delta
    norm: Norm
    start: Float[Array, "*d"]
    running_cost: Scalar | Coefficient | None = eqx.field(default=None, kw_only=True)
    stopping: Stopping = eqx.field(default=None, kw_only=True)

    __repr__ = as_constructed
    __setstate__ = restore_fields

    def _convert(
        self,
        dimension: int,
        loss: LossLike,
        delta: Schedule | ArrayLike | Varying,
        norm: NormLike,
        start: Numbers | None,
        running_cost: ArrayLike | Varying | None,
        stopping: StoppingLike,
    ) -> None:
        self.loss = checked_loss(loss, dimension)
        self.delta = as_scalar_term("delta", delta, dimension)
        self.running_cost = as_scalar_term("running_cost", running_cost, dimension)
        self.stopping = as_stopping(stopping)
        self.norm = as_norm(norm, dimension)
        position = np.zeros(dimension) if start is None else start
        self.start = as_float(position, "start", ndim=(0, 1), shape=lambda shape: () if shape == (1,) else shape)
        if self.start.size != dimension:
            raise GameError(f"start has {self.start.size} coordinate(s), but the game has d={dimension}")

    @property
    def dimension(self) -> int:
        """The dimension d of the space that the sheep move in."""
        if isinstance(self.delta, Coefficient):
            return self.delta._dimension
        return 1 if self.start.ndim == len(batch_shape(self.delta)) else self.start.shape[-1]

    @property
    def _rate(self) -> Scalar | None:
        return None if isinstance(self.stopping, str) else self.stopping

    @property
    @abc.abstractmethod
    def _noise(self) -> Diffusions | LatticeSteps | Scores: ...

    @abc.abstractmethod
    def _lasting(self, rounds: int, last_round: Scalar | None = None) -> "AbstractGame":
        """The discrete game of this many rounds; or, if `last_round` is given, a `ShortenedGame` of that many."""

    def _in_unit_time(self) -> "AbstractGame":
        """The same game, with any horizon taken into its coefficients."""
        return self

    def _checks(self) -> Iterator[Check]:
        if isinstance(self.delta, Schedule):
            yield from self.delta._checks()
        for name, given in coefficients_of(self).items():
            for leaf in jax.tree.leaves(given):
                yield from finite(**{f"each array of {name}" if callable(given) else name: leaf})
            if name in ("delta", "stopping") and eqx.is_array(given):
                yield require(name, given, lambda x: x >= 0, "at least 0")
        if self._rate is not None and rounds_of(self):
            yield require("stopping", self._rate, lambda x: x <= 1, "a chance, at most 1")
        yield from finite(start=np.asarray(self.start) if isinstance(self.start, tuple) else self.start)
        yield from self.loss._checks()
        yield from self.norm._checks()
        yield from self.norm._lowered(self.dimension).checks(self.dimension)


def rounds_of(game: AbstractGame) -> int | None:
    """None in the limit, where time runs from 0 to 1."""
    return getattr(game, "rounds", None)


def coefficients_of(game: AbstractGame) -> dict[str, Any]:
    """Those of the `COEFFICIENTS` that the game has."""
    return {name: getattr(game, name) for name in COEFFICIENTS if getattr(game, name, None) is not None}


def as_game(game: GameType) -> GameType:
    """The game in the working precision. It may have been edited with `eqx.tree_at`, which converts nothing."""
    if not isinstance(game, AbstractGame):
        raise ValueError(f"game must be a Game or a DiscreteGame, not {game!r}")
    if shape := batch_shape(game.delta):
        raise ValueError(f"game has delta of shape {shape}; solve a batch with jax.vmap or jaxdrift.sweep")
    if isinstance(game.delta, Coefficient) and np.ndim(game.start) > (game.dimension > 1):
        raise ValueError("this is a batch of games; solve it with jax.vmap or jaxdrift.sweep")
    changes: dict[str, object] = {}
    if type(game.stopping) is str or callable(game.stopping):
        changes["stopping"] = as_stopping(game.stopping)  # type: ignore[arg-type]
    for name, given in coefficients_of(game).items():
        if callable(given):
            changes[name] = as_coefficient(name, given, game.dimension)
    if not isinstance(game.loss, Loss):
        changes["loss"] = checked_loss(game.loss, game.dimension)
    return jax.tree.map(_in_working_precision, changed(game, **changes))


def _in_working_precision(leaf: ArrayLike) -> Array:
    if isinstance(leaf, jax.Array) and leaf.dtype == float_type() and not leaf.weak_type:
        return leaf
    return as_float(leaf, "a parameter")
