"""A game's further terms on a stack of grids, as stages that follow a scheme's own step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._core.loop import Timetable, period_bounds
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.stopping import Payments
from jaxdrift._native.chain import parts_of
from jaxdrift._numerics.arrays import Flag, Scalar, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift.solvers._grid.absorption import Ends
from jaxdrift.solvers._grid.coefficients import breaks_in_time, on_grid, unless_it_moves_a_jump
from jaxdrift.solvers._grid.euler import Rule, chain_on
from jaxdrift.solvers._grid.extent import VaryingReach, is_sound, soundness_checks
from jaxdrift.solvers._grid.grid import Grid, Stack
from jaxdrift.solvers._grid.motion import Motion
from jaxdrift.solvers._grid.obstacle import Period, Stops, moving_stops, stops_on_levels


class Payoffs(NamedTuple):
    """What a sheep that stops pays on each grid: the loss's local mean, less the baseline, or what `stops` lists. The
    running cost is multiplied by `cost_factor`. A density is the gradient in these."""

    means: Stack
    stops: Stops | None
    cost_factor: Float[Array, " levels"]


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
    bounds = 1 - period_bounds(times, begin)
    steps_left = real(times.steps[:, None] - jnp.pad(times.ends, ((0, 0), (1, 0))))
    # An empty period may lie at an end, where a function need not be defined.
    earlier, later = (jnp.where(bounds[:, 1:] < bounds[:, :-1], each, 0.5) for each in (bounds[:, 1:], bounds[:, :-1]))
    periods = Period(earlier, later, steps_left[:, 1:], steps_left[:, :-1])
    jumps_later = breaks_in_time(problem)[1]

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
                values[name] = ends.held(
                    values[name], 0 if name == "diffusion" else function.sample(ends.points(problem), time)
                )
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
                stages += moving_stops(problem, grid, period, baseline, peclet, untrusted["loss"])
        return chain_on(grid, first, stages), TermChecks(sound, is_stable, is_monotone)

    rules, found = jax.vmap(jax.vmap(rule, (None, None, None, 0, 0, 0)))(
        grids, ends, payoffs, times.durations, times.deltas, periods
    )
    return rules, jax.tree.map(jnp.all, found)


def payoffs_on(problem: LimitProblem, grids: Grid, means: Stack) -> Payoffs:
    stops = stops_on_levels(problem, grids) if problem.adversary_stops else None
    return Payoffs(means, stops, jnp.ones(len(means)))
