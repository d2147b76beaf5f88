"""The game of T rounds."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxdrift._display.printing import arguments
from jaxdrift._games.common import UNIT_STEPS, AbstractGame
from jaxdrift._games.rounds import Round
from jaxdrift._validation.arrays import Scalar, as_count, epsilon, peek, show
from jaxdrift._validation.checks import Check, enforce
from jaxdrift._validation.status import Status
from jaxdrift.norms._base import VouchedNorm
from jaxdrift.steps._frame import Frame, Steps
from jaxdrift.steps._lattice import Lattice
from jaxdrift.steps._sets import as_steps, lattice_of, step_checks, surround_message


class DiscreteGame(AbstractGame):
    """The game of recursion (2), unscaled: in each of the `rounds`, the sheep must drift by `delta`.

    `steps` is any finite set that lies on a lattice, ±1 by default. `norm` is a number p ≥ 1, `inf` or one of
    `norms`. `delta` may not exceed `steps.max_delta(steps, norm)`.
    """

    rounds: int = eqx.field(static=True)
    steps: Steps
    _lattice: Lattice = eqx.field(static=True)

    def __init__(
        self, *, loss: Any, delta: ArrayLike, rounds: int, steps: Any = None, norm: Any = 2, start: Any = None
    ):
        self.rounds = as_count(rounds, "rounds")
        self.steps = as_steps(UNIT_STEPS if steps is None else steps)
        self._lattice = lattice_of(self.steps)
        self._convert(self.steps.shape[1], loss=loss, delta=delta, norm=norm, start=start)
        enforce(self._checks())

    @property
    def _frame(self) -> Frame:
        return Frame(self._lattice, self.steps)

    @property
    def _horizon(self) -> int | Int[Array, ""]:
        """The number of rounds that are played."""
        return self.rounds

    @property
    def _round(self) -> Round:
        """The local rule."""
        frame = self._frame
        # The minimiser of (2) is minus the slope; the paper's (6) has the wrong sign.
        return Round(self._lattice, self.delta, self._norm, -frame.inverse_basis.T, frame.zero_step)

    def _lasting(self, rounds: int, horizon: Scalar | None = None) -> "DiscreteGame":
        fields = arguments(self) | {"rounds": as_count(rounds, "rounds"), "_lattice": self._lattice}
        return ShortenedGame(horizon, **fields)

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield from step_checks(self.steps)
        least, largest, misfit = measure_steps(self._lattice, self.steps, self._norm)
        delta = peek(self.delta)
        yield Check(
            misfit <= 64 * epsilon(), lambda: "steps have left the lattice they were built on; build a new game"
        )
        yield Check(largest >= 0, lambda: surround_message(self.steps))
        yield Check(within_limit(least, delta), lambda: f"delta must be at least {show(least)} with these steps")
        yield Check(
            within_limit(delta, largest),
            lambda: (
                f"delta = {show(delta)} exceeds δ₀ = {show(largest)}, the most that these steps can drift in a round, "
                "so the game has no value; lower delta or lengthen the steps"
            ),
            Status.TOO_FEW_ROUNDS,
        )


class ShortenedGame(DiscreteGame):
    """A game that ends after `horizon` of its `rounds`, or after all if that is None. The horizon may be traced, so
    games of many lengths share a compilation. It is made of converted parts, and is checked when it is solved."""

    horizon: Scalar | None

    def __init__(self, horizon: Scalar | None, **fields: Any):
        self.horizon = horizon
        for name, value in fields.items():
            setattr(self, name, value)

    @property
    def _horizon(self) -> int | Int[Array, ""]:
        return self.rounds if self.horizon is None else self.horizon.astype(int)


def within_limit(delta: Any, limit: Any) -> Any:
    """δ = δ₀ is a game, and rounding must not make it otherwise."""
    return delta <= limit * (1 + 16 * epsilon())


def measure_steps(lattice: Lattice, steps: Steps, norm: VouchedNorm) -> tuple[Any, ...]:
    """The least and largest δ, and how far the steps are from their lattice; in NumPy if they are known."""
    with np.errstate(all="ignore"):
        frame = Frame(lattice, steps := peek(steps))
        least, largest = frame.drift_limits(jax.tree.map(peek, norm))
        return (
            peek(least),
            peek(largest),
            0.0 if lattice.is_simplex else abs(frame.steps - steps).max() / abs(steps).max(),
        )
