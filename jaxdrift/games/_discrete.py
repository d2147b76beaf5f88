"""The game of T rounds."""

from collections.abc import Iterator

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxdrift._numerics.arrays import Count, EitherArray, Numbers, Scalar, epsilon, peek
from jaxdrift._numerics.checks import Check, Status, as_count, enforce
from jaxdrift._numerics.modules import arguments, unchecked
from jaxdrift.games._coefficients import Schedule, StoppingLike, Varying, as_scheduled
from jaxdrift.games._common import UNIT_STEPS, AbstractGame
from jaxdrift.games._noise import LatticeSteps
from jaxdrift.losses._base import LossLike
from jaxdrift.norms._base import Gauge, NormLike
from jaxdrift.steps._lattice import MOST_PLANES, Frame, Lattice, Steps
from jaxdrift.steps._sets import as_steps, lattice_of, step_checks, surround_message


class DiscreteGame(AbstractGame):
    """The game of recursion (2), unscaled: in each of the `rounds`, the sheep must drift by `delta`.

    `steps` is any finite set that lies on a lattice, ±1 by default. `norm` is a number p ≥ 1, `inf` or one of
    `norms`. `delta` is a number or a `Schedule`, and may not exceed `steps.max_delta(steps, norm)`.

    `running_cost` is paid in each round that is played. It and `delta` may be functions or Equinox modules of `(s, t)`,
    where t counts the rounds from 0. Before each round the game ends with the chance `stopping`, or if that is
    "adversary", whenever the adversary likes; the loss is then paid where the sheep is.
    """

    rounds: int = eqx.field(static=True)
    steps: Steps
    _lattice: Lattice = eqx.field(static=True)

    def __init__(
        self,
        *,
        loss: LossLike,
        delta: Schedule | ArrayLike | Varying,
        rounds: int,
        steps: Numbers | None = None,
        norm: NormLike = 2,
        start: Numbers | None = None,
        running_cost: ArrayLike | Varying | None = None,
        stopping: StoppingLike = None,
    ):
        self.rounds = as_count(rounds, "rounds")
        self.steps = as_steps(UNIT_STEPS if steps is None else steps)
        self._lattice = lattice_of(self.steps)
        self._convert(self.steps.shape[1], loss, delta, norm, start, running_cost, stopping)
        enforce(self._checks())

    @property
    def _noise(self) -> LatticeSteps:
        return LatticeSteps(self.steps, self._lattice, self.rounds)

    @property
    def _deadline(self) -> Count:
        """The number of rounds that are played."""
        return self.rounds

    def _lasting(self, rounds: int, last_round: Scalar | None = None) -> "DiscreteGame":
        fields = arguments(self) | {"rounds": as_count(rounds, "rounds"), "_lattice": self._lattice}
        return unchecked(ShortenedGame, last_round=last_round, **fields)

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield from step_checks(self.steps)
        least, largest, misfit = measure_steps(self._lattice, self.steps, self.norm._lowered(self.dimension))
        yield Check(
            misfit <= 64 * epsilon(), lambda: "steps have left the lattice they were built on; build a new game"
        )
        yield Check(largest >= 0, lambda: surround_message(self.steps))
        if not callable(self.delta):
            deltas = as_scheduled(self.delta).extremes(self._deadline)
            yield from drift_checks(self._lattice, deltas, (least, largest))


class ShortenedGame(DiscreteGame):
    """A game that ends after `last_round` of its `rounds`, or after all if that is None. That number may be traced, so
    games of many lengths share a compilation. It is made of converted parts, and is checked when it is solved."""

    last_round: Scalar | None

    @property
    def _deadline(self) -> Count:
        return self.rounds if self.last_round is None else self.last_round.astype(int)


def within_limit(delta: EitherArray, limit: EitherArray) -> EitherArray:
    """δ = δ₀ is a game, and rounding must not make it otherwise."""
    return delta <= limit * (1 + 16 * epsilon())


def measure_steps(lattice: Lattice, steps: Steps, norm: Gauge) -> tuple[EitherArray, EitherArray, EitherArray | float]:
    """The least and largest δ, and how far the steps are from their lattice; in NumPy if they are known."""
    with np.errstate(all="ignore"):
        steps = peek(steps)
        frame = Frame(lattice, steps)
        least, largest = frame.drift_limits(jax.tree.map(peek, norm))
        misfit = 0.0 if lattice.is_simplex else abs(frame.steps - steps).max() / abs(steps).max()
        return peek(least), peek(largest), misfit


def drift_checks(
    lattice: Lattice, deltas: tuple[EitherArray, EitherArray], limits: tuple[EitherArray, EitherArray]
) -> Iterator[Check]:
    """Whether the least and the largest δ of any round lie within the `limits` of the steps."""
    yield Check(
        within_limit(limits[0], deltas[0]), "delta must be at least {:.7g} with these steps", numbers=limits[:1]
    )
    excess = (
        "delta = {:.7g} exceeds δ₀ = {:.7g}, the most that these steps can drift in a round, so the game has no value"
    )
    is_within, numbers = within_limit(deltas[1], limits[1]), (deltas[1], limits[1])
    yield Check(is_within | (limits[1] > 0), f"{excess}; add an opposing step", Status.TOO_FEW_ROUNDS, numbers)
    yield Check(is_within, f"{excess}; lower delta or lengthen the steps", Status.TOO_FEW_ROUNDS, numbers)
    if not lattice.takes_drift:
        yield Check(
            deltas[1] == 0,
            f"steps has {lattice.subsets:,} subsets of {lattice.dimension + 1} steps, and with a drift each round "
            f"tries them all; the limit is {MOST_PLANES:,}, so use fewer steps, or delta=0",
            Status.TOO_LARGE,
        )
