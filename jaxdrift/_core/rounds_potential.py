"""Queries on a solved discrete game. Each plays one round back itself, from the potential that follows it."""

import abc
from collections.abc import Iterator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.potential import Field
from jaxdrift._numerics.arrays import Count, Matrix, Point, Scalar, epsilon, known, real, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import dot
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._rounds import PerStep, Round

# It sums the lattice coordinates of a sheep's steps.
Cell = Int[Array, " d"]


class DiscreteField(Field):
    """`kept_rounds` is None for all of them."""

    game: DiscreteGame
    kept_rounds: tuple[int, ...] | None = eqx.field(static=True)
    region: float = eqx.field(static=True)

    @abc.abstractmethod
    def following(self, cell: Cell, played: Count) -> PerStep:
        """The potential after each step from the cell, divided by `scale` and less any constant."""

    @property
    def scale(self) -> Scalar | float:
        return 1.0

    def kept_times(self) -> tuple[int, ...]:
        return self.kept_rounds or tuple(range(self.game.rounds + 1))

    def locate(self, point: Point, time: Scalar) -> tuple[Cell, Int[Array, ""]]:
        played = jnp.round(time).astype(int)
        return jnp.round(self.game._frame.cells(point - self.game._origin, played)).astype(int), played

    def known_round(self, time: Scalar) -> int:
        if (value := known(time)) is None:
            raise ValueError("the size of a discrete game's grid depends on t, so on_grid needs a t that is not traced")
        return int(np.clip(np.round(np.nan_to_num(value)), 0, self.game.rounds))

    def nearest(self, point: Point, time: Scalar) -> Point:
        return self.game._origin + self.game._frame.displacement(*self.locate(point, time))

    def extent(self) -> Float[Array, "2 d"]:
        steps = self.game.steps
        deviations = jnp.sqrt(self.game.rounds * abs(steps.min(0) * steps.max(0)))
        return self.game._origin[None] + np.array([[-1.0], [1]]) * self.region * deviations[None]

    def _round_at(self, point: Point, time: Scalar) -> tuple[Round, PerStep]:
        cell, played = self.locate(point, time)
        return self.game._round(played, self.game._frame.displacement(cell, played)), self.following(cell, played)

    def after_round(self, cell: Cell, played: Count) -> Scalar:
        """The potential, but for the cost and the stop that come before the round."""
        return self.game._round(played, self.game._frame.displacement(cell, played)).value(self.following(cell, played))

    def stops(self, point: Point, time: Scalar) -> Scalar:
        cell, played = self.locate(point, time)
        return self.game._stops(self.game._frame.displacement(cell, played), played, self.after_round(cell, played))

    def weights(self, point: Point, time: Scalar) -> Point:
        rule, following = self._round_at(point, time)
        return self.scale * jnp.stack(rule.weights(following))

    def drift(self, point: Point, time: Scalar) -> Point:
        rule, following = self._round_at(point, time)
        return jnp.stack(rule.drift(rule.weights(following)))

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        rule, following = self._round_at(point, time)
        return jnp.stack(rule.probabilities(following, rule.weights(following)))

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        return dot(self.game.steps.T * self.probabilities(point, time)[None], self.game.steps)

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        game, frame = self.game, self.game._frame
        _, played = self.locate(point, time)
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
