"""The implicit monotone scheme."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._core.loop import march, rule_at
from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch
from jaxdrift._core.potential import Request
from jaxdrift._core.reach import Reach
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status, as_count
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._grid.averaging import averages
from jaxdrift.solvers._grid.grid import upwind_domain, with_ghosts
from jaxdrift.solvers._grid.potential import GridField
from jaxdrift.solvers._grid.sizes import GridPlan, Tables, default_half_cells, summarise_loss
from jaxdrift.solvers._grid.solver import GridSolver
from jaxdrift.solvers._grid.stencil import Inner, upwind_stencil

# The grid's cells to a deviation, by dimension.
_PER_DEVIATION = {1: 100, 2: 10, 3: 3}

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
    _best_order: ClassVar = 1.0
    _remedy: ClassVar = "use solvers.HighOrder()"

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

    def refusal(self, game: AbstractGame) -> str | None:
        if isinstance(game, Game) and game._picks_variance:
            return "ImplicitUpwind cannot let the adversary pick the variance; use HighOrder or ExplicitUpwind"
        if game._terms:
            return f"ImplicitUpwind cannot take {game._terms[0]}; use HighOrder or ExplicitUpwind"
        return super().refusal(game)

    def refined(self, game: AbstractGame, factor: float) -> Self:
        steps = self.time_steps or (super().refined(game, 1).points or 0) // 4
        return dataclasses.replace(super().refined(game, factor), time_steps=math.ceil(steps * factor))

    def _on_grids(self, game: Game, request: Request, batch: Batch) -> "ImplicitPlan":
        domain = upwind_domain(request.region)
        cells = self.points // 2 if self.points else default_half_cells(domain, _PER_DEVIATION[game.dimension])
        steps = self.time_steps or cells // 2
        return ImplicitPlan(
            request,
            game.dimension,
            (1,),
            cells,
            None,
            self.memory_limit,
            domain,
            Tables.of(game),
            steps,
            self.iterations,
        )


class ImplicitField(GridField):
    converged: Bool[Array, ""]

    def checks(self) -> Iterator[Check]:
        yield from super().checks()
        yield Check(
            self.converged,
            lambda: "the implicit equations did not converge; raise the solver's time_steps or its iterations",
            Status.NOT_CONVERGED,
        )


@dataclasses.dataclass(frozen=True)
class ImplicitPlan(GridPlan):
    steps: int
    iterations: int

    @property
    def time_steps(self) -> int:
        return self.steps

    @property
    def arrays(self) -> float:
        return super().arrays + 16

    @property
    def arrays_per_step(self) -> float:
        return 8

    def updates(self, game: Game) -> float:
        """A step solves linear systems, directly on a line and by iteration otherwise."""
        return super().updates(game) * (100 if self.dimension == 1 else 500)

    def run(self, game: Game, survey: Reach) -> ImplicitField:
        grids, times = self.grids(game, survey), self.timetable(game, self.step_counts(self.steps)[None])
        losses, flaws = averages(game, game._loss, grids)
        loss, (keep, ends, durations, deltas) = summarise_loss(game, losses, flaws, survey), (part[0] for part in times)

        def step(state: tuple[Inner, Scalar], done: Array) -> tuple[Inner, Scalar]:
            duration, delta = rule_at((durations, deltas), ends, done)
            hamiltonian = game._hamiltonian(grids.spacing[0], delta)
            potential, failed = _backward_euler(hamiltonian, state[0], duration, self.iterations)
            return potential, state[1] + failed

        start = loss.baseline.remove(losses[0]), jnp.zeros_like(deltas[0])
        snapshots, failures = march(step, start, keep.tolist(), recompute=False)
        points, converged = 2 * self.half_cells + 1, failures[-1] == 0
        return ImplicitField(
            game, self.request, points, grids, snapshots[None], self.thetas, loss, (1.0,), None, converged
        )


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
