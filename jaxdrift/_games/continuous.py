"""The continuous game, and its T-round counterparts."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxdrift._calculus.linear import cholesky, dot, inverse
from jaxdrift._games.common import UNIT_STEPS, AbstractGame
from jaxdrift._games.discrete import DiscreteGame, ShortenedGame, measure_steps, within_limit
from jaxdrift._games.hamiltonian import Hamiltonian
from jaxdrift._validation.arrays import (
    Matrix,
    Point,
    Scalar,
    as_count,
    as_float,
    eagerly,
    epsilon,
    namespace,
    peek,
    show,
)
from jaxdrift._validation.checks import Check, enforce, finite, require
from jaxdrift._validation.failures import nan_gradient_unless, stop_gradient_unless, unless_failed
from jaxdrift._validation.status import GameError, Status
from jaxdrift.steps._frame import Steps
from jaxdrift.steps._lattice import simplex
from jaxdrift.steps._sets import as_steps, check_dimension, regular, step_checks


class Game(AbstractGame):
    """The continuous game on τ in [0, 1], whose potential solves PDE (12).

    Give either `steps`, a normal set (d + 1 steps that span the space and sum to zero), or the matrix `diffusion`.
    With neither, the steps are ±1. `norm` is a number p ≥ 1, `inf` or one of `norms`.
    """

    steps: Steps | None
    diffusion: Matrix | None

    def __init__(
        self, *, loss: Any, delta: ArrayLike, steps: Any = None, diffusion: Any = None, norm: Any = 2, start: Any = None
    ):
        if diffusion is None:
            self.steps, self.diffusion = _as_normal_set(UNIT_STEPS if steps is None else steps), None
            dimension = self.steps.shape[1]
        elif steps is None:
            self.steps, self.diffusion = None, _as_diffusion(diffusion)
            dimension = len(self.diffusion)
        else:
            raise GameError("give steps or diffusion, not both: the steps fix the diffusion")
        self._convert(dimension, loss=loss, delta=delta, norm=norm, start=start)
        enforce(self._checks())

    def discretize(self, rounds: int) -> DiscreteGame:
        """The game of this many rounds that tends to this one: its steps are divided by √T, and δ by T.

        Given `diffusion`, the steps are `steps.regular(d)` mapped by the Cholesky factor of d·D.
        """
        rounds = as_count(rounds, "rounds")
        enforce(self._checks())
        sound = [check.passed for check in self._noise_checks()]
        if isinstance(self.steps, jax.Array) and not isinstance(self.steps, jax.core.Tracer):
            steps = np.asarray(self.steps) - np.asarray(self.steps).mean(0)
            scaled = steps / math.sqrt(rounds)
        else:
            steps, scaled = eagerly(_normal_set, self.steps, self.diffusion, sound, math.sqrt(rounds))
        enforce([self._enough(rounds, steps)])
        delta = (self.delta if isinstance(self.delta, jax.core.Tracer) else np.asarray(self.delta)) / rounds
        return DiscreteGame(loss=self.loss, delta=delta, rounds=rounds, steps=scaled, norm=self.norm, start=self.start)

    def hamiltonian(self, t: ArrayLike, gradient: ArrayLike, hessian: ArrayLike) -> Scalar:
        """H in ∂φ/∂τ + H = 0 at one point: ½ tr(D·hessian) − δ‖−gradient‖, as in (12).

        `gradient` is `(d,)` and `hessian` is `(d, d)`, or both are scalars for d = 1. `t` is τ.
        """
        d, time = self.dimension, as_float(t, "t", ndim=(0,))
        slopes, bends = as_float(gradient, "gradient"), as_float(hessian, "hessian")
        if (slopes.shape, bends.shape) != ((d,), (d, d)) and not d == slopes.size == bends.size == 1:
            raise GameError(
                f"hamiltonian takes one point's gradient ({d},) and hessian ({d}, {d}), not {slopes.shape} and "
                f"{bends.shape}; use jax.vmap for many"
            )
        enforce([require("t", time, lambda t: (t >= 0) & (t <= 1), "in [0, 1]")])
        spread = self._spread
        whitened = dot(dot(spread.T, bends.reshape(d, d)), spread)
        return self._hamiltonian(jnp.ones(d))(list(dot(slopes.reshape(d), spread)), list(map(list, whitened)))

    def _lasting(self, rounds: int, horizon: Scalar | None = None) -> DiscreteGame:
        if horizon is None:
            return self.discretize(rounds)
        sound = [check.passed for check in self._noise_checks()]
        _, steps = _normal_set(self.steps, self.diffusion, sound, jnp.sqrt(horizon))
        fields = {"loss": self.loss, "norm": self.norm, "start": self.start, "_lattice": simplex(self.dimension)}
        return ShortenedGame(horizon, rounds=rounds, delta=self.delta / horizon, steps=steps, **fields)

    def _hamiltonian(self, spacing: Point) -> Hamiltonian:
        """The local rule, in cells this many standard deviations wide along the columns of `_spread`."""
        return Hamiltonian(spacing**-2 / 2, self.delta, self._norm, -inverse(self._spread).T / spacing[None])

    def _enough(self, rounds: int, steps: Steps) -> Check:
        _, limit, _ = measure_steps(simplex(self.dimension), steps, self._norm)
        delta = peek(self.delta)

        def message() -> str:
            least = math.ceil((float(delta) / float(limit)) ** 2 * (1 - 16 * epsilon()))
            return (
                f"delta = {show(delta)} needs at least {least} rounds, not {rounds}: these steps have "
                f"δ₀ = {show(limit)}, and with fewer than (δ/δ₀)² rounds the game has no value"
            )

        return Check(within_limit(delta, limit * math.sqrt(rounds)), message, Status.TOO_FEW_ROUNDS)

    @property
    def _spread(self) -> Matrix:
        """The lower triangular matrix whose product with its transpose is D."""
        if self.steps is None:
            assert self.diffusion is not None
            return cholesky(self.diffusion)
        centred = self.steps - self.steps.mean(0)[None]
        return cholesky(dot(centred.T, centred) / len(centred))

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield from self._noise_checks()

    def _noise_checks(self) -> Iterator[Check]:
        if self.steps is None:
            assert self.diffusion is not None
            yield from _diffusion_checks(self.diffusion)
            return
        yield from step_checks(self.steps)
        steps = peek(self.steps)
        yield Check(
            (abs(steps.sum(0)) <= _TYPING_ERROR * abs(steps).sum(0)).all(),
            lambda: f"steps must sum to zero in a Game, but sum to {show(steps.sum(0))}; a DiscreteGame allows that",
        )


@jax.jit
def _normal_set(steps: Steps | None, diffusion: Matrix | None, sound: list[Any], root: float) -> tuple[Steps, Steps]:
    """The steps, and the same divided by `root`. Unless all is `sound` they are NaN: centring would hide the fault."""
    ok = jnp.stack(sound).all()
    nan_gradient = nan_gradient_unless(ok, (steps, diffusion))
    given = stop_gradient_unless(ok, diffusion if steps is None else steps)
    centred = dot(regular(len(given)), cholesky(len(given) * given).T) if steps is None else given - given.mean(0)[None]
    return unless_failed(ok, centred, nan_gradient), unless_failed(ok, centred / root, nan_gradient)


# Input that passed through float32, or was typed to seven digits, is still meant to be symmetric or to sum to zero.
_TYPING_ERROR = 1e-6


def _as_normal_set(steps: Any) -> Steps:
    array = as_steps(steps)
    count, dimension = array.shape
    if count != dimension + 1:
        raise GameError(
            f"steps must be a normal set in a Game, d + 1 = {dimension + 1} steps and not {count}: with more, the "
            "adversary also picks the variance and the limit is not PDE (12). Use a DiscreteGame"
        )
    return array


def _as_diffusion(diffusion: Any) -> Matrix:
    array = as_float(diffusion, "diffusion", ndim=(0, 2), shape=lambda shape: shape or (1, 1))
    if array.size == 0 or array.shape[:1] != array.shape[1:]:
        raise GameError(f"diffusion must be a square matrix, but has shape {array.shape}")
    check_dimension(len(array))
    return array


def _diffusion_checks(diffusion: Matrix) -> Iterator[Check]:
    def not_definite() -> str:
        return f"diffusion must be positive definite, but {show(diffusion)} has an eigenvalue that is 0 or less"

    yield from finite(diffusion=diffusion)
    matrix = peek(diffusion)
    variances = matrix.ravel()[:: len(matrix) + 1]
    yield Check((variances > 0).all(), not_definite)
    if len(matrix) > 1:
        deviations = namespace(matrix).sqrt(variances)
        correlation = matrix / deviations[np.newaxis] / deviations[:, np.newaxis]
        yield Check(
            (abs(correlation - correlation.T) <= _TYPING_ERROR).all(),
            lambda: f"diffusion must be symmetric, but is {show(diffusion)}",
        )
        # In two dimensions the eigenvalues are 1 ± the correlation.
        least = 1 - abs(correlation[1, 0]) if len(matrix) == 2 else namespace(matrix).linalg.eigvalsh(correlation)[0]
        yield Check(least > 64 * epsilon(), not_definite)
