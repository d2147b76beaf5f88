"""Queries on a solved discrete game."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._core.reach import Reach
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.rounds import PerStep, Round
from jaxdrift._core.rounds_potential import (
    Cell,
    RoundsPotential,
    costs_at,
    early_losses,
    from_start,
    known_round,
    losses_at,
    round_at,
    stop_chances,
    with_stopping,
)
from jaxdrift._numerics.arrays import Count, Flag, Point, Scalar, known, real, rearranged, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift._numerics.linear import beside
from jaxdrift.solvers._lattice.window import (
    Layout,
    Window,
    block_cells,
    displacements,
)


class RoundBlock(NamedTuple):
    """A round of a discrete game, on a block of cells from `corner`, for sheep to play on.

    `following` is the potential after each step, divided by `scale` and less a constant. `stops` is the chance that
    the game ends first. `covers(cells)` says whether it is exact in all of these.
    """

    corner: Int[Array, " d"]
    rule: Round
    following: Sequence[Float[Array, "*block"]]
    scale: Scalar
    stops: Float[Array, "*block"]
    covers: Callable[[Int[Array, "sheep d"]], Flag]


class LatticePotential(RoundsPotential):
    """The window one round after each kept round, from the last to the first."""

    windows: Window
    baseline: Baseline
    reach: Reach
    velocity: Point
    layout: Layout = eqx.field(static=True)

    def corner(self, played: Count) -> Cell:
        """The corner of a window around the sheep after this many rounds."""
        return self.layout.corner(self.velocity, played)

    def after(self, played: Count, corner: Cell, shape: tuple[int, ...]) -> Float[Array, "*block"]:
        """The potential after round `played` + 1, less its baseline, wherever a block of round `played` can step to."""
        rounds = self.layout.rounds
        slot = rounds - 1 - played
        if not self.problem.kept.is_all:
            slot = (self.problem.kept.early(rounds) > real(played)).sum()
        first = corner - self.windows.corner[slot]
        cells = [first[axis] + jnp.arange(size) for axis, size in enumerate(shape + self.layout.lattice.span)]
        return self.windows.values.at[(slot, *jnp.ix_(*cells))].get(mode="clip", wrap_negative_indices=False)

    def round_block(self, played: Int[Array, ""]) -> RoundBlock:
        def covers(cells: Int[Array, "sheep d"]) -> Flag:
            return jnp.ones((), bool) if self.layout.is_whole else self.answers(cells.astype(int), played).all()

        corner = self.corner(played)
        moves = displacements(self.problem, corner, self.layout.shape, played)
        rule = round_at(self.problem, played, moves)
        following = rule.following(self.after(played, corner, self.layout.shape))
        stops = stop_chances(self.problem, moves, played, self.baseline.restore(rule.value(following)))
        return RoundBlock(corner, rule, following, self.baseline.scale, stops, covers)

    def following(self, cell: Cell, played: Count) -> PerStep:
        block = self.after(played, cell, (1,) * len(cell))
        return [block[tuple(offset)] for offset in self.layout.lattice.offsets]

    def after_round(self, cell: Cell, played: Count) -> Scalar:
        return self.baseline.restore(super().after_round(cell, played))

    def weights(self, point: Point, time: Scalar) -> Point:
        return self.baseline.scale * super().weights(point, time)

    def _of_cell(self, cell: Cell, played: Count) -> Scalar:
        moves = self.moves(cell, played)
        going_on = self.after_round(cell, played) + costs_at(self.problem, moves, played)
        return with_stopping(self.problem, early_losses(self.problem, moves, played), going_on)

    def value(self) -> Scalar:
        return self._of_cell(jnp.zeros(self.problem.dimension, int), 0)

    def potential(self, point: Point, time: Scalar) -> Scalar:
        cell, played = self.locate(point, time)
        potential = self._of_cell(cell, played)
        if not self.problem.kept.has_deadline:
            return potential
        final = losses_at(self.problem, self.moves(cell, self.layout.rounds))
        return jnp.where(played == self.layout.rounds, final, potential)

    def answers(self, cells: Int[Array, "*batch d"], played: Count) -> Bool[Array, "*batch"]:
        """Whether the potential is exact in these cells."""
        layout = self.layout
        first, last = beside(-layout.margin, cells), beside(played * layout.lattice.span + layout.margin, cells)
        inside = (cells >= first) & (cells <= last)
        if not layout.is_whole:
            distance = abs(real(cells) - beside(real(played) * self.velocity, cells)) / beside(layout.unit, cells)
            inside &= jnp.vectorize(self.reach.half_width, signature="(d)->(d)")(distance) <= layout.band
        return inside.all(-1)

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        yield from super().query_checks(point, time, move=move)
        cell, played = self.locate(point, time)
        yield Check(
            self.answers(cell, played) | (played == self.layout.rounds),
            lambda: (
                f"s = {show(point.squeeze())} is outside the part of the lattice that was solved; "
                "pass a larger region to solve" + ("" if self.layout.is_whole else ", or a larger band to Recursion")
            ),
        )

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        played = known_round(self.problem, time)
        nodes, exact = _block(self, played)
        # Cells outside the region, or so near a band's edge that they feel it, are left out where that is known.
        # Where it is traced they are NaN.
        mask = known(exact)
        if mask is not None and mask.any():
            kept = tuple(slice(cells.min(), cells.max() + 1) for cells in mask.nonzero())
        else:
            kept = tuple(map(slice, self.layout.exact_shape(played)))
        return rearranged(lambda nodes: nodes[kept], nodes)


@jit_with_functions
def _block(solved: LatticePotential, played: Count) -> tuple[Float[Array, "*block d"], Bool[Array, "*block"]]:
    """The points of the window after this many rounds, and whether the potential is exact at each."""
    cells = block_cells(solved.corner(played), solved.layout.shape)
    moves = solved.problem.noise.frame.displacement(cells, played)
    return from_start(solved.problem, moves), solved.answers(cells, played)
