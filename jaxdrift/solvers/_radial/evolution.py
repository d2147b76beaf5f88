"""The time loop on one grid along the ray."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.loop import march
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.rounding import Baseline
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._terms import Constant, Scheduled
from jaxdrift.solvers._grid.coefficients import LEAST_JUMPS, jumps_in_time
from jaxdrift.solvers._grid.grid import Grid
from jaxdrift.solvers._grid.obstacle import stops_on
from jaxdrift.solvers._radial.bounds import RayBounds, deviation_of, profile_of
from jaxdrift.solvers._radial.scheme import Line, Terms, radial_rates, step, step_with_anisotropy
from jaxdrift.solvers._radial.terms import on_ray


def evolve(
    problem: LimitProblem,
    grid: Grid,
    measured: RayBounds,
    baseline: Baseline,
    losses: Line,
    durations: Array,
    deltas: Array,
    keep: list[int],
    follows_anisotropy: bool,
) -> tuple[Float[Array, "times cells"], Float[Array, "times cells"] | None]:
    """The potential after each number of steps in `keep`, and likewise what a derivative in the noise needs."""
    stops = stops_on(profile_of(problem), grid).stages(baseline) if problem.adversary_stops else None
    deviation, middles, placed = deviation_of(problem), 1 - (jnp.cumsum(durations) - durations / 2), grid
    grid, middles = jax.lax.stop_gradient(grid), jnp.where(durations > 0, middles, 0.5)
    cells, spacing = jnp.arange(-grid.cells, grid.cells + 1.0), grid.spacing[0]
    radii, is_inner = measured.inner + (grid.line() + grid.used) * spacing, abs(cells) < grid.used
    inward, outward = radial_rates(radii, spacing, problem.dimension)
    rates = jnp.stack([jnp.where(is_inner, inward, 0), jnp.where(is_inner | (cells == -grid.used), outward, 0)])

    def advance(state: tuple[Line, Line | None], done: Array) -> tuple[Line, Line | None]:
        values = {name: on_ray(each, placed, middles[done]) for name, each in problem.functions.items()}
        delta, drift = (
            jnp.where(is_inner, each / (deviation * spacing), 0)
            for each in (values.get("delta", deltas[done]), values.get("drift", 0.0))
        )
        hamiltonian = Hamiltonian(rates, delta, problem.norm, drift=None if problem.drift is None else drift[None])
        rate = 0.0 if problem.rate is None else problem.rate
        cost = values.get("running_cost", problem.constant_cost)
        terms = Terms(cost + rate * losses, rate, stops) if problem.terms else Terms()
        if state[1] is None:
            return step(hamiltonian, terms, durations[done], state[0]), None
        pair = state[0], state[1]
        return step_with_anisotropy(hamiltonian, terms, durations[done], radii, spacing, problem.dimension, pair)

    snapshots = march(advance, (losses, 0 * losses if follows_anisotropy else None), keep)
    # The potential is even in r, which lets interpolation reach the origin.
    mirrored = (grid.cells - grid.used + abs(cells + grid.used)).astype(int)
    return jax.tree.map(lambda stack: stack[:, mirrored], snapshots)


def graded_ends(thetas: tuple[float, ...], counts: tuple[int, ...], level: int, finest: int) -> np.ndarray:
    """The times to go after each step, evenly spaced in √θ: short steps smooth a jump, which long ones would not.

    The level takes `level` × `counts` steps to each snapshot. Steps of no length pad that to the finest one's number.
    """
    roots = np.sqrt([0, *thetas])
    fractions = [np.arange(1, finest * count + 1) * level // finest / (level * max(count, 1)) for count in counts]
    runs = zip(roots[:-1], roots[1:], thetas, fractions, strict=True)
    return np.concatenate(
        [np.where(fraction == 1, end, (low + fraction * (high - low)) ** 2) for low, high, end, fraction in runs]
    )


def count_switches(problem: LimitProblem) -> int:
    return problem.delta.switches + LEAST_JUMPS * problem.may_jump_in("t")


def schedule_with_jumps(problem: LimitProblem) -> Constant | Scheduled:
    """δ as a schedule that also switches where a function jumps in time, so that a step ends there."""
    delta = problem.scheduled_delta
    if not problem.may_jump_in("t"):
        return delta
    jumps = 1 - jumps_in_time(problem, LEAST_JUMPS)[0]
    times = jnp.sort(jnp.concatenate([delta.times, jumps]) if isinstance(delta, Scheduled) else jumps)
    return Scheduled(times, jax.vmap(delta, (None, 0))(problem.origin, jnp.pad(times, (1, 0), constant_values=-1)))
