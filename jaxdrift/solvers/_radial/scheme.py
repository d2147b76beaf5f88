"""Steps of ∂φ/∂θ = ½(φ″ + (d − 1)φ′/r) − δ|φ′|, with lengths in standard deviations.

The term (d − 1)/r is stiff near the origin, so the diffusion is implicit, by Crank–Nicolson. The drift is explicit, by
the midpoint rule. Both are of second order.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.loop import march, with_switches
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.stopping import Obstacle
from jaxdrift._numerics.arrays import Flag, Scalar, epsilon, float_type, real
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._terms import Constant, Scheduled
from jaxdrift.solvers._grid.coefficients import LEAST_JUMPS, breaks_in_time
from jaxdrift.solvers._grid.euler import Edges, softened_slope
from jaxdrift.solvers._grid.grid import Grid
from jaxdrift.solvers._grid.obstacle import stops_on
from jaxdrift.solvers._radial.ray import deviation_of, on_ray, profile_of

Line = Float[Array, " cells"]
# φ, and ψ if the noise may vary, as `step_with_anisotropy` defines it.
State = tuple[Line, Any]


def radial_rates(radii: Line, spacing: Scalar, dimension: int) -> tuple[Line, Line]:
    """The rates of a move to the next node inward and outward. They take r² up by d in unit time, as the motion does.

    That is the centred difference, until near the origin its inward rate would be negative.
    """
    inward = jnp.maximum(0.5 / spacing**2 - (dimension - 1) / (4 * jnp.maximum(radii, spacing / 2) * spacing), 0)
    inward = jnp.where(radii > spacing / 2, inward, 0)
    return inward, (dimension + inward * spacing * (2 * radii - spacing)) / (spacing * (2 * radii + spacing))


class Terms(NamedTuple):
    """H gains `paid` − `rate`·φ. If the adversary may stop, the `stops` are as on any grid."""

    paid: Line
    rate: Scalar | float
    stops: tuple[Edges, Obstacle] | None


def step(hamiltonian: Hamiltonian, terms: Terms, duration: Scalar, potential: Line) -> Line:
    """H's `diffusivity` holds the rates inward and outward. Its δ and drift are in cells, and 0 at the ends."""
    inward, outward = hamiltonian.diffusivity
    peclet = hamiltonian.delta / jnp.maximum(inward + outward, 1)
    lower, upper = -duration / 2 * inward, -duration / 2 * outward
    rows = lower, 1 - lower - upper + duration / 2 * terms.rate, upper

    def rate(drifting: Line) -> Line:
        below, above = _rises(drifting)
        mean_norm = softened_slope((below + above) / 2, above - below, peclet)
        moving = hamiltonian([(below + above) / 2], [-bends[0], bends[1]], mean_norm=mean_norm)
        return moving + (terms.paid - terms.rate * potential)

    def implicit(change: Line) -> Line:
        return _solved(rows, change) if terms.stops is None else _above_obstacle(rows, change, potential, *terms.stops)

    bends = _rises(potential)
    halfway = potential + implicit(duration / 2 * rate(potential))
    return potential + implicit(duration * rate(halfway))


def _solved(rows: tuple[Line, ...], target: Line) -> Line:
    return jax.lax.linalg.tridiagonal_solve(rows[0], rows[1], rows[2], target[:, None])[:, 0]


def _above_obstacle(rows: tuple[Line, ...], change: Line, potential: Line, edges: Edges, obstacle: Obstacle) -> Line:
    """The increment that solves each row, or else meets the obstacle, by policy iteration.

    Steps are so long that stopping only between them would leave an error of their square root. The region of stopping
    moves by less than a cell in one, so a few iterations do.
    """
    padded = jnp.pad(potential, 1, mode="edge")
    is_inward = padded[:-2] < padded[2:]
    chord = edges.from_edge[0] + edges.from_neighbour[0] * jnp.where(is_inward, padded[:-2], padded[2:])
    share = jnp.where(chord >= obstacle.losses, edges.from_neighbour[0], 0)
    wanted = jnp.maximum(chord, obstacle.losses) - potential
    has_inward, has_outward = (np.arange(len(potential)) != end for end in (0, len(potential) - 1))
    held = -share * real(is_inward & has_inward), jnp.ones_like(share), -share * real(~is_inward & has_outward)

    def excess(rows: tuple[Line, ...], target: Line, increment: Line) -> Line:
        return rows[0] * jnp.roll(increment, 1) + rows[1] * increment + rows[2] * jnp.roll(increment, -1) - target

    def solved(stops: Array) -> Line:
        mixed = tuple(jnp.where(stops, *pair) for pair in zip(held, rows, strict=True))
        return _solved(mixed, jnp.where(stops, wanted, change))

    def improve(stops: Array, _: None) -> tuple[Array, None]:
        increment = jax.lax.stop_gradient(solved(stops))
        return excess(held, wanted, increment) < excess(rows, change, increment), None

    return solved(jax.lax.scan(improve, wanted > -64 * epsilon() * abs(potential), length=3)[0])


def step_with_anisotropy(
    hamiltonian: Hamiltonian, terms: Terms, duration: Scalar, radii: Line, spacing: Scalar, dimension: int, state: State
) -> State:
    """A step of φ and of ψ, where a traceless A added to the unit diffusion adds ψ(r)·sᵀAs/r² to φ, to first order.

    ψ follows φ's equation, linearised. It also decays at the rate d/r², and is fed by ½(φ″ − φ′/r). Those two terms
    are solved exactly for half a step on either side.
    """
    squares = jnp.maximum(radii, spacing / 4) ** 2

    def fed(potential: Line, response: Line) -> Line:
        below, above = _rises(potential)
        source = (above - below) / spacing**2 - (above + below) / (2 * spacing * jnp.sqrt(squares))
        settled = jnp.where(hamiltonian.diffusivity[0] > 0, source * squares / (2 * dimension), 0)
        return response - jnp.expm1(-dimension * duration / (2 * squares)) * (settled - response)

    potential, response = jax.jvp(functools.partial(step, hamiltonian, terms, duration), state[:1], (fed(*state),))
    return potential, fed(potential, response)


def _rises(potential: Line) -> tuple[Line, Line]:
    """Into each node and out of it."""
    rise = jnp.diff(potential)
    return jnp.pad(rise, (1, 0)), jnp.pad(rise, (0, 1))


def evolve(
    problem: LimitProblem,
    inner: Scalar,
    baseline: Baseline,
    keep: list[int],
    follows_anisotropy: bool,
    in_answer: Flag,
    level: tuple[Grid, Line, Array, Array],
) -> tuple[Float[Array, "times cells"], Float[Array, "times cells"] | None]:
    """The potential after each number of steps in `keep`, and likewise what a derivative in the noise needs.

    The `level` is a grid that begins `inner` deviations from the origin, the loss on it, and the duration and the δ of
    each step. Unless it is `in_answer`, it serves only the error estimate.
    """
    # The coarsest grid may overflow, which must not reach the derivatives of the answer.
    problem, (grid, losses, durations, deltas) = stop_gradient_unless(in_answer, (problem, level))
    stops = stops_on(profile_of(problem), grid).stages(baseline) if problem.adversary_stops else None
    deviation, middles, placed = deviation_of(problem), 1 - (jnp.cumsum(durations) - durations / 2), grid
    grid, middles = jax.lax.stop_gradient(grid), jnp.where(durations > 0, middles, 0.5)
    cells, spacing = jnp.arange(-grid.cells, grid.cells + 1.0), grid.spacing[0]
    radii, is_inner = inner + (grid.line() + grid.used) * spacing, abs(cells) < grid.used
    inward, outward = radial_rates(radii, spacing, problem.dimension)
    rates = jnp.stack([jnp.where(is_inner, inward, 0), jnp.where(is_inner | (cells == -grid.used), outward, 0)])

    def advance(state: State, done: Array) -> State:
        values = {name: on_ray(each, placed, middles[done]) for name, each in problem.functions.items()}
        delta, drift = (
            jnp.where(is_inner, each / (deviation * spacing), 0)
            for each in (values.get("delta", deltas[done]), values.get("drift", 0.0))
        )
        hamiltonian = Hamiltonian(rates, delta, problem.norm, drift=None if problem.drift is None else drift[None])
        rate = 0.0 if problem.rate is None else problem.rate
        cost = values.get("running_cost", problem.constant_cost)
        terms = Terms(cost + rate * losses, rate, stops)
        if state[1] is None:
            return step(hamiltonian, terms, durations[done], state[0]), None
        return step_with_anisotropy(hamiltonian, terms, durations[done], radii, spacing, problem.dimension, state)

    snapshots = march(advance, (losses, 0 * losses if follows_anisotropy else None), keep)
    # The potential is even in r, which lets interpolation reach the origin.
    mirrored = (grid.cells - grid.used + abs(cells + grid.used)).astype(int)
    return jax.tree.map(lambda stack: stack[:, mirrored], snapshots)


def graded_steps(
    problem: LimitProblem, thetas: tuple[float, ...], counts: tuple[int, ...], levels: tuple[int, ...]
) -> tuple[Float[Array, "levels steps"], Float[Array, "levels steps"]]:
    """The duration and the δ of each step on each level."""
    ends = np.array([_graded_ends(thetas, counts, level, levels[-1]) for level in levels], float_type())
    return jax.vmap(with_switches, (None, 0, None))(_schedule_with_jumps(problem), jnp.asarray(ends), thetas)


def _graded_ends(thetas: tuple[float, ...], counts: tuple[int, ...], level: int, finest: int) -> np.ndarray:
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
    """How many steps the run up to each snapshot gains, so that steps can end where a coefficient jumps."""
    return problem.delta.switches + LEAST_JUMPS * problem.may_break_in_time


def _schedule_with_jumps(problem: LimitProblem) -> Constant | Scheduled:
    """δ as a schedule that also switches at a function's jumps and kinks in time, so that a step ends there."""
    delta = problem.scheduled_delta
    if not problem.may_break_in_time:
        return delta
    jumps = 1 - breaks_in_time(problem, LEAST_JUMPS)[0]
    times = jnp.sort(jnp.concatenate([delta.times, jumps]) if isinstance(delta, Scheduled) else jumps)
    return Scheduled(times, jax.vmap(delta, (None, 0))(problem.origin, jnp.pad(times, (1, 0), constant_values=-1)))
