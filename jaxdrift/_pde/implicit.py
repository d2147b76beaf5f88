"""The implicit monotone scheme."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.continuous import Game
from jaxdrift._games.hamiltonian import Hamiltonian
from jaxdrift._pde.euler import Snapshots
from jaxdrift._pde.grid import Grid, with_ghosts
from jaxdrift._pde.krylov import solve_scaled
from jaxdrift._pde.plan import GridPlan, Stack, default_half_cells
from jaxdrift._pde.solver import GridSolver
from jaxdrift._pde.stencil import Inner, upwind_stencil
from jaxdrift._pde.timetable import timetable
from jaxdrift._pde.upwind import UpwindSolver, monotone_domain
from jaxdrift._schemes.interface import DEFAULT_MEMORY_LIMIT, Request
from jaxdrift._schemes.loop import march, rule_at
from jaxdrift._validation.arrays import Scalar, as_count, epsilon
from jaxdrift._validation.status import GameError

Linear = Callable[[Inner], Inner]


class ImplicitUpwind(UpwindSolver):
    """PDE (12) by upwind differences and backward Euler steps: monotone at any time step, and of first order.

    The drift term is implicit too, and each step is solved by at most `iterations` of policy iteration; a game that
    needs more fails. Gradients are those of the converged equations. `points` is per axis, and is rounded up to an odd
    number; `time_steps` defaults to a quarter of it. As for `ExplicitUpwind`, there is no error estimate and second
    derivatives are off. `memory_limit` is in GB.
    """

    time_steps: int | None = eqx.field(static=True)
    iterations: int = eqx.field(static=True)

    def __init__(
        self,
        points: int | None = None,
        time_steps: int | None = None,
        *,
        iterations: int = 200,
        memory_limit: float = DEFAULT_MEMORY_LIMIT,
    ):
        self._convert(points, memory_limit)
        self.time_steps = None if time_steps is None else as_count(time_steps, "time_steps")
        self.iterations = as_count(iterations, "iterations")

    def _applies(self, game: Any) -> bool:
        return super()._applies(game) and not game._picks_variance

    def _fit(self, game: Game, request: Request) -> "ImplicitPlan":
        if game._picks_variance:
            raise GameError(
                "ImplicitUpwind cannot let the adversary pick the variance; use HighOrder or ExplicitUpwind"
            )
        domain = monotone_domain(request)
        cells = self.points // 2 if self.points else default_half_cells(domain, {1: 100, 2: 10, 3: 3}[game.dimension])
        steps = self.time_steps or cells // 2
        return ImplicitPlan(request, game.dimension, cells, domain, None, self.memory_limit, steps, self.iterations)

    def _refined(self, plan: Any, factor: float) -> GridSolver:
        return dataclasses.replace(super()._refined(plan, factor), time_steps=math.ceil(plan.steps * factor))  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class ImplicitPlan(GridPlan):
    steps: int
    iterations: int

    @property
    def time_steps(self) -> int:
        """Counted in explicit steps of about the same cost."""
        return self.steps * (100 if self.dimension == 1 else 500)

    @property
    def arrays(self) -> float:
        return super().arrays + 16

    @property
    def arrays_per_step(self) -> float:
        """A real step keeps about 8 arrays, and `time_steps` counts it many times over."""
        return 8 * math.sqrt(self.steps / self.time_steps)

    def evolve(self, game: Game, grids: Grid, losses: Stack) -> tuple[Snapshots, Bool[Array, ""]]:
        counts = self.step_counts(self.steps)[None]
        keep, ends, durations, deltas = (part[0] for part in timetable(game.delta, self.step_durations(counts), counts))

        def step(state: tuple[Inner, Scalar], done: Array) -> tuple[Inner, Scalar]:
            duration, delta = rule_at((durations, deltas), ends, done)
            hamiltonian = game._hamiltonian(grids.spacing[0], delta)
            potential, failed = _backward_euler(hamiltonian, state[0], duration, self.iterations)
            return potential, state[1] + failed

        start = losses[0], jnp.zeros_like(deltas[0])
        snapshots, failures = march(step, start, keep.tolist(), recompute=False)
        return snapshots[None], failures[-1] == 0


def _backward_euler(hamiltonian: Hamiltonian, later: Inner, duration: Scalar, iterations: int) -> tuple[Inner, Scalar]:
    """Solve φ − duration·H(φ) = later. Also returns 1 if that failed, and 0 if not."""
    stencil = upwind_stencil(hamiltonian, duration)
    stiffness = jax.lax.stop_gradient(1 + duration * (4 * hamiltonian.diffusivity + 2 * hamiltonian.top_speed()).sum())
    # A loss can span many orders of magnitude, so errors are judged against the local size of the potential.
    size = abs(jax.lax.stop_gradient(later))
    central = size[tuple(slice(n // 2 - n // 8, n // 2 + n // 8 + 1) for n in size.shape)].max()
    scale = size + jnp.maximum(central, jnp.where(size.max() == 0, 1, jnp.minimum(size.max(), 1)))

    def residual(potential: Inner) -> Inner:
        return potential - stencil.change(with_ghosts(potential)) - later

    def solve_linear(matvec: Linear, target: Inner) -> Inner:
        if target.ndim == 1:
            return jax.lax.custom_linear_solve(matvec, target, _solve_tridiagonal, _solve_tridiagonal)
        return jax.lax.custom_linear_solve(
            matvec,
            target,
            lambda matvec, b: solve_scaled(matvec, b, scale, stiffness),
            lambda vecmat, b: solve_scaled(vecmat, b, 1 / scale, stiffness),
        )

    def iterate(residual: Linear, guess: Inner) -> tuple[Inner, Scalar]:
        def unconverged(potential: Inner) -> Array:
            return ~(abs(residual(potential)) <= 16 * epsilon() * stiffness * (scale + abs(potential))).all()

        def improve(state: tuple[Inner, Array]) -> tuple[Inner, Array]:
            # The rate is linear for a fixed drift, so Newton's step evaluates the drift that is best for this guess.
            mismatch, jacobian = jax.linearize(residual, state[0])
            return state[0] - solve_linear(jacobian, mismatch), state[1] + 1

        def go_on(state: tuple[Inner, Array]) -> Array:
            return (unconverged(state[0]) | (state[1] == 0)) & (state[1] < iterations) & jnp.isfinite(state[0]).all()

        potential, _ = jax.lax.while_loop(go_on, improve, (guess, jnp.zeros_like(stiffness, int)))
        return potential, unconverged(potential).astype(potential.dtype)

    return jax.lax.custom_root(residual, later, iterate, solve_linear, has_aux=True)


def _solve_tridiagonal(matvec: Linear, target: Float[Array, " n"]) -> Float[Array, " n"]:
    """Three products, each with every third unit vector, reveal all of a tridiagonal matrix."""
    rows = np.arange(len(target))
    products = jax.vmap(matvec)(jnp.zeros_like(target)[None] + 1.0 * (rows % 3 == np.arange(3)[:, None]))
    lower, diagonal, upper = (products[(rows + offset) % 3, rows] for offset in (-1, 0, 1))
    return jax.lax.linalg.tridiagonal_solve(lower, diagonal, upper, target[:, None])[:, 0]
