"""The exact recursion, on a band of the lattice."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._grids.baseline import Baseline
from jaxdrift._grids.grid import with_ghosts
from jaxdrift._grids.reach import Reach, finite_loss
from jaxdrift._grids.rounds import Round
from jaxdrift._grids.window import DEVIATIONS, Layout, Window, measure_lattice_reach, moved, positions, sampled_loss
from jaxdrift._numerics.arrays import Point, Scalar, all_known, as_size, eagerly, known
from jaxdrift._numerics.checks import Check, Status, first_failure
from jaxdrift.norms._gauges import PNorm
from jaxdrift.solvers._base import DEFAULT_MEMORY_LIMIT, Plan, Request, Solver, check_memory
from jaxdrift.solvers._lattice_field import LatticeField
from jaxdrift.solvers._line import spread_over, two_rounds
from jaxdrift.solvers._loop import march, stage_length

# Below this many cell updates, a narrower band saves less time than compiling for it would cost.
_CHEAP = 2**27


class Recursion(Solver):
    """Recursion (2) on the lattice of a `DiscreteGame`, exact to rounding. For a normal set it is (5).

    `band` is the half-width of the lattice that is kept, in standard deviations of the final position; `inf` keeps it
    all. By default it follows from the game where its values are known, and covers a total drift δT of 8 standard
    deviations where they are traced. A game that outgrows its band fails. `memory_limit` is in GB.

    `fused` plays games of two steps in a Pallas kernel that is meant for an NVIDIA Hopper GPU; elsewhere the kernel is
    interpreted, which is slow. It has not yet been run on a GPU. Derivatives and kept `times` take the plain path.
    """

    band: float | None = eqx.field(static=True)
    fused: bool = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)
    _solves: ClassVar = DiscreteGame

    def __init__(self, band: float | None = None, *, fused: bool = False, memory_limit: float = DEFAULT_MEMORY_LIMIT):
        self.fused = bool(fused)
        self.band = None if band is None else as_size(band, "band", infinite=True)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    def _plan(self, game: DiscreteGame, request: Request) -> "RecursionPlan":
        region = _region_on_lattice(game, request.region)
        rounds = None if request.times == "all" else tuple(map(int, request.times))

        def with_band(band: float) -> RecursionPlan:
            return RecursionPlan(Layout(game._lattice, game.rounds, band, region), rounds, request.region, self.fused)

        def affordable(plan: RecursionPlan) -> RecursionPlan:
            check_memory(plan.gigabytes, self.memory_limit, "use fewer rounds or times, or a smaller region")
            return plan

        if self.band is not None:
            return affordable(with_band(self.band))
        # Later rounds are asked about wherever sheep are, which can be a band's width from the start.
        later = rounds != (0,)
        roomy = with_band(region + _traced_band(game) * (2 if later else 1))
        whole = with_band(math.inf)
        if (later or roomy.layout.is_whole) and whole.is_cheap(self.memory_limit):
            return whole
        values = all_known(game)
        if values is None:
            return affordable(roomy)
        affordable(with_band(region + DEVIATIONS / 2))
        needed = float(eagerly(_needed_band, values, region, later))
        if needed <= roomy.layout.band and roomy.is_cheap(self.memory_limit):
            return roomy
        return affordable(with_band(rounded_up(needed)))


def rounded_up(band: float) -> float:
    """A band in steps, so that similar games share a compilation."""
    return max(1.0, float(np.ceil(4 * band + 0.01)) / 4)


def _traced_band(game: DiscreteGame) -> float:
    """Room for δ = 8 with regular unit steps, and for a loss that grows like exp(3s)."""
    d = game.dimension
    to_norm = d ** max(0, 1 / game.norm.p - 0.5) if isinstance(game.norm, PNorm) else 1
    return DEVIATIONS + 8 * to_norm * 2 * d / (d + 1) + 4.5


def _region_on_lattice(game: DiscreteGame, region: float) -> float:
    """The half-width along the lattice's axes that holds a box of this half-width along the axes of space."""
    if game.dimension == 1 or region == 0:
        return region
    steps = known(game.steps)
    if steps is None or not np.isfinite(steps).all():
        return region * 2 * math.sqrt(game.dimension)
    # No mean-zero step between these bounds has a larger variance.
    deviations = np.sqrt(abs(steps.min(0) * steps.max(0)))
    cells = abs(np.linalg.pinv((game._lattice.fit[1:] @ steps).T)) @ deviations
    return rounded_up(region * (cells * 2 / game._lattice.span).max())


def _wander(game: DiscreteGame) -> Point:
    """How far the sheep's mean strays from the window's centre within a stage, in standard deviations."""
    layout = Layout(game._lattice, game.rounds, 0, 0)
    return abs(game._frame.standstill - game._lattice.span / 2) * stage_length(game.rounds // 2) / layout.unit


def needed_band(game: DiscreteGame, region: float = 0.0, later: bool = False) -> Scalar:
    """The narrowest band that solves the game exactly; 0 for a game that fails whatever the band."""
    reach = measure_lattice_reach(game)
    band = (reach.half_width(region + (reach.drift + DEVIATIONS if later else 0)) + _wander(game)).max()
    return jnp.where(first_failure(game._checks()) == Status.OK, jnp.nan_to_num(band, posinf=np.inf), 0)


_needed_band = jax.jit(needed_band, static_argnums=(1, 2))


@dataclasses.dataclass(frozen=True)
class RecursionPlan(Plan):
    """The loop plays two rounds at a time, from the last: after two, a static shift keeps the window centred."""

    layout: Layout
    kept_rounds: tuple[int, ...] | None
    region: float
    fused: bool

    @functools.cached_property
    def kept_pairs(self) -> tuple[int, ...]:
        """After how many pairs of rounds to keep the window. A query about round t starts from t + 1 or t + 2."""
        rounds = self.layout.rounds
        if self.kept_rounds is None:
            return tuple(range((rounds - 1) // 2 + 1))
        return tuple(sorted({(rounds - 1 - played) // 2 for played in self.kept_rounds if played < rounds}))

    @property
    def cells(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def time_steps(self) -> int:
        return self.layout.rounds

    @property
    def arrays(self) -> float:
        kept = self.layout.rounds if self.kept_rounds is None else 2 * len(self.kept_rounds)
        return 3 + self.layout.lattice.dimension + kept

    def is_cheap(self, memory_limit: float) -> bool:
        return self.cells * self.time_steps <= _CHEAP and self.gigabytes <= memory_limit

    def survey(self, game: DiscreteGame) -> Reach:
        return measure_lattice_reach(game)

    def checks(self, game: DiscreteGame, survey: Reach) -> Iterator[Check]:
        yield finite_loss(survey.defined)
        if not self.layout.is_whole:
            needed = (survey.half_width(0.0) + _wander(game)).max()
            yield Check(
                needed <= self.layout.band,
                lambda: (
                    f"this game needs a band of {needed:.3g} standard deviations, but the solver keeps "
                    f"{self.layout.band:g}; pass solvers.Recursion(band={rounded_up(float(needed)):g})"
                ),
                Status.BAND_TOO_NARROW,
            )

    def run(self, game: DiscreteGame, survey: Reach) -> LatticeField:
        layout, rule, shape = self.layout, Round(game), self.layout.shape
        span, standstill = layout.lattice.span, jax.lax.stop_gradient(rule.standstill)

        def corner_for_stage(played: Any) -> Array:
            # The window moves by half a span a round and the mean by `standstill`; let them meet in mid-stage.
            lead = (span / 2 - standstill) * stage_length(layout.rounds // 2)
            return layout.corner(played * standstill + lead, played, shape)

        def recentre(window: Window, pairs_done: Array) -> Window:
            if layout.is_whole:
                return window
            corner = corner_for_stage(game.rounds - 2 * pairs_done)
            # Steps ±1 never leave the centre, and a gather at every stage would cost them a tenth of their time.
            return jax.lax.cond((corner == window.corner).all(), lambda: window, lambda: moved(window, corner, shape))

        line = spread_over(shape[0], *rule.line_coefficients()) if len(layout.lattice.offsets) == 2 else None

        def play_pair(window: Window, _: Array) -> Window:
            if line is not None:
                return Window(two_rounds(window.values, line), window.corner - span)
            halfway = with_ghosts(rule.back(window.values), 0, span)
            return Window(with_ghosts(rule.back(halfway), span, 0), window.corner - span)

        def play_fused(window: Window, pairs: int) -> Window:
            from jaxdrift.solvers._fused import many_rounds  # Pallas takes a while to import.

            return Window(many_rounds(window.values, line, pairs), window.corner - pairs * span)

        corner = -jnp.asarray(layout.margin) if layout.is_whole else corner_for_stage(game.rounds)
        losses = sampled_loss(game, positions(game, corner, shape, game.rounds))
        defined = jnp.isfinite(losses)
        losses = jnp.where(defined, losses, 0)
        core = tuple(int(size) for size in np.minimum(6 * layout.unit + 1, shape))
        central = moved(Window(losses, corner), layout.corner(game.rounds * standstill, game.rounds, core), core)
        baseline = Baseline(losses, central.values)
        windows = march(
            play_pair,
            Window(baseline.remove(losses), corner + jnp.zeros_like(standstill, int)),
            self.kept_pairs,
            recentre,
            play_fused if self.fused and line is not None else None,
        )
        room = layout.band - jax.lax.stop_gradient(_wander(game))
        return LatticeField(
            game, windows, baseline, survey, room, defined.all(), layout, self.kept_rounds, self.kept_pairs, self.region
        )
