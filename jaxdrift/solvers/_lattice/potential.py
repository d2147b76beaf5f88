"""Queries on a solved discrete game."""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._core.potential import RoundBlock
from jaxdrift._core.reach import Reach, finite_loss
from jaxdrift._core.rounding import Baseline, Range, Rounding, is_finite
from jaxdrift._core.rounds_potential import Cell, DiscreteField
from jaxdrift._numerics.arrays import Count, Point, Scalar, known, real, rearranged, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import beside
from jaxdrift.games._rounds import PerStep
from jaxdrift.solvers._lattice.terms import Extremes
from jaxdrift.solvers._lattice.window import (
    Layout,
    Window,
    block_cells,
    deviations_of,
    displacements,
    for_tail,
    from_start,
)


class LatticeField(DiscreteField):
    """The window one round after each kept round, from the last to the first."""

    windows: Window
    baseline: Baseline
    reach: Reach
    velocity: Point
    tail: Scalar
    loss_range: Range
    rounding: Rounding | None
    extremes: Extremes | None
    layout: Layout = eqx.field(static=True)

    def checks(self) -> Iterator[Check]:
        yield finite_loss(is_finite(self.loss_range))
        if self.extremes is not None:
            yield from self.extremes.checks(self.game)
        if not self.layout.is_whole:
            yield self._tail_check()
        if self.rounding is not None:
            yield self.rounding.check()

    def _tail_check(self) -> Check:
        """A band that is too narrow for the tail that the value might have been does no harm if the value is larger."""
        field = jax.lax.stop_gradient(self)
        size = field.loss_range[1] - field.loss_range[0] if field.reach.scale is None else field.reach.scale
        found = deviations_of(abs(field.value()) / jnp.maximum(size, jnp.finfo(size.dtype).tiny))
        kept = self.layout.band_check(for_tail(field.reach, jnp.minimum(found, field.tail)), self.game._horizon)
        # The value that was found may be far too large, so the advice goes by the tail.
        return self.layout.band_check(for_tail(field.reach, field.tail), self.game._horizon)._replace(
            passed=kept.passed
        )

    def corner(self, played: Count) -> Cell:
        """The corner of a window around the sheep after this many rounds."""
        return self.layout.corner(self.velocity, played)

    def after(self, played: Count, corner: Cell, shape: tuple[int, ...]) -> Float[Array, "*block"]:
        """The potential after round `played` + 1, less its baseline, wherever a block of round `played` can step to."""
        rounds = self.game.rounds
        later = None if self.kept_rounds is None else [kept for kept in self.kept_rounds[1:] if kept < rounds]
        slot = rounds - 1 - played if later is None else (np.array(later, int) > played).sum()
        first = corner - self.windows.corner[slot]
        cells = [first[axis] + jnp.arange(size) for axis, size in enumerate(shape + self.layout.lattice.span)]
        return self.windows.values.at[(slot, *jnp.ix_(*cells))].get(mode="clip", wrap_negative_indices=False)

    def round_block(self, played: Int[Array, ""]) -> RoundBlock:
        def covers(cells: Int[Array, "sheep d"]) -> Bool[Array, ""]:
            return jnp.ones((), bool) if self.layout.is_whole else self.answers(cells.astype(int), played).all()

        corner = self.corner(played)
        moves = displacements(self.game, corner, self.layout.shape, played)
        rule = self.game._round(played, moves)
        following = rule.following(self.after(played, corner, self.layout.shape))
        stops = self.game._stops(moves, played, self.baseline.restore(rule.value(following)))
        return RoundBlock(corner, rule, following, self.baseline.scale, stops, covers)

    def following(self, cell: Cell, played: Count) -> PerStep:
        block = self.after(played, cell, (1,) * len(cell))
        return [block[tuple(offset)] for offset in self.layout.lattice.offsets]

    @property
    def scale(self) -> Scalar:
        return self.baseline.scale

    def after_round(self, cell: Cell, played: Count) -> Scalar:
        return self.baseline.restore(super().after_round(cell, played))

    def _of_cell(self, cell: Cell, played: Count) -> Scalar:
        return self.game._before_round(
            self.game._frame.displacement(cell, played), played, self.after_round(cell, played)
        )

    def value(self) -> Scalar:
        return self._of_cell(jnp.zeros(self.game.dimension, int), 0)

    def potential(self, point: Point, time: Scalar) -> Scalar:
        cell, played = self.locate(point, time)
        potential = self._of_cell(cell, played)
        if self.kept_times()[-1] < self.game.rounds:
            return potential
        final = self.game._losses_at(displacements(self.game, cell, (1,) * len(cell), self.game.rounds))
        return jnp.where(played == self.game.rounds, final.reshape(()), potential)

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
            self.answers(cell, played) | (played == self.game.rounds),
            lambda: (
                f"s = {show(point.squeeze())} is outside the part of the lattice that was solved; "
                "pass a larger region to solve" + ("" if self.layout.is_whole else ", or a larger band to Recursion")
            ),
        )

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        played = self.known_round(time)
        nodes, exact = _block(self, played)
        # Cells outside the region, or so near a band's edge that they feel it, are left out where that is known.
        # Where it is traced they are NaN.
        if (mask := known(exact)) is not None and mask.any():
            kept = tuple(slice(cells.min(), cells.max() + 1) for cells in mask.nonzero())
        else:
            kept = tuple(map(slice, self.layout.exact_shape(played)))
        return rearranged(lambda nodes: nodes[kept], nodes)


@jax.jit
def _block(field: LatticeField, played: Count) -> tuple[Float[Array, "*block d"], Bool[Array, "*block"]]:
    corner, shape = field.corner(played), field.layout.shape
    exact = field.answers(block_cells(corner, shape), played)
    return from_start(field.game, displacements(field.game, corner, shape, played)), exact
