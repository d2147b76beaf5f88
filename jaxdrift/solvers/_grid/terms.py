"""A game's further terms on a stack of grids, as stages that follow a scheme's own step."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._core.loop import Timetable, period_bounds
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.stopping import Payments
from jaxdrift._native.chain import parts_of
from jaxdrift._numerics.arrays import Flag, Scalar
from jaxdrift._numerics.checks import Check, Status
from jaxdrift.solvers._grid.averaging import in_coordinates_of
from jaxdrift.solvers._grid.euler import Rule, chain_on
from jaxdrift.solvers._grid.extent import VaryingReach, is_sound, soundness_checks
from jaxdrift.solvers._grid.grid import Grid
from jaxdrift.solvers._grid.motion import Motion
from jaxdrift.solvers._grid.obstacle import Stops, stops_on
from jaxdrift.solvers._grid.sampling import are_jumps, find_jumps, on_grid, unless_it_moves_a_jump

_FINE_TIMES = np.arange(0.5, 1024) / 1024


class Payoffs(NamedTuple):
    """What a sheep that stops pays on each grid: the loss's local mean, less the baseline, or what `stops` lists. The
    running cost is multiplied by `cost_factor`. A density is the gradient in these."""

    means: Float[Array, "levels *grid"]
    stops: Stops | None
    cost_factor: Float[Array, " levels"]


class TermChecks(NamedTuple):
    """Whether each function's values were legal, whether the steps are stable and monotone with them, whether one has a
    jump, and whether the periods are short enough for them."""

    sound: dict[str, Flag]
    is_stable: Flag | bool = True
    is_monotone: Flag | bool = True
    has_jump: Flag | bool = False
    is_resolved: Flag | bool = True

    def checks(self, points: int) -> Iterator[Check]:
        yield from soundness_checks(self.sound)
        remedy = f"smooth it, or give the solver several times its {points} points"
        too_stiff = f"delta, the drift or the diffusion has a peak that is too stiff for this grid; {remedy}"
        yield Check(self.is_stable, too_stiff, Status.GRID_TOO_COARSE)
        too_fast = f"a coefficient changes too fast in time for this grid; {remedy}"
        yield Check(self.is_resolved, too_fast, Status.GRID_TOO_COARSE)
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


def _histories(problem: LimitProblem, times: Float[Array, " times"]) -> Float[Array, "times entries"]:
    """The functions of time at a few points where sheep are likely to be, each in units of its own size."""
    offsets = np.array([0.0, -1.1, 1.1, -0.45, 0.45])[:, None]
    points = problem.origin[None] + offsets * problem.noise.deviations[None]
    columns = []
    for coefficient in (each for each in problem.functions.values() if "t" in each.reads):
        values, typical = (
            jnp.nan_to_num(jax.vmap(coefficient.sample, (None, 0))(points, each)).reshape(len(each), -1)
            for each in (times, jnp.asarray(_FINE_TIMES))
        )
        columns.append(values / jnp.maximum(abs(typical).mean(0).max(), jnp.finfo(values.dtype).tiny))
    return jnp.concatenate(columns, 1)


def jumps_in_time(problem: LimitProblem) -> tuple[Float[Array, " jumps"], Flag]:
    """The times to go at which a function may jump, and whether one does."""
    if not problem.may_jump_in("t"):
        return jnp.zeros(0), jnp.zeros((), bool)
    histories, times = functools.partial(_histories, jax.lax.stop_gradient(problem)), jnp.asarray(_FINE_TIMES)
    places, before, after = find_jumps(histories, times, values := histories(times))
    return 1 - places, are_jumps(before, after, values)


def _is_resolved(problem: LimitProblem, bounds: Float[Array, " bounds"]) -> Flag:
    """Whether the middles of these periods see all that a function does, such as a brief pulse."""
    if not problem.varies_in("t"):
        return jnp.ones((), bool)
    problem, bounds = jax.lax.stop_gradient((problem, bounds))
    lengths = jnp.diff(bounds)[:, None]
    seen = jnp.where(lengths > 0, lengths * _histories(problem, 1 - (bounds[1:] + bounds[:-1]) / 2), 0).sum(0)
    times, first, last = jnp.asarray(_FINE_TIMES), bounds[0], bounds[-1]
    return abs(seen - (last - first) * _histories(problem, 1 - first - (last - first) * times).mean(0)).max() < 0.04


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
) -> tuple[Rule, TermChecks]:
    """A rule for each grid and each period. `plain(grid, duration, δ)` is the scheme's step without the terms."""
    if not problem.terms:
        return jax.vmap(jax.vmap(plain, (None, 0, 0)))(grids, times.durations, times.deltas), TermChecks({})
    bounds = period_bounds(times, begin)
    # An empty period may lie at an end, where a function need not be defined.
    middles = jnp.where(bounds[:, 1:] > bounds[:, :-1], 1 - (bounds[:, 1:] + bounds[:, :-1]) / 2, 0.5)
    jumps_later = jumps_in_time(problem)[1]

    def rule(grid: Grid, payoffs: Payoffs, duration: Scalar, delta: Scalar, time: Scalar) -> tuple[Rule, TermChecks]:
        first, stages = parts_of(plain(grid, duration, delta))
        values, sound, has_jump = {}, {}, jnp.zeros((), bool)
        for name, function in problem.functions.items():
            found, jumps = on_grid(function, grid, placer(reach, grid), time, harmonic=name == "diffusion")
            values[name], sound[name] = (
                found + unless_it_moves_a_jump(function, jumps | jumps_later),
                is_sound(name, found),
            )
            has_jump |= jumps
        is_stable = is_monotone = jnp.ones((), bool)
        if problem.motion_varies:
            motion = Motion.of(problem, grid, values, delta)
            first, own, is_stable, is_monotone = motion.step(first, grid, duration, upwind=upwind)
            stages = own if problem.noise.picks_variance and "diffusion" in values else own + stages
        if problem.running_cost is not None or problem.rate is not None:
            cost = values.get("running_cost", problem.constant_cost)
            survival = jnp.exp(-duration * (0.0 if problem.rate is None else problem.rate))
            paid = (1 - survival) * payoffs.means + duration * (1 + survival) / 2 * payoffs.cost_factor * cost
            stages += (Payments(survival, paid),)
        stages += () if payoffs.stops is None else payoffs.stops.stages(baseline)
        return chain_on(grid, first, stages), TermChecks(sound, is_stable, is_monotone, has_jump)

    rules, found = jax.vmap(jax.vmap(rule, (None, None, 0, 0, 0)))(
        grids, payoffs, times.durations, times.deltas, middles
    )
    every = jax.tree.map(jnp.all, found)
    return rules, every._replace(
        has_jump=jnp.any(found.has_jump) | jumps_later, is_resolved=_is_resolved(problem, bounds[-1])
    )


def payoffs_on(problem: LimitProblem, grids: Grid, means: Float[Array, "levels *grid"]) -> Payoffs:
    stops = None
    if problem.adversary_stops:
        loss, moved = in_coordinates_of(problem, problem.loss, grids)
        stops = jax.vmap(stops_on, (None, 0))(loss, moved)
        shifts = (grids.centre - moved.centre).reshape(len(means), *(1,) * (problem.dimension + 1), -1)
        stops = stops._replace(on_edge=stops.on_edge + shifts)
    return Payoffs(means, stops, jnp.ones(len(means)))
