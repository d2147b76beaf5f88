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

from jaxdrift._numerics.arrays import Matrix, Numbers, Point, Scalar, eagerly, epsilon, namespace, peek, show
from jaxdrift._numerics.checks import Check, GameError, Status, as_count, as_float, enforce, finite, require
from jaxdrift._numerics.failures import nan_gradient_unless, stop_gradient_unless, straight_through, unless_failed
from jaxdrift._numerics.linear import cholesky, dot, inverse
from jaxdrift._numerics.modules import unchecked
from jaxdrift.games import _noise as noise
from jaxdrift.games._coefficients import Coefficient, Varying, as_coefficient, per_round, sampled, traced
from jaxdrift.games._common import UNIT_STEPS, AbstractGame
from jaxdrift.games._discrete import DiscreteGame, ShortenedGame, measure_steps, within_limit
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._schedule import Schedule, at_time, peak, stretched
from jaxdrift.games._stopping import StoppingLike
from jaxdrift.losses._base import LossLike, loss_at
from jaxdrift.norms._base import NormLike
from jaxdrift.steps._draws import Choices
from jaxdrift.steps._frame import Steps
from jaxdrift.steps._lattice import Lattice
from jaxdrift.steps._sets import as_steps, lattice_of, regular


class Game(AbstractGame):
    """The continuous game on τ in [0, 1], whose potential solves PDE (12).

    Give either `steps`, any set that surrounds the origin, or the matrix `diffusion`. With neither, the steps are ±1.
    With more than d + 1 steps, or a list of matrices `(k, d, d)`, the adversary also picks the diffusion at every point
    and time. `delta` is a number or a `Schedule`. `norm` is a number p ≥ 1, `inf` or one of `norms`.

    `running_cost` is paid per unit of τ, and `drift` is a velocity that every sheep has. Those two, `delta` and
    `diffusion` may be functions or Equinox modules of `(s, τ)`. `stopping` is the rate at which the game ends early, or
    "adversary", who may end it at any time; the loss is then paid where the sheep is.
    """

    steps: Steps | None
    diffusion: Float[Array, "*choices d d"] | Coefficient | None
    drift: Float[Array, "*d"] | Coefficient | None = eqx.field(default=None, kw_only=True)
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
    ):
        if diffusion is None:
            self.steps, self.diffusion = as_steps(UNIT_STEPS if steps is None else steps), None
            dimension, self._choices = self.steps.shape[1], noise.choices_of(self.steps)
        elif steps is not None:
            raise GameError("give steps or diffusion, not both: the steps fix the diffusion")
        elif callable(diffusion):
            dimension = _dimension_for(diffusion, start, loss)
            self.steps, self.diffusion, self._choices = None, as_coefficient("diffusion", diffusion, dimension), None
        else:
            self.steps, self.diffusion, self._choices = None, noise.as_diffusion(diffusion), None
            dimension = self.diffusion.shape[-1]
        self._convert(dimension, loss, delta, norm, start, running_cost, stopping)
        self.drift = (
            as_coefficient("drift", drift, dimension) if callable(drift) else _as_drift(drift, self.start.shape)
        )
        enforce(self._checks())
        self._lattice = None if callable(diffusion) else noise.lattice_for(self.steps, self.diffusion)

    def discretize(self, rounds: int) -> DiscreteGame:
        """The game of this many rounds that tends to this one: its steps are divided by √T, and each round gets its
        integral of δ. Round t gets 1/T of a function's value at τ = t/T, and ends the game with the chance that the
        rate `stopping` does in that time. A `drift`, or a `diffusion` that is a function, has no such counterpart.

        Given one `diffusion`, the steps are `steps.regular(d)` mapped by the Cholesky factor of d·D. Given several on
        a line, they are three with the same least and greatest variance.
        """
        self._refuse_own_hamiltonian("discretize")
        if self.drift is not None or isinstance(self.diffusion, Coefficient):
            term = "a diffusion that is a function" if self.drift is None else "a drift"
            raise GameError(f"discretize cannot take {term}, since the sheep would leave the lattice; solve the Game")
        rounds, lattice = as_count(rounds, "rounds"), self._round_lattice
        enforce(self._checks())
        if isinstance(self.steps, jax.Array) and not isinstance(self.steps, jax.core.Tracer):
            steps = _centred(np.asarray(self.steps))
            scaled = steps / math.sqrt(rounds)
        else:
            sound = [check.passed for check in self._noise_checks()]
            steps, scaled = eagerly(
                functools.partial(_steps, lattice, self.steps is not None), self._noise, sound, math.sqrt(rounds)
            )
        given = {"delta": self.delta, "running_cost": self.running_cost, "stopping": self.stopping}
        given = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf), given)
        parts = jax.tree.map(lambda leaf: as_float(leaf, "delta"), _per_round(given, rounds) | {"steps": scaled})
        game = unchecked(DiscreteGame, rounds=rounds, _code=None, **parts, **self._discrete_fields)
        if not isinstance(self.delta, Coefficient):
            enforce([self._enough(game, steps)])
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
        enforce([require("t", time, lambda t: (t >= 0) & (t <= 1), "in [0, 1]")])
        if s is None and (self._rate is not None or any("s" in each.traits.reads for each in self._functions.values())):
            raise GameError("this game's hamiltonian depends on the position; pass it as s=")
        if value is None and self._rate is not None:
            raise GameError("this game stops at a rate, so its hamiltonian depends on φ; pass that as value=")
        if (point := self._origin if s is None else as_float(s, "s").reshape(-1)).shape != (d,):
            raise GameError(f"hamiltonian takes one point s of {d} coordinate(s), not {point.size}")
        # The one bend is the whole trace, so that D need not be diagonal.
        trace = noise.spreading(self._diffusions_at(point, time), bends.reshape(d, d)).max()
        drift = None if self.drift is None else sampled(self.drift, point, time).reshape(d)
        rule = Hamiltonian(jnp.ones(1), self._delta_at(point, time), self._norm, drift=drift)
        result = rule(list(slopes.reshape(d)), [trace])
        if self.running_cost is not None:
            result += sampled(self.running_cost, point, time)
        if self._rate is not None and value is not None:
            result += self._rate * (loss_at(self._loss, point) - as_float(value, "value", ndim=(0,)))
        return jnp.where((time >= 0) & (time <= 1), result, jnp.nan)

    def _refuse_own_hamiltonian(self, caller: str) -> None:
        if type(self).hamiltonian is not Game.hamiltonian:
            raise ValueError(
                f"{type(self).__name__} overrides hamiltonian, which {caller} does not call; solve it with a "
                "solvers.Solver of your own"
            )

    def _delta_at(self, point: Point, time: Scalar) -> Scalar:
        return self.delta._at(point, time) if isinstance(self.delta, Coefficient) else at_time(self.delta, time)

    def _diffusions_at(self, point: Point, time: Scalar) -> noise.Diffusions:
        if isinstance(self.diffusion, Coefficient):
            return noise.as_choices(self.diffusion._at(point, time))
        return self._diffusions

    @property
    def _is_limit(self) -> bool:
        return True

    @property
    def _may_rest(self) -> bool:
        """Whether it is on a line, and had a least variance of 0 when it was built."""
        return self.dimension == 1 and self._lattice is not None and self._lattice.origin in self._lattice.coordinates

    @property
    def _motion_varies(self) -> bool:
        """Whether the sheep's motion needs coefficients for each cell."""
        return self.drift is not None or bool(self._functions.keys() - {"running_cost"})

    @property
    def _is_flat_far_away(self) -> bool:
        """Whether φ is, which spares a grid half of its width."""
        return self._stakes._is_flat_far_away and not self._motion_varies

    def _hamiltonian(self, spacing: Point, delta: Scalar) -> Hamiltonian:
        """The local rule for one D, in cells this many standard deviations wide along the columns of `_spread`."""
        return Hamiltonian(spacing**-2 / 2, delta, self._norm, -inverse(self._spread).T / spacing[None])

    @property
    def _noise(self) -> Float[Array, "..."]:
        """A function's is its mean at the start. That only sets the scale of a grid, so it has no derivative."""
        given = self.diffusion if self.steps is None else self.steps
        assert given is not None
        return jax.lax.stop_gradient(self._at_start(given)) if isinstance(given, Coefficient) else given

    @property
    def _picks_variance(self) -> bool:
        size = math.prod(self.diffusion.traits.shape) if isinstance(self.diffusion, Coefficient) else self._noise.size
        return size > self.dimension * (self.dimension + (self.steps is not None))

    @property
    def _diffusions(self) -> noise.Diffusions:
        """The matrices among which the adversary picks."""
        if self.steps is not None:
            return noise.diffusions_of(self.steps, self._choices)
        return noise.as_choices(jnp.asarray(self._noise))

    @property
    def _spread(self) -> Matrix:
        """The lower triangular matrix whose product with its transpose is D, or is the mean of several."""
        return cholesky(self._diffusions.mean(0) if self._picks_variance else self._diffusions[0])

    @property
    def _deviations(self) -> Point:
        """The largest standard deviation of each coordinate of the final position."""
        variances = self._diffusions.reshape(-1, self.dimension**2)[:, :: self.dimension + 1]
        return jnp.sqrt(variances.max(0) if self._picks_variance else variances[0])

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

    @property
    def _discrete_fields(self) -> dict[str, PyTree]:
        return {"loss": self.loss, "norm": self.norm, "start": self.start, "_lattice": self._round_lattice}

    def _lasting(self, rounds: int, horizon: Scalar | None = None) -> DiscreteGame:
        if horizon is None:
            return self.discretize(rounds)
        sound = [check.passed for check in self._noise_checks()]
        _, steps = _steps(self._round_lattice, self.steps is not None, self._noise, sound, jnp.sqrt(horizon))
        delta = stretched(self._scheduled_delta, horizon)
        return ShortenedGame(horizon, rounds=rounds, delta=delta, steps=steps, **self._discrete_fields)

    def _enough(self, played: DiscreteGame, steps: Steps) -> Check:
        _, limit, _ = measure_steps(played._lattice, steps, self._norm)

        def message() -> str:
            delta = peak(jax.tree.map(peek, self._scheduled_delta))
            least = math.ceil((float(delta) / float(limit)) ** 2 * (1 - 16 * epsilon()))
            return (
                f"delta = {show(delta)} needs at least {least} rounds, not {played.rounds}: these steps have "
                f"δ₀ = {show(limit)}, and with fewer than (δ/δ₀)² rounds the game has no value"
            )

        passed = within_limit(played._delta_range[1], limit / math.sqrt(played.rounds))
        return Check(passed, message, Status.TOO_FEW_ROUNDS)

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        if isinstance(self.delta, Schedule):
            yield require("a Game's times", self.delta.times, lambda t: t <= 1, "in [0, 1]")
        if not isinstance(self.drift, Coefficient | None):
            yield from finite(drift=self.drift)
        if not isinstance(self.diffusion, Coefficient):
            yield from self._noise_checks()

    def _noise_checks(self) -> Iterator[Check]:
        if self.steps is not None:
            return noise.steps_checks(self.steps, self._choices)
        return noise.diffusion_checks(self._noise)


def _dimension_for(diffusion: Varying, start: Numbers | None, loss: LossLike) -> int:
    """That of the start or of the loss, or else the first that the function takes."""
    if given := getattr(loss, "_dimension", None) if start is None else as_float(start, "start").size:
        return given
    for dimension in (1, 2, 3):
        with contextlib.suppress(GameError):
            return traced("diffusion", diffusion, dimension).traits.dimension
    return 1


def _as_drift(drift: Numbers | None, shape: tuple[int, ...]) -> Float[Array, "*d"] | None:
    if drift is None:
        return None
    if (size := as_float(drift, "drift", ndim=(0, 1)).size) != math.prod(shape):
        raise GameError(f"drift has {size} coordinate(s), but the game has d={math.prod(shape)}")
    return as_float(drift, "drift", shape=lambda _: shape)


def _per_round(given: dict[str, PyTree], rounds: int) -> dict[str, PyTree]:
    shares: dict[str, PyTree] = {
        name: per_round(each, rounds) if isinstance(each, Coefficient) else stretched(each, rounds)
        for name, each in given.items()
        if not isinstance(each, str | None)
    }
    if "stopping" in shares:
        shares["stopping"] = -namespace(shares["stopping"]).expm1(-shares["stopping"])
    return given | shares


@jax.jit(static_argnums=(0, 1))
def _steps(
    lattice: Lattice, is_steps: bool, noise_given: Array, sound: list[ArrayLike], root: float
) -> tuple[Steps, Steps]:
    """The steps, and the same divided by `root`. Unless all is `sound` they are NaN, so that no fault is hidden."""
    ok = jnp.stack(sound).all()
    nan_gradient = nan_gradient_unless(ok, noise_given)
    given = stop_gradient_unless(ok, noise_given)
    if is_steps:
        made = straight_through(_centred(given), given)
    elif lattice.is_simplex:
        made = dot(regular(d := lattice.dimension), cholesky(d * given.reshape(d, d)).T)
    else:
        made = noise.line_steps(given, lattice)
    return unless_failed(ok, made, nan_gradient), unless_failed(ok, made / root, nan_gradient)


def _centred(steps: Any) -> Any:
    """A sum that is a typing error would grow to a drift of its own over many rounds."""
    is_meant_zero = (abs(steps.sum(0)) <= noise.TYPING_ERROR * abs(steps).sum(0)).all()
    return namespace(steps).where(is_meant_zero, steps - steps.mean(0)[None], steps)
