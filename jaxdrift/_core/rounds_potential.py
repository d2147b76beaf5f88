"""The rounds of a lowered discrete game, and the queries that play one back from the potential that follows it."""

import abc
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.potential import Potential
from jaxdrift._core.problem import LatticeProblem, Problem
from jaxdrift._core.rounds import PerStep, Round
from jaxdrift._core.stopping import stop_or_go_on
from jaxdrift._numerics.arrays import Count, Matrix, Point, Scalar, Values, epsilon, known, real, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.failures import straight_through
from jaxdrift._numerics.linear import beside
from jaxdrift.games._discrete import within_limit
from jaxdrift.games._noise import second_moment
from jaxdrift.games._terms import Term
from jaxdrift.losses._lowering import snapped
from jaxdrift.losses._payoff import Payoff

# It sums the lattice coordinates of a sheep's steps.
Cell = Int[Array, " d"]


def round_with(problem: LatticeProblem, delta: Values) -> Round:
    frame = problem.noise.frame
    # The minimiser of (2) is minus the slope; the paper's (6) has the wrong sign.
    return Round(frame.lattice, delta, problem.norm, -frame.inverse_basis.T, frame.zero_step)


def round_at(problem: LatticeProblem, played: Count, moves: Float[Array, "*cells d"]) -> Round:
    """The local rule of the round after this many, these `moves` from the start.

    A δ that the steps cannot meet fails the game if sheep get there. Elsewhere it must do no harm, so it is 0.
    """
    if not problem.delta.is_function:
        return round_with(problem, problem.scheduled_delta.step_means(played))
    deltas = term_at(problem, problem.delta, moves, played)
    largest = jax.lax.stop_gradient(problem.noise.frame.drift_limits(problem.norm)[1])
    return round_with(problem, jnp.where((deltas >= 0) & within_limit(deltas, largest), deltas, 0))


def from_start(problem: Problem, moves: Float[Array, "*cells d"]) -> Float[Array, "*cells d"]:
    return moves + beside(problem.origin, moves)


def term_at(problem: LatticeProblem, term: Term, moves: Float[Array, "*cells d"], played: Count) -> Values:
    """A coefficient this far from the start. A position within rounding of a jump is on it."""
    points = from_start(problem, moves)
    if "s" in term.jumps:
        slack = jax.lax.stop_gradient(problem.noise.rounding(problem.origin, moves, problem.deadline))
        points = straight_through(snapped(points, slack[..., None]), points)
    return term.sample(points, jnp.asarray(played, float))


def losses_at(problem: Problem, moves: Float[Array, "*cells d"], loss: Payoff | None = None) -> Values:
    """The game's loss, or another, this far from the start. A position within rounding of a jump is on it."""
    loss, origin = problem.near_start(problem.loss if loss is None else loss)
    offset = problem.origin if origin is None else problem.origin - origin
    return loss.sample(moves + beside(offset, moves), problem.noise.rounding(problem.origin, moves, problem.deadline))


def early_losses(problem: Problem, moves: Float[Array, "*cells d"], played: Count) -> Values:
    """What is paid if the game ends after this many rounds."""
    return losses_at(problem, moves, problem.loss.at_time(played))


def costs_at(problem: LatticeProblem, moves: Float[Array, "*cells d"], played: Count) -> Values | float:
    return 0.0 if problem.running_cost is None else term_at(problem, problem.running_cost, moves, played)


def stop_chances(
    problem: LatticeProblem, moves: Float[Array, "*cells d"], played: Count, after_round: Values
) -> Values:
    """The chance that the game ends before a round, where the round alone would leave this potential."""
    if problem.adversary_stops:
        return real(early_losses(problem, moves, played) > after_round + costs_at(problem, moves, played))
    return jnp.broadcast_to(0.0 if problem.rate is None else problem.rate, after_round.shape)


def with_stopping(problem: Problem, losses: Values, going_on: Values) -> Values:
    """The potential before a round, from that of a sheep whose game goes on."""
    if problem.adversary_stops:
        return stop_or_go_on(losses, going_on)
    return going_on if problem.rate is None else (1 - problem.rate) * going_on + problem.rate * losses


def round_checks(problem: Problem, time: Scalar, *, move: bool) -> Iterator[Check]:
    """Whether a query can be asked after this many rounds."""
    played, rounds, kept = jnp.round(time), problem.rounds or 0, problem.kept
    yield Check(
        kept.holds(played, rounds) & (abs(time - played) < 1e-6),
        lambda: (
            f"t = {show(time)} is not a kept round, which are {show(np.array(kept.listed(rounds)))}; "
            "pass times=[...] or times='all' to solve"
        ),
    )
    if move:
        yield Check(played < rounds, lambda: f"no move follows the last round; t must be below {rounds}")


def known_round(problem: Problem, time: Scalar) -> int:
    played = known(time)
    if played is None:
        raise ValueError("the size of a discrete game's grid depends on t, so on_grid needs a t that is not traced")
    return int(np.clip(np.round(np.nan_to_num(played)), 0, problem.rounds))


class RoundsPotential(Potential):
    """A potential on a lattice. Both players' moves follow from its values after each step."""

    @abc.abstractmethod
    def following(self, cell: Cell, played: Count) -> PerStep:
        """The potential after each step from the cell, less any constant. A subclass that also scales it must
        scale `after_round` and `weights` back."""

    def locate(self, point: Point, time: Scalar) -> tuple[Cell, Int[Array, ""]]:
        played = jnp.round(time).astype(int)
        return jnp.round(self.problem.noise.frame.cells(point - self.problem.origin, played)).astype(int), played

    def moves(self, cell: Cell, played: Count) -> Point:
        """How far a cell lies from the start after this many rounds."""
        return self.problem.noise.frame.displacement(cell, played)

    def nearest(self, point: Point, time: Scalar) -> Point:
        return self.problem.origin + self.moves(*self.locate(point, time))

    def _round_at(self, cell: Cell, played: Count) -> tuple[Round, PerStep]:
        return round_at(self.problem, played, self.moves(cell, played)), self.following(cell, played)

    def after_round(self, cell: Cell, played: Count) -> Scalar:
        """The potential, but for the cost and the stop that come before the round."""
        rule, following = self._round_at(cell, played)
        return rule.value(following)

    def stops(self, point: Point, time: Scalar) -> Scalar:
        cell, played = self.locate(point, time)
        return stop_chances(self.problem, self.moves(cell, played), played, self.after_round(cell, played))

    def weights(self, point: Point, time: Scalar) -> Point:
        rule, following = self._round_at(*self.locate(point, time))
        return jnp.stack(rule.weights(following))

    def drift(self, point: Point, time: Scalar) -> Point:
        rule, following = self._round_at(*self.locate(point, time))
        return jnp.stack(rule.drift(rule.weights(following)))

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        rule, following = self._round_at(*self.locate(point, time))
        return jnp.stack(rule.probabilities(following, rule.weights(following)))

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        return second_moment(self.problem.noise.steps, self.probabilities(point, time))

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        yield from round_checks(self.problem, time, move=move)
        origin, noise = self.problem.origin, self.problem.noise
        played, nearest = self.locate(point, time)[1], self.nearest(point, time)
        tolerance = 1e-5 * abs(noise.frame.basis).max() + 4 * noise.rounding(origin, nearest - origin, played)
        tolerance += 2 * epsilon() * abs(nearest).max()
        yield Check(
            (abs(point - nearest) <= tolerance).all(),
            lambda: (
                f"s = {show(point.squeeze())} is not on the lattice of round {show(played)}, where the nearest point "
                f"is {show(nearest.squeeze())}; on_grid(t) lists the points"
            ),
        )
