"""What the discrete and the continuous game share."""

import abc
from collections.abc import Iterator
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._display.printing import Printable
from jaxdrift._games.schedule import Delta, Schedule, as_delta, batch_shape
from jaxdrift._validation.arrays import Numbers, Point, Scalar, as_float
from jaxdrift._validation.checks import Check, finite, require
from jaxdrift._validation.fields import unchecked
from jaxdrift._validation.status import GameError
from jaxdrift.losses import _base as losses
from jaxdrift.losses._base import LossLike
from jaxdrift.losses._custom import as_loss
from jaxdrift.norms import _base as norms
from jaxdrift.norms._base import NormLike
from jaxdrift.norms._gauges import as_norm

UNIT_STEPS = [-1.0, 1.0]


class AbstractGame(Printable):
    """A loss, a drift δ in a norm, and a start."""

    loss: losses.Loss
    delta: Delta
    norm: norms.Norm
    start: Float[Array, "*d"]
    # A digest of the user's own functions, for the keys of JAX's caches. Only the copy that a solver gets has one.
    _code: str | None = eqx.field(static=True, default=None)

    def _convert(
        self, dimension: int, *, loss: LossLike, delta: Schedule | ArrayLike, norm: NormLike, start: Numbers | None
    ) -> None:
        self.loss = as_loss(loss, dimension)
        self.delta = as_delta(delta)
        self.norm = as_norm(norm, dimension)
        position = np.zeros(dimension) if start is None else start
        self.start = as_float(position, "start", ndim=(0, 1), shape=lambda shape: () if shape == (1,) else shape)
        if self.start.size != dimension:
            raise GameError(f"start has {self.start.size} coordinate(s), but the game has d={dimension}")

    @property
    def dimension(self) -> int:
        """The dimension d of the space that the sheep move in."""
        return 1 if self.start.ndim == len(batch_shape(self.delta)) else self.start.shape[-1]

    @property
    def _origin(self) -> Point:
        return self.start.reshape(-1)

    @property
    @abc.abstractmethod
    def _noise(self) -> Float[Array, "..."]:
        """The steps or the diffusion, as they were given."""

    @property
    def _loss(self) -> losses.StructuredLoss:
        return losses.structured(self.loss)

    def _near_start(self, loss: losses.StructuredLoss) -> tuple[losses.StructuredLoss, Point | None]:
        """The loss as a function of s − origin, and that origin. It is the start if the loss can be moved there, so
        that moving a game changes nothing. Otherwise it is None, and positions round as the start does."""
        origin = jax.lax.stop_gradient(self._origin)
        moved = loss._seen_from(origin)
        return (loss, None) if moved is None else (moved, origin)

    @property
    def _norm(self) -> norms.StructuredNorm:
        return norms.structured(self.norm)

    @property
    def _has_derivative_in_delta(self) -> bool:
        return True

    def _with_delta(self, delta: Schedule | ArrayLike) -> Self:
        """The same game with another δ, which is checked when the game is solved."""
        return unchecked(type(self), **vars(self) | {"delta": delta})

    @abc.abstractmethod
    def _lasting(self, rounds: int, horizon: Scalar | None = None) -> "AbstractGame":
        """The discrete game of this many rounds; or, if `horizon` is given, a `ShortenedGame` of that many."""

    def _checks(self) -> Iterator[Check]:
        if isinstance(self.delta, Schedule):
            yield from self.delta._checks()
        else:
            yield from finite(delta=self.delta)
            yield require("delta", self.delta, lambda x: x >= 0, "at least 0")
        yield from finite(start=self.start)
        yield from self.loss._checks()
        yield from self._norm._checks_in(self.dimension)
