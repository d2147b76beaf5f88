"""An adversary for finitely many sheep, who must meet constraint (1) in every round and not just on average."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxdrift._core.potential import Potential
from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.linear import dot, total
from jaxdrift.solvers._symmetric.classes import chances_against

Weights = Float[Array, "kinds d"]
Deltas = Float[Array, "*#kinds"]
PerSheep = Int[Array, " sheep"]


class Move(NamedTuple):
    """Each sheep's step; the left side of (1) less its right side; and the size that its rounding is relative to."""

    choices: PerSheep
    surplus: Scalar
    size: Scalar


def look_up(table: Array, index: PerSheep) -> Array:
    return table.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def score_move(problem: Problem, delta: Deltas, weights: Weights, kinds: PerSheep, choices: PerSheep) -> Move:
    """Sheep of one kind, such as those in one cell, have the same weights, so those are listed by kind."""
    surpluses = dot(weights, problem.noise.steps.T) - (delta * problem.norm.of_rows(weights))[:, None]
    surplus = look_up(surpluses, kinds * len(problem.noise.steps) + choices).sum()
    return Move(choices, surplus, look_up(abs(weights).sum(1), kinds).sum() * jnp.abs(problem.noise.steps).max())


def best_move(
    problem: Problem,
    delta: Deltas,
    weights: Weights,
    chances: Sequence[Array],
    kinds: PerSheep,
    tags: UInt32[Array, " sheep"],
    seeds: UInt32[Array, " 3"],
) -> Move:
    """Draw each sheep's step by its `chances`, and then change a few so that (1) holds with next to nothing to spare.

    Any surplus comes straight off the average potential. Chance alone would leave one of order 1/√sheep in each round.
    `tags` and `seeds` are random, and the tags are the same in every round.
    """
    # A fresh multiply-add permutes the 32-bit numbers, so a round's draws are as independent as the tags are, and each
    # sheep's are independent from round to round. It takes a thirtieth of the time of new random bits.
    multiplier, offset, start = seeds
    draws = (((multiplier | 1) * tags + offset) >> 8).astype(jnp.int32)
    limits = (jnp.round(chance * 2**24).astype(jnp.int32) for chance in itertools.accumulate(chances[:-1]))
    drawn = score_move(
        problem, delta, weights, kinds, total((draws >= look_up(limit, kinds)).astype(kinds.dtype) for limit in limits)
    )
    shortfall = 16 * epsilon() * drawn.size - drawn.surplus
    sign = jnp.where(shortfall > 0, 1.0, -1.0)

    # Only steps that the sheep might have drawn keep its potential on the supporting plane.
    work = sign * dot(weights, problem.noise.steps.T)
    allowed = jnp.where(jnp.stack(chances, 1) > 256 * epsilon(), work, -jnp.inf)
    gains = jnp.maximum(allowed.max(1, keepdims=True) - work, 0)
    changed = jnp.where(gains > 0, allowed.argmax(1, keepdims=True), jnp.arange(len(chances))[None]).astype(kinds.dtype)

    # The changes begin at a random sheep, or the first few would bear them all.
    entries, first = kinds * len(chances) + drawn.choices, (start % len(kinds)).astype(kinds.dtype)
    end, gained = _run_of_gains(gains, entries, first, abs(shortfall), overshoot=shortfall > 0)
    places = jnp.arange(len(kinds), dtype=kinds.dtype)
    in_run = ((places >= first) & (places < end)) | (places < end - len(kinds))
    return Move(jnp.where(in_run, look_up(changed, entries), drawn.choices), drawn.surplus + sign * gained, drawn.size)


def _run_of_gains(
    gains: Array, entries: PerSheep, first: Array, wanted: Scalar, overshoot: Array
) -> tuple[Array, Scalar]:
    """Where the sheep from the `first` on, going round the end, have gains that add up to just over or just under
    `wanted`; and that sum. Finding the block first saves a running sum over all the sheep, which is slow."""
    sheep, width = len(entries), math.isqrt(len(entries)) + 1
    padded = jnp.pad(entries, (0, width**2 - sheep), constant_values=gains.size)
    blocks = look_up(jnp.append(gains.ravel(), 0), padded).reshape(width, width)
    places, by_block = jnp.arange(width, dtype=first.dtype), blocks.sum(1)

    def sum_below(terms: Array, count: Array) -> Scalar:
        return jnp.where(places < count, terms, 0).sum()

    def last_within(terms: Array, target: Scalar) -> tuple[Array, Scalar]:
        running = jax.vmap(sum_below, (None, 0))(terms, places)
        count = jnp.where(running <= target, places, 0).max()
        return count, target - running[count]

    whole = by_block.sum()
    wanted = jnp.minimum(wanted, whole)
    target = sum_below(by_block, first // width) + sum_below(blocks[first // width], first % width) + wanted
    wraps = target >= whole
    block, missing = last_within(by_block, jnp.where(wraps, target - whole, target))
    count, missing = last_within(blocks[block], missing)
    end = jnp.minimum(block * width + count + overshoot.astype(first.dtype), sheep) + jnp.where(wraps, sheep, 0)
    return jnp.clip(end, first, first + sheep), jnp.minimum(
        wanted - missing + jnp.where(overshoot, blocks[block, count], 0), whole
    )


SheepScores = Float[Array, "sheep d"]


def for_each(question: Callable[[Array, Array], Array], scores: SheepScores, played: Int[Array, ""]) -> Array:
    """In blocks, since a query of many experts holds every outcome."""
    return jax.lax.map(lambda own: question(own, played.astype(float)), scores, batch_size=1024)


def played_round(
    solved: Potential,
    scores: SheepScores,
    played: Int[Array, ""],
    weights: SheepScores,
    choices: Int[Array, " sheep"] | None,
    randomness: tuple[PRNGKeyArray, Array, Array],
) -> tuple[Move, Float[Array, " sheep"]]:
    """The adversary's move, which is the best one unless its `choices` are given, and each sheep's cost of the round.

    Experts are bound by no constraint. The learner's gain counts against the regret instead.
    """
    problem, (key, tags, seeds), everyone = solved.problem, randomness, jnp.arange(len(scores), dtype=jnp.int32)
    if not problem.noise.are_experts:
        # A constant in the weights would count for every vote alike.
        weights, delta = weights - weights.mean(1, keepdims=True), problem.scheduled_delta.peak() * problem.noise.unit
        if choices is not None:
            return score_move(problem, delta, weights, everyone, choices), jnp.zeros(len(scores))
        chances = list(jax.vmap(functools.partial(chances_against, problem))(weights).T)
        return best_move(problem, delta, weights, chances, everyone, tags, seeds), jnp.zeros(len(scores))
    if choices is None:
        law = for_each(solved.probabilities, scores, played)
        choices = jax.random.categorical(key, jnp.log(law)).astype(jnp.int32)
    work = (weights * jnp.asarray(problem.noise.steps)[choices]).sum(1)
    return Move(choices, jnp.zeros(()), _size_if_chances(weights)), work


def _size_if_chances(weights: SheepScores) -> Scalar:
    """NaN, which makes the move illegal, unless each sheep's weights add up to −1."""
    return jnp.where(abs(dot(weights, jnp.ones(weights.shape[1])) + 1).max() < 1e-4, abs(weights).sum(), jnp.nan)
