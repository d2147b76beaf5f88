"""Queries on a solved discrete game."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._calculus.blocks import beside
from jaxdrift._calculus.linear import dot
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._games.rounds import PerStep, Round
from jaxdrift._lattice.window import Cell, Layout, Window, block_cells, displacements, from_start, sampled_loss
from jaxdrift._schemes.baseline import Baseline
from jaxdrift._schemes.interface import Field, RoundBlock
from jaxdrift._schemes.reach import Reach, finite_loss
from jaxdrift._schemes.rounding import Rounding
from jaxdrift._validation.arrays import Matrix, Point, Scalar, epsilon, known, real, rearranged, show
from jaxdrift._validation.checks import Check


class LatticeField(Field):
    """The window one round after each kept round, from the last to the first. A query plays that round back itself."""

    game: DiscreteGame
    windows: Window
    baseline: Baseline
    reach: Reach
    velocity: Point
    loss_is_finite: Bool[Array, ""]
    rounding: Rounding | None
    layout: Layout = eqx.field(static=True)
    kept_rounds: tuple[int, ...] | None = eqx.field(static=True)
    region: float = eqx.field(static=True)

    def checks(self) -> Iterator[Check]:
        yield finite_loss(self.loss_is_finite)
        if self.rounding is not None:
            yield self.rounding.check()

    def kept_times(self) -> tuple[int, ...]:
        return self.kept_rounds or tuple(range(self.game.rounds + 1))

    def corner(self, played: int | Int[Array, ""]) -> Cell:
        """The corner of a window around the sheep after this many rounds."""
        return self.layout.corner(self.velocity, played)

    def after(self, played: int | Int[Array, ""], corner: Cell, shape: tuple[int, ...]) -> Float[Array, "*block"]:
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
        following = self.game._round(played).following(self.after(played, corner, self.layout.shape))
        return RoundBlock(corner, following, self.baseline.scale, covers)

    def _following(self, cell: Cell, played: int | Int[Array, ""]) -> PerStep:
        block = self.after(played, cell, (1,) * len(cell))
        return [block[tuple(offset)] for offset in self.layout.lattice.offsets]

    def _locate(self, point: Point, time: Scalar) -> tuple[Cell, Int[Array, ""]]:
        played = jnp.round(time).astype(int)
        return jnp.round(self.game._frame.cells(point - self.game._origin, played)).astype(int), played

    def nearest(self, point: Point, time: Scalar) -> Point:
        return self.game._origin + self.game._frame.displacement(*self._locate(point, time))

    def extent(self) -> Float[Array, "2 d"]:
        steps = self.game.steps
        deviations = jnp.sqrt(self.game.rounds * abs(steps.min(0) * steps.max(0)))
        return self.game._origin[None] + np.array([[-1.0], [1]]) * self.region * deviations[None]

    def value(self) -> Scalar:
        return self.baseline.restore(self.game._round(0).value(self._following(jnp.zeros(self.game.dimension, int), 0)))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        cell, played = self._locate(point, time)
        potential = self.baseline.restore(self.game._round(played).value(self._following(cell, played)))
        if self.kept_times()[-1] < self.game.rounds:
            return potential
        final = sampled_loss(self.game, displacements(self.game, cell, (1,) * len(cell), self.game.rounds))
        return jnp.where(played == self.game.rounds, final.reshape(()), potential)

    def _round_at(self, point: Point, time: Scalar) -> tuple[Round, PerStep]:
        cell, played = self._locate(point, time)
        return self.game._round(played), self._following(cell, played)

    def weights(self, point: Point, time: Scalar) -> Point:
        rule, following = self._round_at(point, time)
        return self.baseline.scale * jnp.stack(rule.weights(following))

    def drift(self, point: Point, time: Scalar) -> Point:
        rule, following = self._round_at(point, time)
        return jnp.stack(rule.drift(rule.weights(following)))

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        rule, following = self._round_at(point, time)
        return jnp.stack(rule.probabilities(following, rule.weights(following)))

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        return dot(self.game.steps.T * self.probabilities(point, time)[None], self.game.steps)

    def answers(self, cells: Int[Array, "*batch d"], played: int | Int[Array, ""]) -> Bool[Array, "*batch"]:
        """Whether the potential is exact in these cells."""
        layout = self.layout
        first, last = beside(-layout.margin, cells), beside(played * layout.lattice.span + layout.margin, cells)
        inside = (cells >= first) & (cells <= last)
        if not layout.is_whole:
            distance = abs(real(cells) - beside(real(played) * self.velocity, cells)) / beside(layout.unit, cells)
            inside &= jnp.vectorize(self.reach.half_width, signature="(d)->(d)")(distance) <= layout.band
        return inside.all(-1)

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        game, frame = self.game, self.game._frame
        cell, played = self._locate(point, time)
        kept = (played >= 0) & (played <= game.rounds)
        if self.kept_rounds is not None:
            kept = (np.array(self.kept_rounds) == played).any()
        yield Check(
            kept & (abs(time - real(played)) < 1e-6),
            lambda: (
                f"t = {show(time)} is not a kept round, which are {show(np.array(self.kept_times()))}; "
                "pass times=[...] or times='all' to solve"
            ),
        )
        if move:
            yield Check(played < game.rounds, lambda: f"no move follows the last round; t must be below {game.rounds}")
        nearest = self.nearest(point, time)
        tolerance = 1e-5 * abs(frame.basis).max() + 4 * frame.rounding(game._origin, nearest - game._origin, played)
        tolerance += 2 * epsilon() * abs(nearest).max()
        yield Check(
            (abs(point - nearest) <= tolerance).all(),
            lambda: (
                f"s = {show(point.squeeze())} is not on the lattice of round {show(played)}, where the nearest point "
                f"is {show(nearest.squeeze())}; on_grid(t) lists the points"
            ),
        )
        yield Check(
            self.answers(cell, played) | (played == game.rounds),
            lambda: (
                f"s = {show(point.squeeze())} is outside the part of the lattice that was solved; "
                "pass a larger region to solve" + ("" if self.layout.is_whole else ", or a larger band to Recursion")
            ),
        )

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        if (value := known(time)) is None:
            raise ValueError("the size of a discrete game's grid depends on t, so on_grid needs a t that is not traced")
        played = int(np.clip(np.round(np.nan_to_num(value)), 0, self.game.rounds))
        nodes, exact = _block(self, played)
        # Cells outside the region, or so near a band's edge that they feel it, are left out where that is known.
        # Where it is traced they are NaN.
        if (mask := known(exact)) is not None and mask.any():
            kept = tuple(slice(cells.min(), cells.max() + 1) for cells in mask.nonzero())
        else:
            kept = tuple(map(slice, self.layout.exact_shape(played)))
        return rearranged(lambda nodes: nodes[kept], nodes)


@jax.jit
def _block(field: LatticeField, played: Any) -> tuple[Float[Array, "*block d"], Bool[Array, "*block"]]:
    corner, shape = field.corner(played), field.layout.shape
    exact = field.answers(block_cells(corner, shape), played)
    return from_start(field.game, displacements(field.game, corner, shape, played)), exact
