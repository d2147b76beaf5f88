"""A game's further terms on a stack of grids, as stages that follow a scheme's own step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._core.loop import Timetable, period_bounds
from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._core.reach import Reach
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.stopping import MovingObstacle, Payments
from jaxdrift._native.chain import Stage, parts_of
from jaxdrift._numerics.arrays import Flag, Scalar, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.modules import changed
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._grid.absorption import Ends
from jaxdrift.solvers._grid.averaging import in_coordinates_of
from jaxdrift.solvers._grid.euler import Rule, chain_on
from jaxdrift.solvers._grid.extent import VaryingReach, is_sound, soundness_checks
from jaxdrift.solvers._grid.grid import Grid
from jaxdrift.solvers._grid.motion import Motion
from jaxdrift.solvers._grid.obstacle import Stops, stops_on
from jaxdrift.solvers._grid.quadratures import jumps_in_time, quadrature_checks
from jaxdrift.solvers._grid.sampling import on_grid, unless_it_moves_a_jump


class Payoffs(NamedTuple):
    """What a sheep that stops pays on each grid: the loss's local mean, less the baseline, or what `stops` lists. The
    running cost is multiplied by `cost_factor`. A density is the gradient in these."""

    means: Float[Array, "levels *grid"]
    stops: Stops | None
    cost_factor: Float[Array, " levels"]


class Period(NamedTuple):
    """The times at which a period begins and ends, and the steps from the start of the game to each."""

    earlier: Scalar
    later: Scalar
    first_step: Scalar
    last_step: Scalar


class TermChecks(NamedTuple):
    """Whether each function's values were legal, and whether the steps are stable and monotone with them."""

    sound: dict[str, Flag]
    is_stable: Flag | bool = True
    is_monotone: Flag | bool = True

    def checks(self, points: int) -> Iterator[Check]:
        yield from soundness_checks(self.sound)
        remedy = f"smooth it, or give the solver several times its {points} points"
        too_stiff = f"delta, the drift or the diffusion has a peak that is too stiff for this grid; {remedy}"
        yield Check(self.is_stable, too_stiff, Status.GRID_TOO_COARSE)
        yield Check(
            self.is_monotone,
            (
                "the diffusions that the adversary picks from are too far from diagonal, where sheep can go, for a "
                "monotone scheme; add a multiple of the identity, or give a list of constant matrices"
            ),
        )


def placer(reach: Reach, grid: Grid) -> Callable[[Array], Array]:
    """Takes a grid's coordinates to the positions at which coefficients are asked."""
    return lambda points: reach.extent.within(grid.positions(points)) if isinstance(reach, VaryingReach) else points


def with_terms(
    problem: LimitProblem,
    reach: Reach,
    grids: Grid,
    times: Timetable,
    begin: ArrayLike,
    plain: Callable[[Grid, Scalar, Scalar], Rule],
    baseline: Baseline,
    payoffs: Payoffs,
    *,
    upwind: bool = False,
    ends: Ends | None = None,
) -> tuple[Rule, TermChecks]:
    """A rule for each grid and each period. `plain(grid, duration, δ)` is the scheme's step without the terms."""
    if not problem.terms:
        return jax.vmap(jax.vmap(plain, (None, 0, 0)))(grids, times.durations, times.deltas), TermChecks({})
    bounds, steps_left = (
        1 - period_bounds(times, begin),
        real(times.steps[:, None] - jnp.pad(times.ends, ((0, 0), (1, 0)))),
    )
    # An empty period may lie at an end, where a function need not be defined.
    earlier, later = (jnp.where(bounds[:, 1:] < bounds[:, :-1], each, 0.5) for each in (bounds[:, 1:], bounds[:, :-1]))
    periods = Period(earlier, later, steps_left[:, 1:], steps_left[:, :-1])
    jumps_later = jumps_in_time(problem)[1]

    def rule(
        grid: Grid, ends: Ends | None, payoffs: Payoffs, duration: Scalar, delta: Scalar, period: Period
    ) -> tuple[Rule, TermChecks]:
        first, stages = parts_of(plain(grid, duration, delta))
        values, sound, untrusted, time = {}, {}, {}, (period.earlier + period.later) / 2
        for name, function in problem.functions.items():
            found, jumps = on_grid(function, grid, placer(reach, grid), time, harmonic=name == "diffusion")
            untrusted[name] = unless_it_moves_a_jump(function, jumps | jumps_later)
            values[name], sound[name] = found + untrusted[name], is_sound(name, found)
            if ends is not None:
                is_end = ends.is_end.reshape(-1, *(1,) * len(function.shape))
                at_ends = (
                    0
                    if name == "diffusion"
                    else function.sample(jnp.where(ends.is_end, ends.positions, problem.origin)[:, None], time)
                )
                values[name] = jnp.where(is_end, at_ends, values[name])
        is_stable = is_monotone = jnp.ones((), bool)
        if problem.motion_varies:
            motion = Motion.of(problem, grid, ends, values, delta)
            first, own, is_stable, is_monotone = motion.step(first, grid, duration, upwind=upwind)
            stages = own if problem.noise.picks_variance and "diffusion" in values else own + stages
        if problem.running_cost is not None or problem.rate is not None:
            cost = values.get("running_cost", problem.constant_cost)
            survival = jnp.exp(-duration * (0.0 if problem.rate is None else problem.rate))
            means = baseline.remove(values["loss"]) if "loss" in values else payoffs.means
            paid = (1 - survival) * means + duration * (1 + survival) / 2 * payoffs.cost_factor * cost
            stages += (Payments(survival, paid),)
        if payoffs.stops is not None:
            is_plain_line = problem.dimension == 1 and not problem.motion_varies and problem.norm.is_unit_on_line
            peclet = delta * grid.axes[0, 0] / problem.noise.matrices.max() if is_plain_line else 0.0
            if problem.early_loss is None:
                stages += payoffs.stops.stages(baseline, peclet)
            else:
                stages += _moving_stops(problem, grid, period, baseline, peclet, untrusted["loss"])
        return chain_on(grid, first, stages), TermChecks(sound, is_stable, is_monotone)

    rules, found = jax.vmap(jax.vmap(rule, (None, None, None, 0, 0, 0)))(
        grids, ends, payoffs, times.durations, times.deltas, periods
    )
    return rules, jax.tree.map(jnp.all, found)


def _moving_stops(
    problem: LimitProblem, grid: Grid, period: Period, baseline: Baseline, peclet: Scalar | float, untrusted: Scalar
) -> tuple[Stage, ...]:
    """For a loss of the time. Held still for a period, it would leave an error of first order, since the adversary
    would wait for the period's end. So at the nodes it is linear in time."""

    def at(share: float) -> Payoff:
        return problem.loss.at_time(period.earlier + share * (period.later - period.earlier))

    # The period's very ends may be on the other side of a jump in time.
    first, last = (at(share).sample(grid.positions(grid.nodes())) + untrusted for share in (1e-3, 1 - 1e-3))
    stops = stops_on(at(0.5) if grid.stretch is None else grid.stretch.of_loss(at(0.5)), changed(grid, stretch=None))
    # A node with no edge is its own, which would hold the loss still.
    at_edge = jnp.where(stops.at_edge == stops.losses[None], jnp.minimum(first, last)[None], stops.at_edge)
    edges, _ = stops._replace(at_edge=at_edge).stages(baseline, peclet)
    first, last = baseline.remove(first), baseline.remove(last)
    slope = (last - first) / jnp.maximum(period.last_step - period.first_step, 1)
    return edges, MovingObstacle(first - period.first_step * slope, slope)


def payoffs_on(problem: LimitProblem, grids: Grid, means: Float[Array, "levels *grid"]) -> Payoffs:
    stops = None
    if problem.adversary_stops:
        loss, moved = in_coordinates_of(problem, problem.loss, grids)
        stops = jax.vmap(stops_on, (None, 0))(loss, moved)
        shifts = (grids.centre - moved.centre).reshape(len(means), *(1,) * (problem.dimension + 1), -1)
        stops = stops._replace(on_edge=stops.on_edge + shifts)
    return Payoffs(means, stops, jnp.ones(len(means)))


def resolution_checks(
    problem: LimitProblem, request: Request, grids: Grid, times: Timetable, begin: ArrayLike = 0.0
) -> Iterator[Check]:
    """The `quadrature_checks` of a stack of grids. The third level from the finest has the long periods."""
    line = grids.level(-1) if problem.dimension == 1 else None
    levels = np.array([max(len(times.keep) - 3, 0), -1])
    return quadrature_checks(problem, request, period_bounds(times, begin)[levels], line)
