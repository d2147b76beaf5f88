"""The recursion for one size of window."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._core.plan import LoopPlan
from jaxdrift._core.reach import Reach, finite_loss
from jaxdrift._core.rounding import Baseline, Range, Rounding, after_rounds, measure_baseline
from jaxdrift._core.rounds_potential import Cell
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import EitherArray, Point, Scalar, real
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.tables import reduce_together
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.solvers._lattice.backward import play_back
from jaxdrift.solvers._lattice.potential import LatticeField
from jaxdrift.solvers._lattice.terms import Pages, chain_back, round_back
from jaxdrift.solvers._lattice.window import (
    Layout,
    Window,
    cells_per_deviation,
    displacements,
    for_tail,
    from_start,
    measure_lattice_reach,
    tail_deviations,
    underflow_deviations,
)


class Survey(NamedTuple):
    """`velocity` is how many cells the sheep's mean moves in a round with no drift. `tail` is as in tails.py."""

    reach: Reach
    velocity: Point
    tail: Scalar


@dataclasses.dataclass(frozen=True)
class RecursionPlan(LoopPlan[DiscreteGame, Survey]):
    """`kept_rounds` is None for all of them. `may_narrow` says that the user chose no band, so a kernel may.

    A game with further terms has `pages`, and `tables` of them for a kernel."""

    layout: Layout
    kept_rounds: tuple[int, ...] | None
    region: float
    may_narrow: bool
    target: Target | None
    memory_limit: float
    pages: Pages | None = None
    tables: int = 0

    @property
    def keep(self) -> np.ndarray:
        """After how many rounds, from the last, to keep the window. A query about round t starts from round t + 1."""
        rounds = self.layout.rounds
        if self.kept_rounds is None:
            return np.arange(rounds)
        return np.array([rounds - 1 - played for played in reversed(self.kept_rounds) if played < rounds])

    @property
    def cells(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def time_steps(self) -> int:
        return self.layout.rounds

    @property
    def arrays(self) -> float:
        kept = self.layout.rounds if self.kept_rounds is None else 2 * len(self.kept_rounds)
        lattice = self.layout.lattice
        tables = (
            0 if self.pages is None else 2 * self.tables * self.pages.count * math.prod(self.pages.shape) / self.cells
        )
        return 3 + lattice.dimension + kept + tables + (0 if lattice.is_simplex else 2 * len(lattice.offsets))

    @property
    def relative_rounding(self) -> float:
        return after_rounds(self.time_steps)

    def survey(self, game: DiscreteGame) -> Survey:
        reach = measure_lattice_reach(game)
        return Survey(reach, game._frame.zero_step, tail_deviations(game, reach, self.layout.region))

    def checks(self, game: DiscreteGame, survey: Survey) -> Iterator[Check]:
        yield finite_loss(survey.reach.defined)
        if not self.layout.is_whole:
            yield self.layout.band_check(survey.reach, game._horizon)

    def run(self, game: DiscreteGame, survey: Survey) -> LatticeField:
        layout, rounds = self.layout, game._horizon
        corner = layout.corner(survey.velocity, rounds)
        moves = displacements(game, corner, layout.shape, rounds)
        losses = game._losses_at(moves)
        matters, central = self._masks(game, survey, corner)
        losses = jnp.where(matters, losses, 0)
        baseline, loss_range, central_range = measure_baseline(losses, central)
        baseline = baseline.for_game(game)
        if game.dimension > 1 and game.running_cost is None:
            # A norm squares the weights, which underflow long before the potential does.
            baseline = baseline.magnified(loss_range, survey.tail > underflow_deviations() / 2)

        return LatticeField(
            game=game,
            kept_rounds=self.kept_rounds,
            region=self.region,
            windows=self._play_back(game, survey, baseline, Window(baseline.remove(losses), corner)),
            baseline=baseline,
            reach=survey.reach,
            velocity=survey.velocity,
            tail=survey.tail,
            loss_range=loss_range,
            rounding=_position_rounding(game, moves, central_range),
            extremes=None if self.pages is None else self.pages.extremes(game, survey.velocity),
            layout=layout,
        )

    def _play_back(self, game: DiscreteGame, survey: Survey, baseline: Baseline, final: Window) -> Window:
        ends, deltas = game._periods
        rest = ends, self._cones(game, survey), self.keep, self.kernels
        if self.pages is not None and self.target is not None:
            chains = jax.vmap(functools.partial(self.pages.chain, game, baseline, survey.velocity))(deltas)
            return play_back(self.layout, final, chains, *rest, chain_back)
        rules = jax.vmap(lambda delta: game._round_with(delta).simplified())(deltas)
        if self.pages is None:
            return play_back(self.layout, final, rules, *rest, is_shortened=not isinstance(game._horizon, int))
        return play_back(self.layout, final, rules, *rest, functools.partial(round_back, game, baseline))

    def _masks(self, game: DiscreteGame, survey: Survey, corner: Cell) -> tuple[Bool[Array, "*block"], ...]:
        """The final cells that the answers depend on, and those within three deviations of where sheep drift."""
        layout, rounds, velocity = self.layout, game._horizon, survey.velocity
        last = rounds * layout.lattice.span + layout.margin
        reach = (3 + survey.reach.drift) * cells_per_deviation(layout.lattice, rounds) + 0.5
        matters = central = jnp.ones(layout.shape, bool)
        for axis in range(len(corner)):
            cells = corner[axis] + jax.lax.broadcasted_iota(corner.dtype, layout.shape, axis)
            matters &= cells <= last[axis]
            central &= abs(real(cells) - real(rounds) * velocity[axis]) <= reach[axis]
        return matters, matters & central

    def _cones(self, game: DiscreteGame, survey: Survey) -> Float[Array, "d 4"]:
        """The cells that a kernel works on, as `LoopBounds` describes them."""
        layout, reach = self.layout, for_tail(survey.reach, survey.tail)
        half_width = layout.half_width(layout.band, layout.unit)
        spread: EitherArray = np.full(len(layout.unit), np.inf)
        # If only the start is asked about, early rounds matter only as far out as its sheep have got by then.
        if self.kept_rounds == (0,) and not layout.is_whole:
            spread = reach.furthest() * (layout.lattice.span / 2)
            if self.may_narrow:
                unit = cells_per_deviation(layout.lattice, game._horizon)
                half_width = jnp.minimum(
                    half_width, layout.half_width(reach.half_width(real(layout.margin) / unit), unit)
                )
            else:
                spread = jnp.maximum(spread, layout.band * layout.lattice.span / 2)
        return jnp.stack([survey.velocity, layout.margin.astype(float), half_width, spread], 1)


def _position_rounding(game: DiscreteGame, moves: Float[Array, "*block d"], central: Range) -> Rounding | None:
    """Whole steps from a whole start are exact, however far away, so this measures how the positions did round."""
    game, moves = jax.lax.stop_gradient((game, moves))
    if game._near_start(game._loss)[1] is not None:
        return None
    held = jax.lax.optimization_barrier(from_start(game, moves)) - from_start(game, jnp.zeros_like(moves))
    (cells,) = reduce_together(("max", abs(dot(held - moves, game._frame.inverse_basis.T))))
    return Rounding.of(cells / cells_per_deviation(game._lattice, game._horizon).min(), central)
