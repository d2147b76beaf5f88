"""The players: the user's own, traced, and the optimal adversary.

That adversary has finitely many sheep, and must meet constraint (1) in every round and not just on average.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import Scalar, epsilon, float_type
from jaxdrift._numerics.functions import Function
from jaxdrift._numerics.linear import dot, total

Weights = Float[Array, "kinds d"]
Deltas = Float[Array, "*#kinds"]
PerSheep = Int[Array, " sheep"]
Positions = Float[Array, "sheep *d"]
Shepherd = Callable[[Positions, Int[Array, ""]], ArrayLike]
OwnAdversary = Callable[[Positions, Positions, Int[Array, ""], PRNGKeyArray], ArrayLike]

ILLEGAL_WEIGHTS = "the shepherd made an illegal move: its weights are not finite, or for experts do not add up to −1"


def traced_shepherd(shepherd: Shepherd, problem: Problem, sheep: int) -> Function:
    if not callable(shepherd):
        raise ValueError(f"shepherd must be a function of (positions, t), not {shepherd!r}")
    positions = jax.ShapeDtypeStruct((sheep, *np.shape(problem.start)), float_type())
    return Function.of(_move_of, "shepherd", shepherd, positions=positions, t=np.zeros((), int))


def traced_adversary(adversary: OwnAdversary, problem: Problem, sheep: int, key: PRNGKeyArray) -> Function:
    positions = jax.ShapeDtypeStruct((sheep, *np.shape(problem.start)), float_type())
    return Function.of(
        _move_of, "adversary", adversary, positions=positions, weights=positions, t=np.zeros((), int), key=key
    )


def _move_of(
    name: str, player: Callable[..., ArrayLike], positions: Positions, *others: Array
) -> Float[Array, "sheep d"]:
    """A vector for each sheep, from a player who may also give one for all."""
    move = jnp.asarray(player(positions, *others), float_type())
    sheep, dimension = len(positions), positions[0].size
    if move.shape not in (positions.shape, (sheep, dimension), positions.shape[1:]):
        raise ValueError(f"{name} must return the shape of the positions, {positions.shape}, not {move.shape}")
    return jnp.broadcast_to(move.reshape(-1, dimension), (sheep, dimension))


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
