"""The game of T rounds."""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxdrift._numerics.arrays import Count, EitherArray, Numbers, Scalar, eagerly, epsilon, peek, real, show
from jaxdrift._numerics.checks import Check, Status, as_count, enforce, require
from jaxdrift._numerics.failures import straight_through
from jaxdrift._numerics.linear import beside
from jaxdrift._numerics.modules import arguments
from jaxdrift.games._coefficients import Coefficient, Varying, sampled
from jaxdrift.games._common import UNIT_STEPS, AbstractGame
from jaxdrift.games._rounds import Round, Values, takes_drift
from jaxdrift.games._schedule import Periods, Schedule, backwards, periods_of, step_means, values_of
from jaxdrift.games._stopping import StoppingLike, stop_or_go_on
from jaxdrift.losses._base import LossLike, StructuredLoss, snapped
from jaxdrift.norms._base import NormLike, StructuredNorm
from jaxdrift.steps._frame import Frame, Steps
from jaxdrift.steps._lattice import MOST_PLANES, Lattice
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
    def _noise(self) -> Steps:
        return self.steps

    @property
    def _frame(self) -> Frame:
        return Frame(self._lattice, self.steps)

    @property
    def _horizon(self) -> int | Int[Array, ""]:
        """The number of rounds that are played."""
        return self.rounds

    def _round(self, played: Count, moves: Float[Array, "*cells d"] | None = None) -> Round:
        """The local rule of the round after this many, at the start or these `moves` from it.

        A δ that the steps cannot meet fails the game if sheep get there. Elsewhere it must do no harm, so it is 0.
        """
        if not isinstance(self.delta, Coefficient):
            return self._round_with(step_means(self.delta, played))
        deltas = self._sampled(self.delta, jnp.zeros(self.dimension) if moves is None else moves, played)
        largest = jax.lax.stop_gradient(self._frame.drift_limits(self._norm)[1])
        return self._round_with(jnp.where((deltas >= 0) & within_limit(deltas, largest), deltas, 0))

    def _sampled(self, coefficient: Coefficient | Scalar, moves: Float[Array, "*cells d"], played: Count) -> Values:
        points = moves + beside(self._origin, moves)
        if isinstance(coefficient, Coefficient) and "s" in coefficient.traits.jumps:
            slack = jax.lax.stop_gradient(self._frame.rounding(self._origin, moves, self._horizon))
            points = straight_through(snapped(points, slack[..., None]), points)
        return sampled(coefficient, points, jnp.asarray(played, float))

    def _losses_at(self, moves: Float[Array, "*cells d"], loss: StructuredLoss | None = None) -> Values:
        """The game's loss, or another, this far from the start. A position within rounding of a jump is on it."""
        loss, origin = self._near_start(self._loss if loss is None else loss)
        offset = self._origin if origin is None else self._origin - origin
        return loss._sample(moves + beside(offset, moves), self._frame.rounding(self._origin, moves, self._horizon))

    def _costs_at(self, moves: Float[Array, "*cells d"], played: Count) -> Values | float:
        return 0.0 if self.running_cost is None else self._sampled(self.running_cost, moves, played)

    def _stops(self, moves: Float[Array, "*cells d"], played: Count, after_round: Values) -> Values:
        """The chance that the game ends before a round, where the round alone would leave this potential."""
        if self._adversary_stops:
            return real(self._losses_at(moves) > after_round + self._costs_at(moves, played))
        return jnp.broadcast_to(0.0 if self._rate is None else self._rate, after_round.shape)

    def _before_round(self, moves: Float[Array, "*cells d"], played: Count, after_round: Values) -> Values:
        """The potential, from that which the round alone would leave."""
        going_on = after_round if self.running_cost is None else after_round + self._costs_at(moves, played)
        if self._adversary_stops:
            return stop_or_go_on(self._losses_at(moves), going_on)
        return going_on if self._rate is None else (1 - self._rate) * going_on + self._rate * self._losses_at(moves)

    def _round_with(self, delta: Values) -> Round:
        frame = self._frame
        # The minimiser of (2) is minus the slope; the paper's (6) has the wrong sign.
        return Round(self._lattice, delta, self._norm, -frame.inverse_basis.T, frame.zero_step)

    @property
    def _periods(self) -> Periods:
        """The runs of rounds with one δ, from the last round to the first."""
        end = jnp.reshape(self._horizon, 1)
        if isinstance(self.delta, Schedule):
            return periods_of(backwards(self.delta, real(self._horizon)), end)
        return Periods(end, jnp.reshape(values_of(self._scheduled_delta), 1))

    @property
    def _delta_range(self) -> tuple[EitherArray, EitherArray]:
        """The least and the largest δ of any round; in NumPy if they are known."""
        if not isinstance(self.delta, Schedule):
            return (peek(values_of(self._scheduled_delta)),) * 2
        deltas = peek(eagerly(_played_deltas, jax.tree.map(peek, self.delta), self._horizon))
        return deltas.min(), deltas.max()

    @property
    def _has_derivative_in_delta(self) -> bool:
        return takes_drift(self._lattice)

    def _lasting(self, rounds: int, horizon: Scalar | None = None) -> "DiscreteGame":
        fields = arguments(self) | {"rounds": as_count(rounds, "rounds"), "_lattice": self._lattice}
        return ShortenedGame(horizon, **fields)

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield from step_checks(self.steps)
        least, largest, misfit = measure_steps(self._lattice, self.steps, self._norm)
        yield Check(
            misfit <= 64 * epsilon(), lambda: "steps have left the lattice they were built on; build a new game"
        )
        yield Check(largest >= 0, lambda: surround_message(self.steps))
        if self._rate is not None:
            yield require("stopping", self._rate, lambda x: x <= 1, "a chance, at most 1")
        if not isinstance(self.delta, Coefficient):
            yield from self._delta_checks(*self._delta_range, least, largest)

    def _delta_checks(
        self, weakest: EitherArray, delta: EitherArray, least: EitherArray, largest: EitherArray
    ) -> Iterator[Check]:
        yield Check(within_limit(least, weakest), lambda: f"delta must be at least {show(least)} with these steps")
        yield Check(
            within_limit(delta, largest),
            lambda: (
                f"delta = {show(delta)} exceeds δ₀ = {show(largest)}, the most that these steps can drift in a round, "
                "so the game has no value; "
                + ("lower delta or lengthen the steps" if largest > 0 else "add an opposing step")
            ),
            Status.TOO_FEW_ROUNDS,
        )
        if not takes_drift(self._lattice):
            yield Check(
                delta == 0,
                lambda: (
                    f"steps has {self._lattice.subsets:,} subsets of {self.dimension + 1} steps, and with a drift each "
                    f"round tries them all; the limit is {MOST_PLANES:,}, so use fewer steps, or delta=0"
                ),
                Status.TOO_LARGE,
            )


@jax.jit
def _played_deltas(schedule: Schedule, rounds: Count) -> Float[Array, " periods"]:
    return periods_of(schedule, jnp.reshape(rounds, 1)).deltas


class ShortenedGame(DiscreteGame):
    """A game that ends after `horizon` of its `rounds`, or after all if that is None. The horizon may be traced, so
    games of many lengths share a compilation. It is made of converted parts, and is checked when it is solved."""

    horizon: Scalar | None

    def __init__(self, horizon: Scalar | None, **fields: PyTree):
        self.horizon = horizon
        for name, value in fields.items():
            setattr(self, name, value)

    @property
    def _horizon(self) -> int | Int[Array, ""]:
        return self.rounds if self.horizon is None else self.horizon.astype(int)


def within_limit(delta: EitherArray, limit: EitherArray) -> EitherArray:
    """δ = δ₀ is a game, and rounding must not make it otherwise."""
    return delta <= limit * (1 + 16 * epsilon())


def measure_steps(
    lattice: Lattice, steps: Steps, norm: StructuredNorm
) -> tuple[EitherArray, EitherArray, EitherArray | float]:
    """The least and largest δ, and how far the steps are from their lattice; in NumPy if they are known."""
    with np.errstate(all="ignore"):
        frame = Frame(lattice, steps := peek(steps))
        least, largest = frame.drift_limits(jax.tree.map(peek, norm))
        return (
            peek(least),
            peek(largest),
            0.0 if lattice.is_simplex else abs(frame.steps - steps).max() / abs(steps).max(),
        )
