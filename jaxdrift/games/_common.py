"""What the discrete and the continuous game share."""

import abc
from collections.abc import Iterator
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Count, Numbers, Point, Scalar
from jaxdrift._numerics.checks import Check, GameError, as_float, finite, require
from jaxdrift._numerics.modules import Printable, unchecked
from jaxdrift.games._coefficients import Coefficient, Varying, as_coefficient
from jaxdrift.games._schedule import Delta, Schedule, as_delta, batch_shape
from jaxdrift.games._stakes import Stakes
from jaxdrift.games._stopping import Adversary, Stopping, StoppingLike, as_stopping
from jaxdrift.losses import _base as losses
from jaxdrift.losses._base import LossLike
from jaxdrift.losses._custom import as_loss
from jaxdrift.norms import _base as norms
from jaxdrift.norms._base import NormLike
from jaxdrift.norms._gauges import as_norm

UNIT_STEPS = [-1.0, 1.0]


class AbstractGame(Printable):
    """A loss, a drift δ in a norm, a start, and what may be paid before the deadline."""

    loss: losses.Loss
    delta: Delta | Coefficient
    norm: norms.Norm
    start: Float[Array, "*d"]
    running_cost: Scalar | Coefficient | None = eqx.field(default=None, kw_only=True)
    stopping: Stopping = eqx.field(default=None, kw_only=True)
    # A digest of the user's own functions, for the keys of JAX's caches. Only the copy that a solver gets has one.
    _code: str | None = eqx.field(static=True, default=None, kw_only=True)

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
        self.loss, self._code = as_loss(loss, dimension), None
        self.delta = as_coefficient("delta", delta, dimension) if callable(delta) else as_delta(delta)
        if callable(running_cost):
            self.running_cost = as_coefficient("running_cost", running_cost, dimension)
        else:
            self.running_cost = None if running_cost is None else as_float(running_cost, "running_cost", ndim=(0,))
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
            return self.delta.traits.dimension
        return 1 if self.start.ndim == len(batch_shape(self.delta)) else self.start.shape[-1]

    @property
    def _origin(self) -> Point:
        return self.start.reshape(-1)

    @property
    def _functions(self) -> dict[str, Coefficient]:
        """The coefficients that vary, by the names of their arguments."""
        return {name: value for name, value in sorted(vars(self).items()) if isinstance(value, Coefficient)}

    @property
    def _terms(self) -> list[str]:
        """What the game has beyond a loss, δ and noise, as a refusal names it."""
        given = [name for name in ("running_cost", "stopping", "drift") if getattr(self, name, None) is not None]
        return given + [f"a {name} that is a function" for name in self._functions if name not in given]

    @property
    def _rate(self) -> Scalar | None:
        """The rate, or the chance in a round, at which the game ends early."""
        return None if isinstance(self.stopping, str) else self.stopping

    @property
    def _constant_cost(self) -> Scalar | float:
        return 0.0 if isinstance(self.running_cost, Coefficient | None) else self.running_cost

    @property
    def _adversary_stops(self) -> bool:
        return isinstance(self.stopping, Adversary)

    @property
    def _is_limit(self) -> bool:
        """Whether time runs from 0 to 1, and not in rounds."""
        return False

    @property
    def _horizon(self) -> Count:
        """The time of the deadline."""
        return 1

    @property
    def _stakes(self) -> losses.StructuredLoss:
        if not isinstance(self.running_cost, Coefficient):
            return self._loss
        horizon = jnp.asarray(self._horizon, float)
        return unchecked(Stakes, loss=self._loss, cost=self.running_cost, origin=self._origin, horizon=horizon)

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
    def _scheduled_delta(self) -> Delta:
        """δ, unless it is a function. Then it is its mean at the start, for what only needs its size."""
        return self._at_start(self.delta) if isinstance(self.delta, Coefficient) else self.delta

    def _at_start(self, coefficient: Coefficient) -> Float[Array, "*shape"]:
        """Its mean over time."""
        shares = np.arange(0.5, 16) / 16 if "t" in coefficient.traits.reads else np.array([0.5])
        times = jnp.asarray(self._horizon, float) * shares
        return jax.vmap(coefficient._at, (None, 0))(self._origin, times).mean(0)

    @property
    def _norm(self) -> norms.StructuredNorm:
        return norms.structured(self.norm)

    @property
    def _has_derivative_in_delta(self) -> bool:
        return True

    def _with_delta(self, delta: Schedule | ArrayLike | Coefficient) -> Self:
        """The same game with another δ, which is checked when the game is solved."""
        return unchecked(type(self), **vars(self) | {"delta": delta})

    @abc.abstractmethod
    def _lasting(self, rounds: int, horizon: Scalar | None = None) -> "AbstractGame":
        """The discrete game of this many rounds; or, if `horizon` is given, a `ShortenedGame` of that many."""

    def _checks(self) -> Iterator[Check]:
        if isinstance(self.delta, Schedule):
            yield from self.delta._checks()
        elif not isinstance(self.delta, Coefficient):
            yield from finite(delta=self.delta)
            yield require("delta", self.delta, lambda x: x >= 0, "at least 0")
        for name, coefficient in self._functions.items():
            yield from coefficient._checks(name)
        if not isinstance(self.running_cost, Coefficient | None):
            yield from finite(running_cost=self.running_cost)
        if self._rate is not None:
            yield from finite(stopping=self._rate)
            yield require("stopping", self._rate, lambda x: x >= 0, "at least 0")
        yield from finite(start=self.start)
        yield from self.loss._checks()
        yield from self._norm._checks_in(self.dimension)
