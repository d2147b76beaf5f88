"""A round's cost, its stopping and its varying δ, on a block of the lattice.

The loop in JAX works them out as it goes. A kernel reads them from tables, with a page for each round. Where the
lattice comes back to the same points after a few rounds, and nothing depends on time, those few pages serve in turn.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LatticeProblem
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.rounds import LineRound, Round, VaryingRound
from jaxdrift._core.rounds_potential import Cell, costs_at, early_losses, round_at, round_with, term_at
from jaxdrift._core.stopping import Obstacle, Payments
from jaxdrift._native.chain import Chain, Stage
from jaxdrift._numerics.arrays import Count, Point, Scalar, epsilon, known, peek, real
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import beside, dot
from jaxdrift._numerics.tables import reduce_together
from jaxdrift.games._discrete import drift_checks
from jaxdrift.solvers._lattice.window import Layout, block_cells, displacements
from jaxdrift.steps._lattice import Frame

_LONGEST_CYCLE = 12
# A kernel's cells can lie this far outside the window.
_SPARE_CELLS = 2


def cycle_of(problem: LatticeProblem) -> int | None:
    """After how many rounds the terms repeat, if they are known to."""
    if (steps := known(problem.noise.steps)) is None or problem.varies_in("t"):
        return None
    with np.errstate(all="ignore"):
        moves = np.arange(1, _LONGEST_CYCLE + 1)[:, None] * Frame(problem.noise.lattice, peek(steps)).zero_step[None]
        is_whole = (abs(moves - moves.round()) <= 64 * epsilon()).all(1)
    return int(is_whole.argmax()) + 1 if is_whole.any() else None


def payments(
    problem: LatticeProblem, baseline: Baseline, moves: Float[Array, "*block d"], played: Count
) -> list[Stage]:
    """What comes before the round. Anything that is not finite fails the game if sheep get there."""
    stages: list[Stage] = []
    if problem.running_cost is not None or problem.rate is not None:
        costs = jnp.broadcast_to(costs_at(problem, moves, played), moves.shape[:-1])
        survival = jnp.ones(()) if problem.rate is None else 1 - problem.rate
        paid = survival * jnp.where(jnp.isfinite(costs), costs, 0)
        if problem.rate is not None:
            paid += problem.rate * baseline.remove(early_losses(problem, moves, played))
        stages.append(Payments(survival, paid))
    if problem.adversary_stops:
        stages.append(Obstacle(baseline.remove(early_losses(problem, moves, played))))
    return stages


def round_back(
    problem: LatticeProblem, baseline: Baseline, rule: Round | LineRound, later: Array, corner: Cell, played: Count
) -> Float[Array, "*block"]:
    """`rule.back` with the game's terms, for the block of round `played` that begins at `corner`."""
    moves = displacements(problem, corner, tuple(later.shape - problem.noise.lattice.span), played)
    earlier = (round_at(problem, played, moves).simplified() if problem.delta.is_function else rule).back(later)
    for stage in payments(problem, baseline, moves, played):
        earlier = stage.after(later, earlier)
    return earlier


@dataclasses.dataclass(frozen=True)
class RoundTables:
    """The terms' tables, which have a page for each round of a `cycle`, or else for each round of the game."""

    layout: Layout
    cycle: int | None

    @property
    def count(self) -> int:
        return min(self.cycle or self.layout.rounds, self.layout.rounds)

    @property
    def shape(self) -> tuple[int, ...]:
        """In early rounds a window is pushed off the centre of the sheep, by up to half its width."""
        return tuple((1 + (self.count < self.layout.rounds)) * size + 2 * _SPARE_CELLS for size in self.layout.shape)

    def size(self, problem: LatticeProblem) -> int:
        """How many numbers the tables hold in all."""
        pays = problem.running_cost is not None or problem.rate is not None
        tables, periods = pays + problem.adversary_stops + problem.delta.is_function, 2 * problem.delta.switches + 1
        return tables * periods * self.count * math.prod(self.shape)

    def _corner(self, velocity: Point, played: Count) -> Cell:
        if self.count == self.layout.rounds:
            return self.layout.corner(velocity, played) - _SPARE_CELLS
        return jnp.floor(real(played) * velocity + 0.01).astype(int) - np.array(self.shape) // 2

    def chain(
        self, problem: LatticeProblem, baseline: Baseline, velocity: Point, delta: Scalar
    ) -> Chain[Round | LineRound]:
        """For a period in which a δ that is no function has this value."""

        def page(played: Count) -> tuple[Cell, list[Stage]]:
            corner = self._corner(velocity, played)
            moves = displacements(problem, corner, self.shape, played)
            stages = payments(problem, baseline, moves, played)
            if varies:
                stages.insert(0, VaryingRound(rule.zero_step, round_at(problem, played, moves).delta))
            return corner, stages

        rule, varies = round_with(problem, delta), problem.delta.is_function
        corners, paged = jax.vmap(page)(jnp.arange(self.count))
        # All pages share a stage's scalars.
        stages = tuple(
            dataclasses.replace(stage, **{name: getattr(stage, name)[0] for name in stage.scalars}) for stage in paged
        )
        first = VaryingRound.unit(rule) if varies else rule.simplified()
        return Chain(first, stages, real(corners), jnp.round(self.count * velocity), self.shape)

    def checks(self, problem: LatticeProblem, velocity: Point) -> Iterator[Check]:
        """Whether the costs and the early losses are finite, and the steps can meet δ, wherever sheep can go."""
        problem, layout, facets = jax.lax.stop_gradient(problem), self.layout, self.layout.lattice.facets

        def of_round(played: Count) -> tuple[Array, ...]:
            cells = block_cells(layout.corner(velocity, played), layout.shape)
            moves, heights = problem.noise.frame.displacement(cells, played), dot(real(cells), facets[:, 1:].T)
            room = real(played) * facets[:, 0] + abs(facets[:, 1:]) @ layout.margin + 0.01
            reached = (heights + beside(room, heights) >= 0).all(-1)
            deltas = term_at(problem, problem.delta, moves, played) if problem.delta.is_function else 0.0
            early = 0.0 if not problem.may_stop else early_losses(problem, moves, played)
            faults = (real(reached & ~jnp.isfinite(each)) for each in (costs_at(problem, moves, played), early))
            return reduce_together(
                ("max", jnp.where(reached, -deltas, -jnp.inf)),
                ("max", jnp.where(reached, jnp.where(jnp.isnan(deltas), jnp.inf, deltas), -jnp.inf)),
                *(("max", fault) for fault in faults),
            )

        last_rounds = jnp.arange(layout.rounds - self.count, layout.rounds)
        negated, largest, bad_cost, bad_loss = (each.max() for each in jax.lax.map(of_round, last_rounds))
        yield Check(bad_cost == 0, "running_cost is NaN or infinite at a point that sheep can reach")
        yield finite_loss(bad_loss == 0)
        if problem.delta.is_function:
            is_sound = (negated <= 0) & (largest < np.inf)
            yield Check(is_sound, "delta is negative, NaN or infinite at a point that sheep can reach")
            yield from drift_checks(layout.lattice, (-negated, largest), problem.noise.frame.drift_limits(problem.norm))
