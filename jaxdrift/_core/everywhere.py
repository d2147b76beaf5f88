"""A solution that answers everywhere, for `region=inf`.

Far enough out a sheep meets only a straight tail of the loss. The potential there has the tail's slope, and the best
play no longer changes. So a query moves in to the edge of a finite region, and adds what the loss changes on the way.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._core.plan import Batch, Plan, SurveyType
from jaxdrift._core.potential import Field, RoundBlock
from jaxdrift._core.rounds_potential import DiscreteField
from jaxdrift._numerics.arrays import Matrix, Point, Scalar, show
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._schedule import drift_to_go

# In deviations: how far a sheep in the tail must be from the last bend of the loss; the same for a formula, whose small
# values keep their digits; and how far out a traced game's bends may lie.
CLEAR, CLEAR_OF_FORMULA, _TRACED = 6.0, 40.0, 8.0


def has_known_tails(game: AbstractGame) -> bool:
    return isinstance(game, Game | DiscreteGame) and not game._functions and game._loss._has_straight_tails


def _deviations(game: AbstractGame) -> Point:
    if isinstance(game, DiscreteGame):
        return jnp.sqrt(game.rounds * abs(game.steps.min(0) * game.steps.max(0)))
    assert isinstance(game, Game)
    return game._deviations


def _last_bend(game: AbstractGame) -> Scalar:
    """How many deviations from the start a sheep can be, and be driven to a bend of the loss."""
    bends = game._loss._tail_radius(game.dimension) + abs(game._origin)
    if isinstance(game, DiscreteGame):
        # Its small values keep their digits, so no sheep from the edge may reach a bend at all.
        return ((bends + (game.rounds + 4) * abs(game.steps).max(0)) / _deviations(game)).max()
    assert isinstance(game, Game)
    drift = drift_to_go(game._scheduled_delta, jnp.ones(())) * game._norm._either_way(jnp.eye(game.dimension))
    return ((bends + drift + (0 if game.drift is None else abs(game.drift))) / _deviations(game)).max()


def last_bend(game: AbstractGame, batch: Batch) -> float:
    """A static bound on `_last_bend`."""
    if (needed := batch.measure(_last_bend)) is None or not np.isfinite(needed).all():
        return _TRACED + (1.5 * math.sqrt(game.rounds) if isinstance(game, DiscreteGame) else 0)
    return 2.0 * math.ceil(needed.max() / 2)


def plan_everywhere(game: AbstractGame, batch: Batch, clear: float, plan_for: Callable[[float], Plan]) -> Plan:
    if not has_known_tails(game):
        cause = f"its {next(iter(game._functions))} varies" if game._functions else f"the loss is {game.loss!r}"
        raise GameError(f"region=inf needs a loss that is flat or straight far away, but {cause}; pass a finite region")
    return EverywherePlan(plan_for((bound := last_bend(game, batch)) + clear), bound)


@dataclasses.dataclass(frozen=True)
class EverywherePlan(Plan[AbstractGame, SurveyType]):
    inner: Plan[AbstractGame, SurveyType]
    last_bend: float

    def survey(self, game: AbstractGame) -> SurveyType:
        return self.inner.survey(game)

    def checks(self, game: AbstractGame, survey: SurveyType) -> Iterator[Check]:
        yield from self.inner.checks(game, survey)
        yield Check(
            (needed := _last_bend(game)) <= self.last_bend * (1 + 1e-4),
            lambda: f"the loss's tails begin {show(needed)} deviations out, too far for region=inf where it is traced",
            Status.TOO_LARGE,
        )

    def run(self, game: AbstractGame, survey: SurveyType) -> "EverywhereField":
        return EverywhereField(game, self.inner.run(game, survey))

    def updates(self, game: AbstractGame) -> float:
        return self.inner.updates(game)

    @property
    def reverse_mode_refusal(self) -> GameError | None:
        return self.inner.reverse_mode_refusal


class EverywhereField(Field):
    inner: Field

    def _moved_in(self, point: Point, time: Scalar) -> Point:
        low, high = jax.lax.stop_gradient(self.inner.extent())
        if isinstance(self.game, DiscreteGame):
            # The nearest point of the lattice may lie further out.
            room = jax.lax.stop_gradient(2 * abs(self.game.steps).max(0))
            low, high = low + room, high - room
        inside = jnp.where(point < low, low, jnp.where(point > high, high, point))
        return jnp.where((inside == point).all(), point, self.inner.nearest(inside, time))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        inside = self._moved_in(point, time)
        # The loss is read only in its tails, since beside a jump its slope is not the potential's.
        is_far, edge = (inside != point).any(), jax.lax.stop_gradient(self.inner.extent()[1])
        far, near = (self.game._loss._at(jnp.where(is_far, each, edge), 0.0) for each in (point, inside))
        return self.inner.potential(inside, time) + jnp.where(is_far, far - near, 0)

    def weights(self, point: Point, time: Scalar) -> Point:
        return self.inner.weights(self._moved_in(point, time), time)

    def drift(self, point: Point, time: Scalar) -> Point:
        return self.inner.drift(self._moved_in(point, time), time)

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        return self.inner.diffusion(self._moved_in(point, time), time)

    def stops(self, point: Point, time: Scalar) -> Scalar:
        return self.inner.stops(self._moved_in(point, time), time)

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        return self.inner.probabilities(self._moved_in(point, time), time)

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return self.inner.error(self._moved_in(point, time), time)

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        yield Check(jnp.isfinite(point).all(), lambda: f"s must be finite, not {show(point.squeeze())}")
        if isinstance(self.inner, DiscreteField):
            yield from DiscreteField.query_checks(self.inner, point, time, move=move)
        yield from self.inner.query_checks(self._moved_in(point, time), time, move=move)

    def at_time(self, time: Scalar) -> "EverywhereField":
        return EverywhereField(self.game, self.inner.at_time(time))

    @property
    def is_elementwise(self) -> bool:
        return self.inner.is_elementwise

    def value(self) -> Scalar:
        return self.inner.value()

    def round_block(self, played: Int[Array, ""]) -> RoundBlock:
        return self.inner.round_block(played)

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        return self.inner.nodes(time)

    def kept_times(self) -> tuple[float, ...]:
        return self.inner.kept_times()

    def spread_of_times(self, most: int) -> np.ndarray:
        return self.inner.spread_of_times(most)

    def extent(self) -> Float[Array, "2 d"]:
        return self.inner.extent()

    def nearest(self, point: Point, time: Scalar) -> Point:
        return self.inner.nearest(point, time)

    def checks(self) -> Iterator[Check]:
        return self.inner.checks()

    def differentiable_in_loss(self) -> Bool[Array, ""]:
        return self.inner.differentiable_in_loss()
