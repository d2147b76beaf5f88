"""A game's further terms on a stack of grids, as stages that follow a scheme's own step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdrift._core.reach import Reach
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.timetable import Timetable, period_bounds
from jaxdrift._native.chain import Stage, parts_of
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.kinks import magnitude
from jaxdrift._numerics.linear import dot, inverse, total
from jaxdrift.games._coefficients import Coefficient, sampled
from jaxdrift.games._continuous import Game
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._stopping import Payments
from jaxdrift.norms._gauges import PNorm
from jaxdrift.solvers._grid.choice_stencil import LineChoiceStencil, VaryingWidest
from jaxdrift.solvers._grid.extent import VaryingReach, is_sound, soundness_checks
from jaxdrift.solvers._grid.grid import Grid
from jaxdrift.solvers._grid.obstacle import Stops
from jaxdrift.solvers._grid.sampling import are_jumps, find_jumps, on_grid, unless_it_moves_a_jump
from jaxdrift.solvers._grid.stencil import Inner, Rule, Stencil, VaryingChoice, VaryingHamiltonian, chain_on, for_step

Flag = Bool[Array, ""]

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
    is_stable: Flag
    is_monotone: Flag
    has_jump: Flag
    is_resolved: Flag

    def checks(self, points: int) -> Iterator[Check]:
        yield from soundness_checks(self.sound)
        remedy = f"smooth it, or give the solver several times its {points} points"
        yield Check(
            self.is_stable,
            lambda: f"delta, the drift or the diffusion has a peak that is too stiff for this grid; {remedy}",
            Status.GRID_TOO_COARSE,
        )
        yield Check(
            self.is_resolved,
            lambda: f"a coefficient changes too fast in time for this grid; {remedy}",
            Status.GRID_TOO_COARSE,
        )
        yield Check(
            self.is_monotone,
            lambda: (
                "the diffusions that the adversary picks from are too far from diagonal, where sheep can go, for a "
                "monotone scheme; add a multiple of the identity, or give a list of constant matrices"
            ),
        )


def placer(reach: Reach, grid: Grid) -> Callable[[Array], Array]:
    """Takes a grid's coordinates to the positions at which coefficients are asked."""
    return lambda points: reach.extent.within(grid.positions(points)) if isinstance(reach, VaryingReach) else points


def _histories(game: Game, times: Float[Array, " times"]) -> Float[Array, "times entries"]:
    """The functions of time at a few points where sheep are likely to be, each in units of its own size."""
    offsets = np.array([0.0, -1.1, 1.1, -0.45, 0.45])[:, None]
    points = game._origin[None] + offsets * game._deviations[None]
    columns = []
    for coefficient in (each for each in game._functions.values() if "t" in each.traits.reads):
        values, typical = (
            jnp.nan_to_num(jax.vmap(sampled, (None, None, 0))(coefficient, points, each)).reshape(len(each), -1)
            for each in (times, jnp.asarray(_FINE_TIMES))
        )
        columns.append(values / jnp.maximum(abs(typical).mean(0).max(), jnp.finfo(values.dtype).tiny))
    return jnp.concatenate(columns, 1)


def jumps_in_time(game: Game) -> tuple[Float[Array, " jumps"], Flag]:
    """The times to go at which a function may jump, and whether one does."""
    if not any("t" in each.traits.jumps for each in game._functions.values()):
        return jnp.zeros(0), jnp.zeros((), bool)
    histories, times = functools.partial(_histories, jax.lax.stop_gradient(game)), jnp.asarray(_FINE_TIMES)
    places, before, after = find_jumps(histories, times, values := histories(times))
    return 1 - places, are_jumps(before, after, values)


def _is_resolved(game: Game, bounds: Float[Array, " bounds"]) -> Flag:
    """Whether the middles of these periods see all that a function does, such as a brief pulse."""
    if not any("t" in each.traits.reads for each in game._functions.values()):
        return jnp.ones((), bool)
    game, bounds = jax.lax.stop_gradient((game, bounds))
    lengths = jnp.diff(bounds)[:, None]
    seen = jnp.where(lengths > 0, lengths * _histories(game, 1 - (bounds[1:] + bounds[:-1]) / 2), 0).sum(0)
    times, first, last = jnp.asarray(_FINE_TIMES), bounds[0], bounds[-1]
    return abs(seen - (last - first) * _histories(game, 1 - first - (last - first) * times).mean(0)).max() < 0.04


def with_terms(
    game: Game,
    reach: Reach,
    grids: Grid,
    times: Timetable,
    begin: ArrayLike,
    plain: Callable[[Grid, Scalar, Scalar], Rule],
    baseline: Baseline,
    payoffs: Payoffs,
    *,
    upwind: bool,
) -> tuple[Rule, TermChecks | None]:
    """A rule for each grid and each period. `plain(grid, duration, δ)` is the scheme's step without the terms."""
    if not game._terms:
        return jax.vmap(jax.vmap(plain, (None, 0, 0)))(grids, times.durations, times.deltas), None
    bounds = period_bounds(times, begin)
    # An empty period may lie at an end, where a function need not be defined.
    middles = jnp.where(bounds[:, 1:] > bounds[:, :-1], 1 - (bounds[:, 1:] + bounds[:, :-1]) / 2, 0.5)
    jumps_later = jumps_in_time(game)[1]

    def rule(grid: Grid, payoffs: Payoffs, duration: Scalar, delta: Scalar, time: Scalar) -> tuple[Rule, TermChecks]:
        first, stages = parts_of(plain(grid, duration, delta))
        values, sound, has_jump = {}, {}, jnp.zeros((), bool)
        for name, function in game._functions.items():
            found, jumps = on_grid(function, grid, placer(reach, grid), time, harmonic=name == "diffusion")
            values[name], sound[name] = (
                found + unless_it_moves_a_jump(function, jumps | jumps_later),
                is_sound(name, found),
            )
            has_jump |= jumps
        is_stable = is_monotone = jnp.ones((), bool)
        if game._motion_varies:
            motion = _Motion.of(game, grid, values, delta)
            first, own, is_stable, is_monotone = motion.step(first, grid, duration, upwind=upwind)
            stages = own if game._picks_variance and "diffusion" in values else own + stages
        if game.running_cost is not None or game._rate is not None:
            cost = values.get("running_cost", game._constant_cost)
            survival = jnp.exp(-duration * (0.0 if game._rate is None else game._rate))
            paid = (1 - survival) * payoffs.means + duration * (1 + survival) / 2 * payoffs.cost_factor * cost
            stages += (Payments(survival, paid),)
        stages += () if payoffs.stops is None else payoffs.stops.stages(baseline)
        return chain_on(grid, first, stages), TermChecks(sound, is_stable, is_monotone, has_jump, jnp.ones((), bool))

    rules, found = jax.vmap(jax.vmap(rule, (None, None, 0, 0, 0)))(
        grids, payoffs, times.durations, times.deltas, middles
    )
    every = jax.tree.map(jnp.all, found)
    return rules, every._replace(
        has_jump=found.has_jump.any() | jumps_later, is_resolved=_is_resolved(game, bounds[-1])
    )


class _Motion(NamedTuple):
    """In cells. `unit` is H with a δ of 1 and nothing else, and `rates` are half of each D. Where a line's cells widen,
    they do so by the share `skew`."""

    unit: Hamiltonian
    delta: Inner
    drift: Float[Array, "d *grid"]
    rates: Float[Array, "choices d d *grid"]
    skew: Inner
    diffusion_varies: bool

    @classmethod
    def of(cls, game: Game, grid: Grid, values: dict[str, Array], delta: Scalar) -> "_Motion":
        d, to_cells, (widths, skew) = game.dimension, inverse(grid.axes), grid.widths()
        constant = jnp.zeros(d) if game.drift is None or isinstance(game.drift, Coefficient) else game.drift.reshape(d)
        drift = values.get("drift", jnp.broadcast_to(constant, (*widths.shape, d)))
        if "diffusion" in values:
            diffusions = values["diffusion"].reshape(*widths.shape, -1, d, d)
        else:
            diffusions = jnp.broadcast_to(game._diffusions, widths.shape + game._diffusions.shape)
        in_cells = dot(dot((diffusions + diffusions.mT) / 4, to_cells.T).mT, to_cells.T)
        return cls(
            Hamiltonian(jnp.zeros(d), jnp.ones(()), game._norm, -to_cells.T),
            values.get("delta", delta) / widths,
            jnp.moveaxis(dot(drift, to_cells.T), -1, 0) / widths[None],
            jnp.moveaxis(in_cells, (-3, -2, -1), (0, 1, 2)) / widths[None, None, None] ** 2,
            skew,
            "diffusion" in values,
        )

    def step(
        self, plain: Stencil, grid: Grid, duration: Scalar, *, upwind: bool
    ) -> tuple[Stencil, tuple[Stage, ...], Flag, Flag]:
        """The stencil that finds the norm, the stages that follow it, and whether they are stable and monotone."""
        d, choices = len(self.drift), len(self.rates)
        by_axis = (d,) + (1,) * d
        along_axes = jnp.stack([self.rates[:, axis, axis] for axis in range(d)], 1)
        least, most = along_axes.min(0), along_axes.max(0)
        speeds = self.delta[None] * self.unit.top_speed().reshape(by_axis) + magnitude(self.drift)
        # Where the noise dies away, centred differences need a viscosity too. A stable step has room for this much.
        needed = jnp.minimum(speeds, 1 / grid.spacing.reshape(by_axis) ** 2) / 2
        viscosity = speeds / 2 if upwind else jnp.maximum(needed - most, 0) if self.diffusion_varies else 0 * speeds

        first = Stencil(plain.hamiltonian) if isinstance(plain, LineChoiceStencil) else plain
        first = dataclasses.replace(first, hamiltonian=for_step(self.unit, jnp.ones(())))
        stages: tuple[Stage, ...] = ()
        diffusivity, is_monotone = (least + most) / 2, jnp.ones((), bool)
        if isinstance(plain, LineChoiceStencil):
            stages = (VaryingChoice(plain.softening, duration * (most - least)[0] / 2, self.skew),)
        elif d > 1 and self.diffusion_varies:
            rates = _along_axes_and_diagonals(self.rates)
            stages, diffusivity = (VaryingWidest(duration * rates),), 0 * most
            is_monotone = is_monotone if choices == 1 else (rates >= -0.01 * most.max(0)[None, None]).all()
        elif choices > 1:
            diffusivity = 0 * most
        drift = self.drift - diffusivity * self.skew[None]
        own = Hamiltonian(diffusivity + viscosity, self.delta, PNorm(1.0), drift=drift).times(duration)
        is_stable = (duration * jnp.maximum(2 * (most + viscosity).sum(0), speeds.sum(0) / 4) <= 1.001).all()
        return first, (VaryingHamiltonian(own, d), *stages), is_stable, is_monotone


def _along_axes_and_diagonals(rates: Float[Array, "choices d d *grid"]) -> Float[Array, "choices pairs *grid"]:
    """In the order of `axes_and_diagonals`. A cross term goes along the diagonal of its own sign."""
    d = rates.shape[1]
    axes = [rates[:, i, i] - total(magnitude(rates[:, i, j]) for j in range(d) if j != i) for i in range(d)]
    crosses = [rates[:, i, j] for i, j in itertools.combinations(range(d), 2)]
    return jnp.stack(axes + [(magnitude(cross) + sign * cross) / 2 for cross in crosses for sign in (1, -1)], 1)
