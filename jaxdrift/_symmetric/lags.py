"""Experts as their lags behind the leader.

Every law of the adversary's gives all experts the same mean gain. So φ less the mean score depends on the lags alone,
and is a plain mean over the next round's. That is what the arrays hold.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._symmetric.states import Entries, Lags, Ranks, in_blocks, look_up
from jaxdrift._validation.arrays import Count, Scalar, real

Potentials = Float[Array, " states"]


def gains(count: int) -> Int[np.ndarray, "outcomes count"]:
    return np.array(list(itertools.product((0, 1), repeat=count)), np.int32)


def scores_of(lags: Entries) -> Entries:
    """From the leader's, which is 0, down."""
    return [0 * lags[0], *(-lag for lag in reversed(lags))]


def excess_losses(
    loss: Callable[[Float[Array, "states d"]], Potentials], states: Lags, count: int, unit: Scalar | float
) -> Potentials:
    """The loss less the mean score, in the first so many states."""

    def of_states(ranks: Ranks) -> Potentials:
        scores = real(jnp.stack(scores_of(states.entries(ranks)), 1)) * unit
        return loss(scores) - scores.mean(1)

    return in_blocks(of_states, count, states.length + 1)


def after_gains(
    states: Lags, count: int, outcomes: Int[np.ndarray, "outcomes experts"]
) -> Int[Array, "outcomes states"]:
    """The ranks after each of these gains, for the experts from the leader down."""
    scores = scores_of(in_blocks(states.entries, count, states.length))
    return jax.lax.map(
        lambda gain: states.rank(states.of_scores([a + b for a, b in zip(scores, gain, strict=True)])), outcomes
    )


def within(states: Lags, lags: Entries, most: Count) -> Ranks:
    """The states in which no expert lags by more than this."""
    return states.rank([jnp.minimum(lag, most) for lag in lags])


def extended(potentials: Float[Array, " kept"], losses: Potentials, nearest: Ranks) -> Potentials:
    """An expert who is far enough behind changes φ only as he changes the loss."""
    return look_up(potentials, nearest) + (losses - look_up(losses, nearest))
