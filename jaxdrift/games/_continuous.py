"""The continuous game, and its T-round counterparts."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import (
    Numbers,
    Scalar,
    eagerly,
    epsilon,
    is_traced,
    peek,
    plain,
    show,
)
from jaxdrift._numerics.checks import Check, GameError, Status, as_count, as_float, enforce, require
from jaxdrift._numerics.modules import changed, restore_fields, unchecked
from jaxdrift.games._coefficients import (
    Coefficient,
    Schedule,
    StoppingLike,
    Varying,
    as_coefficient,
    as_scheduled,
    as_term,
    chance_in_a_round,
    over_horizon,
    per_round,
)
from jaxdrift.games._common import UNIT_STEPS, AbstractGame, coefficients_of
from jaxdrift.games._discrete import DiscreteGame, ShortenedGame, measure_steps, within_limit
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._noise import (
    Diffusions,
    as_diffusion,
    centred,
    choices_of,
    diffusion_checks,
    discrete_steps,
    lattice_for,
    spreading,
    steps_checks,
)
from jaxdrift.losses._base import LossLike, retimed
from jaxdrift.losses._lowering import as_payoff
from jaxdrift.norms._base import NormLike
from jaxdrift.steps._draws import Choices
from jaxdrift.steps._lattice import Lattice, Steps, simplex
from jaxdrift.steps._sets import as_steps, lattice_of

# The coefficients that `discretize` shares out among the rounds. It refuses any other.
_IN_ROUNDS = ("delta", "running_cost", "stopping", "diffusion")


class Game(AbstractGame):
    """The continuous game on τ from 0 to the `horizon`, which is 1 unless it is given. Its potential solves PDE (12).

    Give either `steps`, any set that surrounds the origin, or the matrix `diffusion`. With neither, the steps are ±1.
    With more than d + 1 steps, or a list of matrices `(k, d, d)`, the adversary also picks the diffusion at every point
    and time. `delta` is a number or a `Schedule`. `norm` is a number p ≥ 1, `inf` or one of `norms`.

    `running_cost` is paid per unit of τ, and `drift` is a velocity that every sheep has. Those two, `delta` and
    `diffusion` may be functions or Equinox modules of `(s, τ)`. `stopping` is the rate at which the game ends early, or
    "adversary", who may end it at any time; the loss is then paid where the sheep is. A loss of `(s, τ)` is also told
    when the game ends.
    """

    steps: Steps | None
    diffusion: Float[Array, "*choices d d"] | Coefficient | None
    drift: Float[Array, "*d"] | Coefficient | None = eqx.field(default=None, kw_only=True)
    horizon: Scalar | None = eqx.field(default=None, kw_only=True)
    _choices: Choices | None = eqx.field(static=True)
    _lattice: Lattice | None = eqx.field(static=True)

    def __init__(
        self,
        *,
        loss: LossLike,
        delta: Schedule | ArrayLike | Varying,
        steps: Numbers | None = None,
        diffusion: Numbers | Varying | None = None,
        norm: NormLike = 2,
        start: Numbers | None = None,
        running_cost: ArrayLike | Varying | None = None,
        stopping: StoppingLike = None,
        drift: Numbers | Varying | None = None,
        horizon: ArrayLike | None = None,
    ):
        self.horizon = None if horizon is None else as_float(horizon, "horizon", ndim=(0,))
        if diffusion is None:
            self.steps, self.diffusion = as_steps(UNIT_STEPS if steps is None else steps), None
            dimension, self._choices = self.steps.shape[1], choices_of(self.steps)
        elif steps is not None:
            raise GameError("give steps or diffusion, not both: the steps fix the diffusion")
        elif callable(diffusion):
            dimension = _dimension_for(diffusion, start, loss)
            self.steps, self.diffusion, self._choices = None, as_coefficient("diffusion", diffusion, dimension), None
        else:
            self.steps, self.diffusion, self._choices = None, as_diffusion(diffusion), None
            dimension = self.diffusion.shape[-1]
        self._convert(dimension, loss, delta, norm, start, running_cost, stopping)
        self.drift = (
            as_coefficient("drift", drift, dimension) if callable(drift) else _as_drift(drift, self.start.shape)
        )
        enforce(self._checks())
        self._lattice = None if callable(diffusion) else lattice_for(self.steps, self.diffusion)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Every game of release 75f072a had d + 1 steps, and no field to say so."""
        restore_fields(self, {"_choices": None, "_lattice": simplex(np.size(state["start"]))} | state)

    def discretize(self, rounds: int) -> DiscreteGame:
        """The game of this many rounds that tends to this one: its steps are divided by √T, and each round gets its
        integral of δ. Round t gets 1/T of a function's value at τ = t/T, and ends the game with the chance that the
        rate `stopping` does in that time; with a `horizon`, a round lasts horizon/T.

        A `drift`, or a `diffusion` that is a function, has no such counterpart.

        Given one `diffusion`, the steps are `steps.regular(d)` mapped by the Cholesky factor of d·D. Given several on
        a line, they are three with the same least and greatest variance.
        """
        self._refuse_own_hamiltonian("discretize")
        enforce(self._checks())
        if self.horizon is not None:
            return self._in_unit_time().discretize(rounds)
        rounds = as_count(rounds, "rounds")
        game = unchecked(DiscreteGame, rounds=rounds, **self._in_rounds(rounds))
        if not callable(self.delta):
            enforce([self._enough_rounds(game)])
        enforce(game._checks())
        return game

    def hamiltonian(
        self,
        t: ArrayLike,
        gradient: ArrayLike,
        hessian: ArrayLike,
        *,
        s: ArrayLike | None = None,
        value: ArrayLike | None = None,
    ) -> Scalar:
        """H in ∂φ/∂τ + H = 0 at one point: ½ tr(D·hessian) − δ‖−gradient‖, as in (12), for the adversary's best D.

        `gradient` is `(d,)` and `hessian` is `(d, d)`, or both are scalars for d = 1. `t` is τ.

        A game with more terms adds drift·gradient, the running cost and stopping·(L(s) − value). It needs the position
        `s` if any of that varies with it, and φ as `value` if it stops at a rate. If the adversary stops, the equation
        holds only where φ > L.
        """
        d, time = self.dimension, as_float(t, "t", ndim=(0,))
        slopes, bends = as_float(gradient, "gradient"), as_float(hessian, "hessian")
        if (slopes.shape, bends.shape) != ((d,), (d, d)) and not d == slopes.size == bends.size == 1:
            raise GameError(
                f"hamiltonian takes one point's gradient ({d},) and hessian ({d}, {d}), not {slopes.shape} and "
                f"{bends.shape}; use jax.vmap for many"
            )
        is_in_game = self._within_horizon("t", time)
        enforce([is_in_game])
        given = {"delta": self.delta, "running_cost": self.running_cost, "drift": self.drift}
        terms, noise = {name: as_term(each) for name, each in given.items() if each is not None}, self._noise
        if s is None and (self._rate is not None or any("s" in each.reads for each in (*terms.values(), noise.given))):
            raise GameError("this game's hamiltonian depends on the position; pass it as s=")
        if value is None and self._rate is not None:
            raise GameError("this game stops at a rate, so its hamiltonian depends on φ; pass that as value=")
        point = as_float(self.start if s is None else s, "s").reshape(-1)
        if point.shape != (d,):
            raise GameError(f"hamiltonian takes one point s of {d} coordinate(s), not {point.size}")

        here = {name: term(point, time) for name, term in terms.items()}
        drift = here["drift"].reshape(d) if "drift" in here else None
        rule = Hamiltonian(jnp.ones(1), here["delta"], self.norm._lowered(d), drift=drift)
        # The one second difference is the whole trace, so that D need not be diagonal.
        trace = spreading(noise.at(point, time), bends.reshape(d, d)).max()
        result = rule(list(slopes.reshape(d)), [trace]) + here.get("running_cost", 0)
        if self._rate is not None and value is not None:
            result += self._rate * (as_payoff(self.loss, d, time)(point) - as_float(value, "value", ndim=(0,)))
        return jnp.where(is_in_game.passed, result, jnp.nan)

    def _within_horizon(self, name: str, times: Array) -> Check:
        end = 1 if self.horizon is None else peek(self.horizon)
        return require(name, times, lambda t: (t >= 0) & (t <= end), f"in [0, {show(end)}]")

    def _in_unit_time(self) -> "Game":
        if self.horizon is None:
            return self
        self._refuse_own_hamiltonian("a horizon")
        horizon = plain(self.horizon)
        fields = {name: over_horizon(rate, horizon) for name, rate in coefficients_of(self).items()}
        fields["steps"] = over_horizon(self.steps, horizon**0.5)
        return changed(self, **fields, loss=retimed(self.loss, horizon), horizon=None)

    def _refuse_own_hamiltonian(self, caller: str) -> None:
        if type(self).hamiltonian is not Game.hamiltonian:
            raise ValueError(
                f"{type(self).__name__} overrides hamiltonian, which {caller} does not call; solve it with a "
                "solvers.Solver of your own"
            )

    @property
    def _given(self) -> Any:
        """The steps or the diffusion."""
        return self.diffusion if self.steps is None else self.steps

    @property
    def _noise(self) -> Diffusions:
        may_rest = (
            self.dimension == 1 and self._lattice is not None and self._lattice.origin in self._lattice.coordinates
        )
        return Diffusions(as_term(self._given), self.start, self.steps is not None, self._choices, may_rest)  # type: ignore[arg-type]

    @property
    def _round_lattice(self) -> Lattice:
        if self._lattice is not None:
            return self._lattice
        if self.steps is not None:
            return lattice_of(self.steps)
        raise GameError(
            "discretize takes a list of diffusions only in d=1, where their least and greatest must differ by 0.15% "
            "and be concrete when the game is built: a list need not be that of any steps. Give the game's steps"
        )

    def _in_rounds(self, rounds: Any) -> dict[str, PyTree]:
        """The fields of the discrete game that plays this many rounds. Their number may be traced."""
        refused = [name for name in coefficients_of(self) if name not in _IN_ROUNDS]
        if refused or callable(self.diffusion):
            term = refused[0] if refused else "diffusion that is a function"
            raise GameError(f"discretize cannot take a {term}, since the sheep would leave the lattice; solve the Game")
        lattice, root = self._round_lattice, rounds**0.5
        # What is known is divided in NumPy, which compiles nothing.
        if self.steps is not None and not is_traced((self.steps, rounds)):
            steps = centred(np.asarray(self.steps)) / root
        else:
            sound = [check.passed for check in self._noise_checks()]
            steps = eagerly(
                functools.partial(discrete_steps, lattice, self.steps is not None), self._given, sound, root
            )
        delta, cost, stopping = jax.tree.map(plain, (self.delta, self.running_cost, self.stopping))
        parts = {
            "steps": steps,
            "delta": per_round(delta, rounds),
            "running_cost": None if cost is None else per_round(cost, rounds),
            "stopping": stopping if self._rate is None else chance_in_a_round(stopping, rounds),
        }
        parts = jax.tree.map(lambda leaf: as_float(leaf, "delta"), parts)
        return dict(parts, loss=retimed(self.loss, 1 / rounds), norm=self.norm, start=self.start, _lattice=lattice)

    def _lasting(self, rounds: int, last_round: Scalar | None = None) -> DiscreteGame:
        if last_round is None:
            return self.discretize(rounds)
        fields = self._in_unit_time()._in_rounds(last_round)
        return unchecked(ShortenedGame, rounds=rounds, last_round=last_round, **fields)

    def _enough_rounds(self, played: DiscreteGame) -> Check:
        """Whether the steps of the discretized game can meet its δ. The message gives δ and δ₀ of this game."""
        _, limit, _ = measure_steps(self._round_lattice, played.steps, self.norm._lowered(self.dimension))
        _, largest = as_scheduled(played.delta).extremes(played.rounds)  # type: ignore[arg-type]

        def message() -> str:
            delta = float(as_scheduled(jax.tree.map(peek, self.delta)).peak())
            unscaled = float(limit) * math.sqrt(played.rounds)
            # A power would raise an error where this product overflows.
            ratio = delta / unscaled
            least = np.ceil(ratio * ratio * (1 - 16 * epsilon()))
            return (
                f"delta = {show(delta)} needs at least {least:.0f} rounds, not {played.rounds}: these steps have "
                f"δ₀ = {show(unscaled)}, and with fewer than (δ/δ₀)² rounds the game has no value"
            )

        return Check(within_limit(largest, limit), message, Status.TOO_FEW_ROUNDS)

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        if self.horizon is not None:
            yield require("horizon", self.horizon, lambda x: (x > 0) & (x < np.inf), "positive and finite")
        if isinstance(self.delta, Schedule):
            yield self._within_horizon("a Game's times", self.delta.times)
        if not callable(self.diffusion):
            yield from self._noise_checks()

    def _noise_checks(self) -> Iterator[Check]:
        if self.steps is not None:
            return steps_checks(self.steps, self._choices)
        return diffusion_checks(self._given)


def _dimension_for(diffusion: Varying, start: Numbers | None, loss: LossLike) -> int:
    """That of the start or of the loss, or else the first that the function takes."""
    if given := getattr(loss, "_dimension", None) if start is None else as_float(start, "start").size:
        return given
    for dimension in (1, 2, 3):
        with contextlib.suppress(GameError):
            as_coefficient("diffusion", diffusion, dimension)
            return dimension
    return 1


def _as_drift(drift: Numbers | None, shape: tuple[int, ...]) -> Float[Array, "*d"] | None:
    if drift is None:
        return None
    if (size := as_float(drift, "drift", ndim=(0, 1)).size) != math.prod(shape):
        raise GameError(f"drift has {size} coordinate(s), but the game has d={math.prod(shape)}")
    return as_float(drift, "drift", shape=lambda _: shape)
