"""The implicit monotone scheme."""

import dataclasses
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.continuous import Game
from jaxdrift._grids.grid import Grid, shifted, with_ghosts
from jaxdrift._grids.stencil import Inner, Stencil
from jaxdrift._numerics.arrays import Scalar, as_count, epsilon
from jaxdrift._numerics.krylov import solve_scaled
from jaxdrift.solvers._base import DEFAULT_MEMORY_LIMIT, Request
from jaxdrift.solvers._grid_plan import GridPlan, GridSolver, Snapshots, default_half_cells, monotone_domain

Linear = Callable[[Inner], Inner]


class ImplicitUpwind(GridSolver):
    """PDE (12) by upwind differences and backward Euler steps: monotone at any time step, and of first order.

    The drift term is implicit too, and each step is solved by at most `iterations` of policy iteration; a game that
    needs more fails. Gradients are those of the converged equations. `points` is per axis, and is rounded up to an odd
    number; `time_steps` defaults to a quarter of it. As for `ExplicitUpwind`, there is no error estimate and second
    derivatives are off. `memory_limit` is in GB.
    """

    time_steps: int | None = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    _order = 1.0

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

    def _fit(self, game: Game, request: Request) -> "ImplicitPlan":
        domain = monotone_domain(request)
        cells = self.points // 2 if self.points else default_half_cells(domain, {1: 100, 2: 10, 3: 3}[game.dimension])
        return ImplicitPlan(request, game.dimension, cells, domain, self.time_steps or cells // 2, self.iterations)

    def _refined(self, plan: GridPlan, factor: float) -> GridSolver:
        assert isinstance(plan, ImplicitPlan)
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
    def recomputes_steps(self) -> bool:
        return False

    def evolve(self, game: Game, grid: Grid, losses: Float[Array, "*outer"]) -> tuple[Snapshots, Bool[Array, ""]]:
        stencil = Stencil(game, grid, upwind=True)

        def step(state: tuple[Inner, Scalar], duration: Scalar) -> tuple[Inner, Scalar]:
            potential, failed = _backward_euler(stencil, state[0], duration, self.iterations)
            return potential, state[1] + failed

        inner = shifted(losses, np.ones(losses.ndim, int), 2)
        snapshots, failures = self.through_time(step, (inner, jnp.zeros_like(game.delta)), self.step_counts(self.steps))
        return jax.vmap(with_ghosts)(snapshots), failures[-1] == 0


def _backward_euler(stencil: Stencil, later: Inner, duration: Scalar, iterations: int) -> tuple[Inner, Scalar]:
    """Solve φ − duration·rate(φ) = later. Also returns 1 if that failed, and 0 if not."""
    stiffness = jax.lax.stop_gradient(1 + 4 * duration * stencil.diffusivity.sum())
    # A loss can span many orders of magnitude, so errors are judged against the local size of the potential.
    size = abs(jax.lax.stop_gradient(later))
    central = size[tuple(slice(n // 2 - n // 8, n // 2 + n // 8 + 1) for n in size.shape)].max()
    scale = size + jnp.maximum(central, jnp.minimum(size.max(), 1) + (size.max() == 0))

    def residual(potential: Inner) -> Inner:
        return potential - stencil.rate(with_ghosts(potential), duration) - later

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
    products = jax.vmap(matvec)(jnp.zeros_like(target) + (rows % 3 == np.arange(3)[:, None]))
    lower, diagonal, upper = (products[(rows + offset) % 3, rows] for offset in (-1, 0, 1))
    return jax.lax.linalg.tridiagonal_solve(lower, diagonal, upper, target[:, None])[:, 0]
