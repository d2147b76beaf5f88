"""The monotone schemes of first order: upwind differences, with explicit or implicit Euler steps."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.loop import march, rule_at
from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._core.reach import Reach
from jaxdrift._native.backends import Backend
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._grid.averaging import averaged_loss
from jaxdrift.solvers._grid.euler import Inner, euler_steps, one_diffusion, plain_hamiltonian, upwind_stencil
from jaxdrift.solvers._grid.grid import upwind_domain, with_ghosts
from jaxdrift.solvers._grid.plan import GridPlan, GridSizes, default_half_cells, euler_target
from jaxdrift.solvers._grid.potential import GridPotential

Linear = Callable[[Inner], Inner]


# The grid's cells to a deviation, by dimension.
_EXPLICIT_CELLS, _IMPLICIT_CELLS = {1: 100, 2: 16, 3: 6}, {1: 100, 2: 10, 3: 3}


def plan_explicit(
    problem: LimitProblem, request: Request, points: int | None, backend: Backend, memory_limit: float
) -> "ExplicitPlan":
    domain, d = upwind_domain(request.region), problem.dimension
    cells = points // 2 if points else default_half_cells(domain, _EXPLICIT_CELLS[d])
    # Monotone needs dt·Σ(1/h² + δ/h) ≤ 1. The half-width exceeds δ, so δ/h is at most the number of cells.
    time_steps = round(d * ((cells / domain.least_half_width) ** 2 + cells) + 1)
    sizes = GridSizes.of(problem, (1,), cells, domain, time_steps)
    return ExplicitPlan(request, sizes.cost(problem, memory_limit, euler_target(problem, backend)), sizes)


def plan_implicit(
    problem: LimitProblem,
    request: Request,
    points: int | None,
    time_steps: int | None,
    iterations: int,
    memory_limit: float,
) -> "ImplicitPlan":
    domain = upwind_domain(request.region)
    cells = points // 2 if points else default_half_cells(domain, _IMPLICIT_CELLS[problem.dimension])
    sizes = GridSizes.of(problem, (1,), cells, domain, time_steps or cells // 2)
    cost = sizes.cost(problem, memory_limit, None, arrays=16, per_step=7)
    # A step solves linear systems, directly on a line and by iteration otherwise.
    updates = cost.updates * (100 if problem.dimension == 1 else 500)
    return ImplicitPlan(request, cost._replace(updates=updates), sizes, iterations)


class ExplicitPlan(GridPlan):
    def run(self, problem: LimitProblem, reach: Reach) -> tuple[GridPotential, list[Check]]:
        grids, times = self.sizes.grids(problem, reach), self.sizes.timetable(problem, self.sizes.time_steps)
        means, loss = averaged_loss(problem, grids, reach)
        plain = one_diffusion(problem, upwind_stencil)
        rules, checks = self.rules(problem, reach, grids, times, plain, loss.baseline, means, upwind=True)
        snapshots = euler_steps(rules, means, grids.sizes, times, self.cost.target)
        return GridPotential(problem, self.request, grids, snapshots, loss).finished(checks)


@dataclasses.dataclass(frozen=True)
class ImplicitPlan(GridPlan):
    iterations: int

    def run(self, problem: LimitProblem, reach: Reach) -> tuple[GridPotential, list[Check]]:
        grids, times = self.sizes.grids(problem, reach), self.sizes.timetable(problem, self.sizes.time_steps)
        potentials, loss = averaged_loss(problem, grids, reach)
        steps, keep, ends, durations, deltas = (part[0] for part in times)

        def step(state: tuple[Inner, Scalar], done: Array) -> tuple[Inner, Scalar]:
            duration, delta = rule_at((durations, deltas), ends, done)
            hamiltonian = plain_hamiltonian(problem, grids.spacing[0], delta)
            potential, failed = _backward_euler(hamiltonian, state[0], duration, self.iterations)
            return potential, state[1] + failed

        snapshots, failures = march(step, (potentials[0], jnp.zeros_like(deltas[0])), keep, int(steps), recompute=False)
        solved, checks = GridPotential(problem, self.request, grids, snapshots[None], loss).finished()
        message = "the implicit equations did not converge; raise the solver's time_steps or its iterations"
        return solved, [*checks, Check(failures[-1] == 0, message, Status.NOT_CONVERGED)]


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


Vector = Float[Array, "*shape"]


def solve_scaled(matvec: Callable[[Vector], Vector], target: Vector, scale: Vector, stiffness: Array) -> Vector:
    """Solve matvec(x) = target by BiCGSTAB, to rounding relative to `scale` in each entry; NaN if that fails.

    `stiffness` bounds the matrix's norm. The method can stall or break down, so it restarts from the true residual.
    """

    def scaled(x: Vector) -> Vector:
        return matvec(x * scale) / scale

    size = abs(target / scale).max()
    size = jnp.where(size > 0, size, 1)
    wanted = target / scale / size

    def unsolved(x: Vector) -> Array:
        return ~(abs(wanted - scaled(x)).max() <= 4 * epsilon() * stiffness * jnp.maximum(abs(x).max(), 1e-3))

    def restart(state: tuple[Vector, Array]) -> tuple[Vector, Array]:
        x, restarts = state
        residual = wanted - scaled(x)
        size = abs(residual).max()
        change = jax.scipy.sparse.linalg.bicgstab(scaled, residual / size, tol=1e-5, maxiter=2 * max(x.shape))[0]
        return x + size * change, restarts + 1

    start = jnp.zeros_like(wanted), jnp.zeros_like(size, int)
    x, _ = jax.lax.while_loop(lambda state: unsolved(state[0]) & (state[1] < 20) & (size < jnp.inf), restart, start)
    return jnp.where(unsolved(x), jnp.nan, x * scale * size)
