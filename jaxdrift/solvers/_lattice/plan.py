"""The recursion for one size of window."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._core.plan import Cost, Plan
from jaxdrift._core.problem import LatticeProblem, Request
from jaxdrift._core.reach import Reach, finite_loss
from jaxdrift._core.rounding import Baseline, Range, Rounding, is_finite, measure_baseline
from jaxdrift._core.rounds_potential import Cell, from_start, losses_at, round_with
from jaxdrift._numerics.arrays import Count, EitherArray, Point, Scalar, real
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.tables import reduce_together
from jaxdrift.solvers._lattice.backward import play_back
from jaxdrift.solvers._lattice.potential import LatticePotential
from jaxdrift.solvers._lattice.terms import RoundTables, round_back
from jaxdrift.solvers._lattice.window import (
    Layout,
    Window,
    cells_per_deviation,
    displacements,
    for_tail,
    measure_lattice_reach,
    tail_deviations,
    underflow_deviations,
)


class Geometry(NamedTuple):
    """`velocity` is how many cells the sheep's mean moves in a round with no drift. `tail` is from
    `tail_deviations`."""

    reach: Reach
    velocity: Point
    tail: Scalar


@dataclasses.dataclass(frozen=True)
class RecursionPlan(Plan):
    """The plan of `Recursion` on a lattice.

    Attributes:
        may_narrow: Whether the user chose no band, so that a kernel may.
        pages: The tables of a game with further terms.
    """

    request: Request
    cost: Cost
    layout: Layout
    may_narrow: bool
    pages: RoundTables | None

    @property
    def settings(self) -> dict[str, Any]:
        return {"band": self.layout.band}

    def measure(self, problem: LatticeProblem) -> tuple[Geometry, Iterable[Check]]:
        reach = measure_lattice_reach(problem)
        checks = [finite_loss(reach.defined)]
        if not self.layout.is_whole:
            checks.append(self.layout.band_check(reach, problem.deadline))
        tail = tail_deviations(problem, reach, self.layout.region)
        return Geometry(reach, problem.noise.frame.zero_step, tail), checks

    def run(self, problem: LatticeProblem, measured: Geometry) -> tuple[LatticePotential, Iterable[Check]]:
        layout, rounds = self.layout, problem.deadline
        corner = layout.corner(measured.velocity, rounds)
        moves = displacements(problem, corner, layout.shape, rounds)
        losses = losses_at(problem, moves)
        matters, central = self._masks(problem, measured, corner)
        losses = jnp.where(matters, losses, 0)
        baseline, loss_range, central_range = measure_baseline(losses, central)
        baseline = baseline.for_game(problem)
        if problem.dimension > 1 and problem.stays_in_range:
            # A norm squares the weights, which underflow long before the potential does.
            baseline = baseline.magnified(loss_range, measured.tail > underflow_deviations() / 2)

        windows = self._play_back(problem, measured, baseline, Window(baseline.remove(losses), corner))
        solved = LatticePotential(problem, self.request, windows, baseline, measured.reach, measured.velocity, layout)

        checks = [finite_loss(is_finite(loss_range))]
        if self.pages is not None:
            checks += self.pages.checks(problem, measured.velocity)
        if not layout.is_whole:
            checks.append(self._tail_check(measured, rounds, solved.value(), loss_range))
        if problem.near_start(problem.loss)[1] is None:
            checks.append(_position_rounding(problem, moves, central_range).check())
        return solved, checks

    def _tail_check(self, measured: Geometry, rounds: Count, value: Scalar, loss_range: Range) -> Check:
        """A band that is too narrow for the tail that the value might have been does no harm if the value is larger."""
        size = loss_range[1] - loss_range[0] if measured.reach.scale is None else measured.reach.scale
        share = jax.lax.stop_gradient(abs(value) / jnp.maximum(size, jnp.finfo(size.dtype).tiny))
        # The deviations beyond which a Gaussian tail is about that share.
        found = jnp.sqrt(-2 * jnp.log(jnp.minimum(share, 1)))
        passed = self.layout.band_check(for_tail(measured.reach, jnp.minimum(found, measured.tail)), rounds).passed
        # The value that was found may be far too large, so the advice goes by the tail.
        return self.layout.band_check(for_tail(measured.reach, measured.tail), rounds)._replace(passed=passed)

    def _play_back(self, problem: LatticeProblem, measured: Geometry, baseline: Baseline, final: Window) -> Window:
        ends, deltas = problem.scheduled_delta.last_rounds_first(problem.deadline)
        # The windows are counted from the last round. A query about round t starts from round t + 1.
        keep = self.layout.rounds - 1 - problem.kept.early(self.layout.rounds)[::-1].astype(int)
        rest = ends, self._cones(problem, measured), keep, self.cost.target
        if self.pages is not None and self.cost.target is not None:
            chains = jax.vmap(functools.partial(self.pages.chain, problem, baseline, measured.velocity))(deltas)
            return play_back(self.layout, final, chains, *rest)
        rules = jax.vmap(lambda delta: round_with(problem, delta).simplified())(deltas)
        if self.pages is None:
            return play_back(self.layout, final, rules, *rest, is_shortened=problem.last_round is not None)
        return play_back(self.layout, final, rules, *rest, functools.partial(round_back, problem, baseline))

    def _masks(self, problem: LatticeProblem, measured: Geometry, corner: Cell) -> tuple[Bool[Array, "*block"], ...]:
        """The final cells that the answers depend on, and those within three deviations of where sheep drift."""
        layout, rounds, velocity = self.layout, problem.deadline, measured.velocity
        last = rounds * layout.lattice.span + layout.margin
        reach = (3 + measured.reach.drift) * cells_per_deviation(problem) + 0.5
        matters = central = jnp.ones(layout.shape, bool)
        for axis in range(len(corner)):
            cells = corner[axis] + jax.lax.broadcasted_iota(corner.dtype, layout.shape, axis)
            matters &= cells <= last[axis]
            central &= abs(real(cells) - real(rounds) * velocity[axis]) <= reach[axis]
        return matters, matters & central

    def _cones(self, problem: LatticeProblem, measured: Geometry) -> Float[Array, "d 4"]:
        """The cells that a kernel works on, as `LoopBounds` describes them."""
        layout, reach = self.layout, for_tail(measured.reach, measured.tail)
        half_width = layout.half_width(layout.band, layout.unit)
        spread: EitherArray = np.full(len(layout.unit), np.inf)
        # If only the start is asked about, early rounds matter only as far out as its sheep have got by then.
        if problem.kept.is_start_only and not layout.is_whole:
            spread = reach.furthest() * (layout.lattice.span / 2)
            if self.may_narrow:
                unit = cells_per_deviation(problem)
                half_width = jnp.minimum(
                    half_width, layout.half_width(reach.half_width(real(layout.margin) / unit), unit)
                )
            else:
                spread = jnp.maximum(spread, layout.band * layout.lattice.span / 2)
        return jnp.stack([measured.velocity, layout.margin.astype(float), half_width, spread], 1)


def _position_rounding(problem: LatticeProblem, moves: Float[Array, "*block d"], central: Range) -> Rounding:
    """Whole steps from a whole start are exact, however far away, so this measures how the positions did round."""
    problem, moves = jax.lax.stop_gradient((problem, moves))
    held = jax.lax.optimization_barrier(from_start(problem, moves)) - from_start(problem, jnp.zeros_like(moves))
    (cells,) = reduce_together(("max", abs(dot(held - moves, problem.noise.frame.inverse_basis.T))))
    return Rounding.of(cells / cells_per_deviation(problem).min(), central)
