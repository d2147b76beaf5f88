"""The times at which a solution can be queried, and the snapshots of the time loop that serve them."""

from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._numerics.arrays import EitherArray, Flag, Scalar, epsilon, is_traced, namespace, show
from jaxdrift._numerics.interpolation import lagrange_weights

MOST_TIMES = 10**6
# With times="all", snapshots are evenly spaced in √θ, in which the potential stays smooth as it nears the deadline.
_SNAPSHOTS = {1: 96, 2: 32, 3: 16}

TimesLike = ArrayLike | Sequence[float] | Literal["all"] | None


class KeptTimes(eqx.Module):
    """The start, and the other times that were asked for. They are rounds in a discrete game.

    Attributes:
        between: Those after the start and before the deadline, ascending. They are data, so others compile nothing.
    """

    between: Float[EitherArray, " times"] | None = None
    has_deadline: bool = eqx.field(static=True, default=False)
    is_all: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, times: TimesLike, rounds: int | None, horizon: Scalar | None = None) -> "KeptTimes":
        """Convert the argument `times`."""
        if times is None:
            return cls()
        if isinstance(times, str) and times == "all":
            return cls(None, has_deadline=True, is_all=True)
        count = len(times) if isinstance(times, range | list | tuple) else getattr(times, "size", 0)
        if count > MOST_TIMES:
            raise ValueError(f"times has {count:,} entries, over the limit of {MOST_TIMES:,}; pass times='all'")
        if is_traced(times):
            raise ValueError("times is static, so it cannot be traced; pass Python numbers, or times='all'")
        values = np.asarray(times).ravel()
        if values.dtype.kind not in "fiu":
            raise ValueError(f"times must be a list of numbers or 'all', not {times!r}")
        if is_traced(horizon) and values.any():
            if not (values >= 0).all():
                raise ValueError(f"times must not be negative, but are {show(values)}")
            # Their shares of the horizon are not known, or have a derivative.
            return cls.of("all", None)
        if rounds is None and not is_traced(horizon):
            end = 1.0 if horizon is None else float(np.asarray(horizon))
            if not ((values >= 0) & (values <= end * (1 + epsilon()))).all():
                raise ValueError(f"times must lie in [0, {end:.7g}], not {show(values)}")
            values = np.where(abs(values - end) <= epsilon() * end, 1, values / end)
        if rounds is not None:
            if not ((values >= 0) & (values <= rounds) & (abs(values - np.round(values)) < 1e-6)).all():
                raise ValueError(f"times must be whole rounds from 0 to {rounds}, not {show(values)}")
            values = np.round(values)
        between = np.unique(values[(values > 0) & (values < (rounds or 1))]).astype(float)
        return cls(between if len(between) else None, bool((values == (rounds or 1)).any()))

    @property
    def is_start_only(self) -> bool:
        return self.between is None and not self.has_deadline

    def early(self, rounds: int | None) -> Float[Any, " times"]:
        """All that come before the deadline."""
        if self.between is None:
            return np.arange(float(rounds or 1) if self.is_all else 1.0)
        return namespace(self.between).pad(self.between, (1, 0))

    def listed(self, rounds: int | None) -> tuple:
        """As Python numbers, so they must not be traced. In the limit, "all" has the two ends of its range."""
        times = np.append(self.early(rounds), [rounds or 1] * self.has_deadline)
        return tuple(times.astype(float if rounds is None else int).tolist())

    def holds(self, time: Scalar, rounds: int | None) -> Flag:
        slack = 4 * epsilon() if rounds is None else 1e-6
        if self.is_all:
            return (time >= -slack) & (time <= (rounds or 1) + slack)
        is_deadline = self.has_deadline & (abs(time - (rounds or 1)) <= slack)
        return (abs(self.early(rounds) - time) <= slack).any() | is_deadline

    def thetas(self, dimension: int) -> Float[Any, " times"]:
        """In the limit, the times to go at which snapshots are kept, ascending to 1."""
        return np.linspace(0, 1, _SNAPSHOTS[dimension] + 1) ** 2 if self.is_all else 1 - self.early(None)[::-1]

    def snapshot_weights(self, count: int, theta: Scalar) -> tuple[Int[Array, ""], Float[Array, " used"]]:
        """The first of `count` snapshots that this time to go needs, and the weights of those from there on."""
        if self.is_all:
            return lagrange_weights(jnp.sqrt(theta) * (count - 1), count)
        thetas = self.thetas(1)
        return (thetas[1:] + thetas[:-1] < 2 * theta).sum(), jnp.ones(1)
