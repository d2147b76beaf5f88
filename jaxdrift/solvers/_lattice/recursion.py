"""The exact recursion, on a band of the lattice."""

import functools
import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch, Bound, Cost, Plan
from jaxdrift._core.problem import LatticeProblem, Problem, Request
from jaxdrift._core.reach import ROUNDING_DEVIATIONS
from jaxdrift._core.rounding import WARNED_ERROR, after_rounds, check_rounds
from jaxdrift._core.solver import Scheme
from jaxdrift._native.backends import Backend, as_backend
from jaxdrift._numerics.arrays import all_known, float_type, known, real
from jaxdrift._numerics.checks import Status, as_size
from jaxdrift._numerics.modules import changed
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.solvers._lattice.cases import round_target
from jaxdrift.solvers._lattice.plan import RecursionPlan
from jaxdrift.solvers._lattice.terms import RoundTables, cycle_of
from jaxdrift.solvers._lattice.window import (
    Layout,
    for_tail,
    measure_lattice_reach,
    rounded_up,
    tail_deviations,
    underflow_deviations,
)
from jaxdrift.solvers._symmetric.plans import plan_rounds

# Below this many cell updates, a narrower band saves less time than compiling for it would cost.
_CHEAP = 2**27
# Sampling the loss on a window of this many cells takes a small part of the time to compile for a smaller one.
_SMALL_WINDOW = 2**18
_FEWEST_SHARED_ROUNDS = 256
_REMEDY = "use fewer rounds or times, or a smaller region"


class Recursion(Scheme):
    """Recursion (2) on the lattice of a `DiscreteGame`, exact to rounding. For a normal set it is (5). For the
    rounds of one of `games`, it keeps a state for each sorted list of scores, and only `memory_limit` applies.

    `band` is the half-width of the lattice that is kept, in standard deviations of the final position; `inf` keeps it
    all. By default it follows from the game where its values are known, and covers a total drift δT of 8 standard
    deviations where they are traced. Small values keep eight digits. A game that outgrows its band fails.
    `memory_limit` is in GB.

    `backend` is "auto", "native" or "jax". There are kernels for d + 1 steps in d = 1 and 2, in the plane with the
    norms 1, 2 and ∞.
    """

    band: float | None = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)
    backend: Backend = eqx.field(static=True, default="auto")
    solves: ClassVar = DiscreteGame
    _takes_scores: ClassVar = True
    _is_exact: ClassVar = True

    def __init__(
        self,
        band: float | None = None,
        *,
        memory_limit: float = DEFAULT_MEMORY_LIMIT,
        backend: Backend = "auto",
    ):
        self.backend = as_backend(backend)
        self.band = None if band is None else as_size(band, "band", infinite=True)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        if problem.is_symmetric:
            return plan_rounds(problem, request, self.backend, self.memory_limit)
        bands = [self.band] if self.band is not None else self._bands(problem, request, batch)
        plans = [self._with_band(problem, request, batch, band) for band in bands]
        # Games that need a wider band than there is memory for fail, and leave the rest to be solved.
        plan = next((plan for plan in plans if plan.cost.gigabytes <= self.memory_limit), plans[-1])
        plan.cost.check(_REMEDY)
        check_rounds(problem.noise.rounds)
        return plan

    def _bands(self, problem: LatticeProblem, request: Request, batch: Batch) -> list[float]:
        """The bands that the games need, from the widest."""

        def is_cheap(plan: RecursionPlan) -> bool:
            updates = plan.cost.updates * batch.size
            return updates <= _CHEAP and plan.cost.gigabytes <= self.memory_limit

        with_band = functools.partial(self._with_band, problem, request, batch)
        # Later rounds are asked about wherever sheep are, which can be a band's width from the start.
        later, region = not problem.kept.is_start_only, _region_on_lattice(problem, request.region)
        traced = with_band(region + _traced_band(problem) * (2 if later else 1))
        if (later or traced.layout.is_whole) and is_cheap(with_band(math.inf)):
            return [math.inf]
        narrowest = region + ROUNDING_DEVIATIONS / 2
        with_band(narrowest).cost.check_work(_REMEDY)
        measured = batch.measure(Bound(_needed_bands, (region, later)))
        if measured is None:
            # A kernel works on just the cells that a game needs, so on a line there can be room for any tail.
            wide = with_band(max(traced.layout.band, region + underflow_deviations() + 2))
            has_room = problem.dimension == 1 and not later and wide.cost.target and wide.cost.target.reversible
            return [(wide if has_room else traced).layout.band]
        needed = np.unique(np.ceil(8 * measured) / 8)
        if needed[-1] <= traced.layout.band and is_cheap(traced):
            return [traced.layout.band]
        return [rounded_up(band) for band in needed[::-1] if band > 0] or [narrowest]

    def _with_band(self, problem: LatticeProblem, request: Request, batch: Batch, band: float) -> RecursionPlan:
        layout = Layout(problem.noise.lattice, problem.noise.rounds, band, _region_on_lattice(problem, request.region))
        pages = RoundTables(layout, None if batch.varies_noise else cycle_of(problem)) if problem.terms else None
        # A page for every round takes as long to fill as JAX takes to play it, and much memory in a batch.
        target = (
            round_target(problem, self.backend) if pages is None or pages.cycle or self.backend == "native" else None
        )
        lattice = layout.lattice
        snapshots = layout.rounds if problem.kept.is_all else 2 * len(problem.kept.listed(layout.rounds))
        arrays: float = 3 + lattice.dimension + snapshots
        arrays += 0 if lattice.is_simplex else 2 * len(lattice.offsets)
        cells = math.prod(layout.shape)
        if pages is not None and target is not None:
            arrays += 2 * pages.size(problem) / cells
        cost = Cost.of_loop(cells, layout.rounds, arrays, 1, self.memory_limit, target)
        cost = cost._replace(rounding=after_rounds(layout.rounds))
        return RecursionPlan(request, cost, layout, self.band is None, pages)

    def _with_spare_rounds(self, problem: Problem) -> Problem:
        """One known game as a shortened one of a standard length, so that another length seldom compiles."""
        if problem.is_symmetric or problem.rounds is None or problem.last_round is not None or self.band is not None:
            return problem
        rounds = max(_FEWEST_SHARED_ROUNDS, 4 ** math.ceil(math.log(problem.rounds, 4)))
        noise, last_round = changed(problem.noise, rounds=rounds), np.array(problem.rounds, float_type())
        longer = changed(problem, noise=noise, rounds=rounds, last_round=last_round)
        is_cheap = all_known(problem) is not None and after_rounds(rounds) < WARNED_ERROR
        return longer if is_cheap and self._serves_fewer_rounds(longer) else problem

    def _serves_fewer_rounds(self, problem: LatticeProblem) -> bool:
        """Whether shorter games can use this game's plan at little cost, as `ShortenedGame`s."""
        cost = self._with_band(problem, Request(), Batch.of(problem), self.band or _traced_band(problem)).cost
        # JAX would take as long over a short game as over the longest.
        return cost.target is not None and cost.target.reversible and not problem.terms and cost.cells <= _SMALL_WINDOW


def _traced_band(problem: LatticeProblem) -> float:
    """Room for δ = 8 with regular unit steps, and for a loss that grows like exp(3s).

    A drift of unit 2-norm moves a lattice coordinate by up to 2d/(d + 1) of its deviations.
    """
    d = problem.dimension
    return ROUNDING_DEVIATIONS + 8 * problem.norm.longest_drift(d) * 2 * d / (d + 1) + 4.5


def _region_on_lattice(problem: LatticeProblem, region: float) -> float:
    """The half-width along the lattice's axes that holds a box of this half-width along the axes of space."""
    if problem.dimension == 1 or region == 0:
        return region
    steps = known(problem.noise.steps)
    if steps is None or not np.isfinite(steps).all():
        return region * 2 * math.sqrt(problem.dimension)
    # No mean-zero step between these bounds has a larger variance.
    deviations = np.sqrt(abs(steps.min(0) * steps.max(0)))
    cells = abs(np.linalg.pinv((problem.noise.lattice.fit[1:] @ steps).T)) @ deviations
    return rounded_up(region * (cells * 2 / problem.noise.lattice.span).max())


def _needed_bands(asked: tuple[float, bool], problem: LatticeProblem) -> Float[Array, " 2"]:
    """The narrowest band that solves a game to rounding, and the narrowest that keeps the digits of any tail too.

    `asked` is the region, and whether later rounds are. Both bands are 0 for a game that fails whatever the band.
    """
    (region, later), reach = asked, measure_lattice_reach(problem)
    band = reach.half_width(region + (reach.drift + ROUNDING_DEVIATIONS if later else 0)).max()
    wider = for_tail(reach, tail_deviations(problem, reach, region)).half_width(region).max()
    band = jnp.stack([band, jnp.maximum(band, wider)]) * (real(problem.deadline) / problem.noise.rounds) ** 0.5
    return jnp.where((problem.status == Status.OK) & ~jnp.isnan(band), band, 0)
