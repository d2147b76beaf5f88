"""The exact recursion, on a band of the lattice."""

import dataclasses
import math
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch, DensityPlan, Plan
from jaxdrift._core.potential import Request
from jaxdrift._core.reach import ROUNDING_DEVIATIONS
from jaxdrift._core.rounding import warn_of_rounds
from jaxdrift._core.solver import Scheme
from jaxdrift._native.backends import Backend, as_backend, choose_target
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import known, real
from jaxdrift._numerics.checks import Status, as_size, first_failure
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._schedule import switches
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.solvers._lattice.cases import case_of
from jaxdrift.solvers._lattice.density import lattice_flow
from jaxdrift.solvers._lattice.plan import RecursionPlan
from jaxdrift.solvers._lattice.terms import Pages, cycle_of
from jaxdrift.solvers._lattice.window import (
    Layout,
    for_tail,
    measure_lattice_reach,
    rounded_up,
    tail_deviations,
    underflow_deviations,
)
from jaxdrift.solvers._sampled.control import Times
from jaxdrift.solvers._symmetric.planning import plan_rounds

# Below this many cell updates, a narrower band saves less time than compiling for it would cost.
_CHEAP = 2**27
# Sampling the loss on a window of this many cells takes a small part of the time to compile for a smaller one.
_SMALL_WINDOW = 2**18
_REMEDY = "use fewer rounds or times, or a smaller region"


class Recursion(Scheme):
    """Recursion (2) on the lattice of a `DiscreteGame`, exact to rounding. For a normal set it is (5). For the
    rounds of one of `games`, it keeps a state for each sorted list of scores, and only `memory_limit` applies.

    `band` is the half-width of the lattice that is kept, in standard deviations of the final position; `inf` keeps it
    all. By default it follows from the game where its values are known, and covers a total drift δT of 8 standard
    deviations where they are traced. Small values keep eight digits. A game that outgrows its band fails.
    `memory_limit` is in GB.

    `backend` is "auto", "native" or "jax". There are kernels for d + 1 steps in d = 1 and 2, in the plane with the
    norms 1, 2 and ∞. `fused` has no effect.
    """

    band: float | None = eqx.field(static=True)
    fused: bool = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)
    backend: Backend = eqx.field(static=True, default="auto")
    solves: ClassVar = DiscreteGame
    _is_exact: ClassVar = True

    def __init__(
        self,
        band: float | None = None,
        *,
        fused: bool = False,
        memory_limit: float = DEFAULT_MEMORY_LIMIT,
        backend: Backend = "auto",
    ):
        self.fused, self.backend = bool(fused), as_backend(backend)
        self.band = None if band is None else as_size(band, "band", infinite=True)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    def _is_for(self, game: AbstractGame) -> bool:
        return not game._is_limit

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        if isinstance(game, SymmetricGame):
            return plan_rounds(game, request, self.memory_limit, self.backend)
        assert isinstance(game, DiscreteGame)
        bands = [self.band] if self.band is not None else self._bands(game, request, batch)
        plans = [self._with_band(game, request, batch, band) for band in bands]
        # Games that need a wider band than there is memory for fail, and leave the rest to be solved.
        plan = next((plan for plan in plans if plan.gigabytes <= self.memory_limit), plans[-1])
        plan.check_size(game, _REMEDY)
        warn_of_rounds(game.rounds)
        return plan

    def _bands(self, game: DiscreteGame, request: Request, batch: Batch) -> list[float]:
        """The bands that the games need, from the widest."""

        def is_cheap(plan: RecursionPlan) -> bool:
            updates = plan.updates(game) * batch.size
            return updates <= _CHEAP and plan.gigabytes <= self.memory_limit

        # Later rounds are asked about wherever sheep are, which can be a band's width from the start.
        later, region = request.times != (0,), _region_on_lattice(game, request.region)
        traced = self._with_band(game, request, batch, region + _traced_band(game) * (2 if later else 1))
        if (later or traced.layout.is_whole) and is_cheap(self._with_band(game, request, batch, math.inf)):
            return [math.inf]
        narrowest = region + ROUNDING_DEVIATIONS / 2
        self._with_band(game, request, batch, narrowest).check_work(game, _REMEDY)
        if (measured := batch.measure(_NeededBand(region, later))) is None:
            # A kernel works on just the cells that a game needs, so on a line there can be room for any tail.
            wide = self._with_band(game, request, batch, max(traced.layout.band, region + underflow_deviations() + 2))
            has_room = game.dimension == 1 and wide.target and not later and wide.is_reversible
            return [(wide if has_room else traced).layout.band]
        needed = np.unique(np.ceil(8 * measured) / 8)
        if needed[-1] <= traced.layout.band and is_cheap(traced):
            return [traced.layout.band]
        return [rounded_up(band) for band in needed[::-1] if band > 0] or [narrowest]

    def _with_band(self, game: DiscreteGame, request: Request, batch: Batch, band: float) -> RecursionPlan:
        layout = Layout(game._lattice, game.rounds, band, _region_on_lattice(game, request.region))
        rounds = None if request.times == "all" else tuple(map(int, request.times))
        pages = Pages(layout, None if batch.varies_noise else cycle_of(game)) if game._terms else None
        # A page for every round takes as long to fill as JAX takes to play it, and much memory in a batch.
        target = self._target(game) if pages is None or pages.cycle or self.backend == "native" else None
        tables = 0 if pages is None or target is None else pages.tables(game) * (2 * switches(game.delta) + 1)
        return RecursionPlan(
            layout, rounds, request.region, self.band is None, target, self.memory_limit, pages, tables
        )

    def _target(self, game: DiscreteGame) -> Target | None:
        obstacle = None
        if not game._lattice.is_simplex or game.dimension > 2:
            obstacle = f"it has {len(game.steps)} steps in d={game.dimension}, and not d + 1 steps in d = 1 or 2"
        elif game.dimension == 2 and game._norm._kernel is None:
            obstacle = f"its norm is {game.norm!r}, and not 1, 2 or inf"
        return choose_target(self.backend, obstacle, case_of, on_gpu=not game._terms)

    def _serves_fewer_rounds(self, game: DiscreteGame) -> bool:
        """Whether shorter games can use this game's plan at little cost, as `ShortenedGame`s."""
        plan = self._with_band(game, Request(), Batch.of(game), self.band or _traced_band(game))
        # JAX would take as long over a short game as over the longest.
        return plan.target is not None and not game._terms and plan.cells <= _SMALL_WINDOW and plan.is_reversible

    def _pinned(self, plan: Plan) -> Self:
        return dataclasses.replace(self, band=plan.layout.band) if isinstance(plan, RecursionPlan) else self

    def _density_plan(self, game: AbstractGame, times: Times) -> DensityPlan:
        assert isinstance(game, DiscreteGame)
        kept = tuple(range(game.rounds + 1) if times == "all" else sorted({*times, game.rounds}))
        return DensityPlan(self._plan(game, Request("all")), kept, lattice_flow)


def _traced_band(game: DiscreteGame) -> float:
    """Room for δ = 8 with regular unit steps, and for a loss that grows like exp(3s).

    A drift of unit 2-norm moves a lattice coordinate by up to 2d/(d + 1) of its deviations.
    """
    d = game.dimension
    return ROUNDING_DEVIATIONS + 8 * game._norm._longest_drift(d) * 2 * d / (d + 1) + 4.5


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


@dataclasses.dataclass(frozen=True)
class _NeededBand:
    """The narrowest band that solves a game to rounding, and the narrowest that keeps the digits of any tail too; 0 for
    a game that fails whatever the band."""

    region: float
    later: bool

    def __call__(self, game: DiscreteGame) -> Float[Array, " 2"]:
        reach = measure_lattice_reach(game)
        band = reach.half_width(self.region + (reach.drift + ROUNDING_DEVIATIONS if self.later else 0)).max()
        wider = for_tail(reach, tail_deviations(game, reach, self.region)).half_width(self.region).max()
        band = jnp.stack([band, jnp.maximum(band, wider)]) * (real(game._horizon) / game.rounds) ** 0.5
        return jnp.where((first_failure(game._checks()) == Status.OK) & ~jnp.isnan(band), band, 0)
