"""The adversary's best response to a learner who follows experts.

The worst regret is Uₜ(x) = max over gains g of Uₜ₊₁(x + g) + w(x, t)·g. A learner that ignores the experts' order, or a
constant added to their scores, needs fewer states. That is checked in every round.
"""

import functools
import itertools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.loop import march
from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, check_memory
from jaxdrift._core.problem import ScoresProblem
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.rounds_potential import early_losses, losses_at, with_stopping
from jaxdrift._numerics.arrays import Count, Scalar, epsilon, gigabytes_of, known, real
from jaxdrift._numerics.checks import Check, GameError, Status, Verdict, first_failure
from jaxdrift._numerics.functions import Function, jit_with_functions
from jaxdrift._numerics.linear import dot
from jaxdrift._studies.players import ILLEGAL_WEIGHTS, Shepherd, traced_shepherd
from jaxdrift.games._noise import gains
from jaxdrift.solvers._symmetric.states import descending

# In gains tried. Less than the first is over in a moment, and more than the second would take many minutes.
_LITTLE_WORK, _MOST_WORK = 3e7, 3e10
_MOST_NEIGHBOURS = 1e8

WholeScores = Int[Array, "*states experts"]


class States(NamedTuple):
    """The scores after `rounds`, less the least if the learner `ignores_level`, and ascending if it `ignores_order`."""

    experts: int
    rounds: int
    ignores_order: bool
    ignores_level: bool

    @property
    def size(self) -> int:
        if self.ignores_order:
            free = self.experts - self.ignores_level
            return math.comb(self.rounds + free, free)
        return (self.rounds + 1) ** self.experts - self.ignores_level * self.rounds**self.experts

    @property
    def work(self) -> int:
        return self.size * 2**self.experts * self.rounds

    @property
    def is_affordable(self) -> bool:
        digits = self.experts - (self.ignores_order and self.ignores_level)
        has_codes = (self.rounds + 1) ** digits <= np.iinfo(jnp.result_type(int)).max
        return has_codes and self.work <= min(_MOST_WORK, _MOST_NEIGHBOURS * self.rounds)

    def listed(self) -> Int[np.ndarray, "states experts"]:
        """In the order of their codes."""
        states = np.zeros((1, 0), int)
        for column in range(self.experts):
            lows = states[:, -1] if self.ignores_order and column else np.zeros(len(states), int)
            is_last_chance = column == 0 if self.ignores_order else (column == self.experts - 1) & states.all(1)
            sizes = np.where(self.ignores_level & is_last_chance, 1, self.rounds + 1 - lows)
            entries = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes - lows, sizes)
            states = np.column_stack([np.repeat(states, sizes, 0), entries])
        return states

    def code(self, scores: WholeScores) -> tuple[Array, Array]:
        """The number of the state that stands for these scores, and the constant that was taken off them."""
        level = scores.min(-1) * int(self.ignores_level)
        digits = [jnp.minimum(column - level, self.rounds) for column in jnp.moveaxis(scores, -1, 0)]
        digits = descending(digits)[::-1] if self.ignores_order else digits
        return functools.reduce(lambda code, digit: code * (self.rounds + 1) + digit, digits), level


class ExpertsResponse(eqx.Module):
    """`regrets` has U in each of the `states`, for the kept rounds from the last to the first."""

    loss: Scalar
    verdict: Verdict
    problem: ScoresProblem
    codes: Int[Array, " states"]
    regrets: Float[Array, "kept states"]
    states: States = eqx.field(static=True)

    def _regret(self, scores: WholeScores, played: Count) -> Array:
        codes, levels = self.states.code(scores.astype(int))
        found = self.regrets[self.states.rounds - played, jnp.searchsorted(self.codes, codes)]
        return found + real(levels) * self.problem.noise.unit

    def stops(self, scores: WholeScores, played: Count) -> Float[Array, " sheep"]:
        losses = early_losses(self.problem, real(scores) * self.problem.noise.unit, played)
        return real(self._regret(scores, played) <= losses + 16 * epsilon() * abs(losses))

    def choices(self, scores: WholeScores, played: Count, weights: Float[Array, "sheep experts"]) -> Array:
        later = self._regret(scores[:, None] + gains(self.states.experts)[None], played + 1)
        return (later + dot(weights, jnp.asarray(self.problem.noise.steps).T)).argmax(1).astype(jnp.int32)


def experts_response(problem: ScoresProblem, shepherd: Shepherd, playable: bool) -> ExpertsResponse:
    """The response keeps every round's regrets if it is to be `playable`.

    It first tries the most general states that are cheap. If the learner's weights are seen to need more general ones,
    it goes on to those, as far as they are affordable.
    """
    kinds = [
        States(problem.dimension, problem.rounds or 0, *ignores)
        for ignores in itertools.product((False, True), repeat=2)
    ]
    kinds = sorted((kind for kind in kinds if kind.is_affordable), key=lambda kind: kind.work)
    if not kinds:
        raise GameError("the best response has too many states; use fewer experts or rounds", Status.TOO_LARGE)
    cheap = sum(kind.work <= _LITTLE_WORK for kind in kinds)
    for states in kinds[max(cheap - 1, 0) :]:
        check_memory(gigabytes_of(states.size * states.rounds * playable), DEFAULT_MEMORY_LIMIT, "use fewer rounds")
        response = _respond(problem, traced_shepherd(shepherd, problem, states.size), states.listed(), states, playable)
        if known(first_failure(response.verdict.checks())) != Status.TOO_LARGE:
            break
    return response


@functools.partial(jit_with_functions, static_argnums=(3, 4))
def _respond(
    problem: ScoresProblem, shepherd: Function, listed: WholeScores, states: States, playable: bool
) -> ExpertsResponse:
    unit, experts = problem.noise.unit, states.experts
    # Under a caller's `jit` these are constants, and the compiler would take minutes to fold what follows.
    listed, key = jax.lax.optimization_barrier((listed, jax.random.key(0)))
    codes, _ = states.code(listed)
    after_gains, levels = states.code(listed[None] + gains(experts).astype(int)[:, None])
    neighbours = jnp.searchsorted(codes, after_gains).astype(jnp.int32)
    order_key, level_key = jax.random.split(key)
    orders = jnp.argsort(jax.random.uniform(order_key, listed.shape)).astype(int)
    shares = jax.random.uniform(level_key, (len(listed), 1))

    def change_in_disguise(scores: WholeScores, played: Count, weights: Array) -> Scalar:
        """How far the weights are from those of other scores that the same state stands for."""
        if states.ignores_level:
            room = played - scores.max(1, keepdims=True)
            scores += (real(room + 1) * ((shares + 0.618 * real(played)) % 1)).astype(int)
        if states.ignores_order:
            scores, weights = (jnp.take_along_axis(each, (orders + played) % experts, 1) for each in (scores, weights))
        return abs(shepherd(real(scores) * unit, played) - weights).max()

    def back(state: tuple[Array, Scalar, Scalar], done: Count) -> tuple[Array, Scalar, Scalar]:
        (later, misfit, change), played = state, states.rounds - 1 - done
        # The learner is asked only about scores that it can meet.
        scores = jnp.where(listed.max(1, keepdims=True) <= played, listed, 0)
        weights = shepherd(real(scores) * unit, played)
        going_on = (later[neighbours] + real(levels) * unit + dot(jnp.asarray(problem.noise.steps), weights.T)).max(0)
        if problem.may_stop:
            early = early_losses(problem, real(scores) * unit, played)
            # The last term carries a loss that is not finite to the check.
            going_on = with_stopping(problem, early, going_on) + 0 * jax.lax.stop_gradient(early)
        if states.ignores_level or states.ignores_order:
            change = jnp.maximum(change, jax.lax.stop_gradient(change_in_disguise(scores, played, weights)))
        return going_on, jnp.maximum(misfit, jax.lax.stop_gradient(abs(weights.sum(1) + 1).max())), change

    final = losses_at(problem, real(listed) * unit), jnp.zeros(()), jnp.zeros(())
    regrets, misfits, changes = march(back, final, range(states.rounds + 1) if playable else [states.rounds])
    checks = [
        Check(misfits[-1] < 1e-4, ILLEGAL_WEIGHTS, Status.ILLEGAL_MOVE),
        Check(
            changes[-1] <= epsilon() ** 0.6,
            "the learner's weights depend on the order of the experts or on the level of their scores, and the best "
            "response to that has too many states; use fewer experts or rounds",
            Status.TOO_LARGE,
        ),
        finite_loss(jnp.isfinite(regrets[-1, 0])),
    ]
    return ExpertsResponse(regrets[-1, 0], Verdict.of(checks), problem, codes, regrets, states)
