"""The game of T rounds."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
from jaxtyping import ArrayLike

from jaxdrift._games.common import UNIT_STEPS, AbstractGame
from jaxdrift._numerics.arrays import Scalar, as_count, eagerly, epsilon, peek, show
from jaxdrift._numerics.checks import Check, Status, enforce
from jaxdrift.norms._gauges import Norm
from jaxdrift.steps._frame import Frame, Steps
from jaxdrift.steps._lattice import Lattice
from jaxdrift.steps._sets import as_steps, lattice_of, step_checks, surround_message


class DiscreteGame(AbstractGame):
    """The game of recursion (2), unscaled: in each of the `rounds`, the sheep must drift by `delta`.

    `steps` is any finite set that lies on a lattice, ±1 by default. `norm` is a number p ≥ 1, `inf` or a
    `norms.Polytope`. `delta` may not exceed `steps.max_delta(steps, norm)`.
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

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield from step_checks(self.steps)
        least, largest, misfit = measure_steps(self._lattice, self.steps, self.norm)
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


def within_limit(delta: Any, limit: Any) -> Any:
    """δ = δ₀ is a game, and rounding must not make it otherwise."""
    return delta <= limit * (1 + 16 * epsilon())


def measure_steps(lattice: Lattice, steps: Steps, norm: Norm) -> tuple[Any, ...]:
    """The least and largest δ, and how far the steps are from their lattice; in NumPy if they are known."""
    measure = functools.partial(_measure_steps, lattice)
    return tuple(map(peek, eagerly(measure, *jax.tree.map(peek, (steps, norm)))))


@jax.jit(static_argnums=0)
def _measure_steps(lattice: Lattice, steps: Steps, norm: Norm) -> tuple[Scalar, Scalar, Scalar]:
    frame = Frame(lattice, steps)
    return *frame.drift_limits(norm), abs(frame.steps - steps).max() / abs(steps).max()
