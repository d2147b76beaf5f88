"""Prints the tables of docs/online.md: exact worst cases beside the minimax value, and the best anytime constants."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize_scalar

import jaxdrift as jd

jax.config.update("jax_enable_x64", True)


def hedge(rate):
    return lambda scores, t: -jax.nn.softmax(rate * scores, axis=1)


def exponential(rate):
    return lambda s, t: jnp.exp(-rate * s)


def follow_the_leader(scores, t):
    leads = scores == scores.max(1, keepdims=True)
    return -1.0 * leads / leads.sum(1, keepdims=True)


def best_hedge(game, usual):
    worst = jax.jit(lambda rate: jd.worst_case(game, hedge(rate)))
    return minimize_scalar(worst, bounds=(usual / 2, 2 * usual)).fun


def anytime_constant(count, rounds):
    """The value is convex and piecewise linear in the constant, so Newton's steps from below end at its first zero."""

    @jax.jit
    @jax.value_and_grad
    def value(constant):
        def loss(scores, t):
            return scores.max() - constant * jnp.sqrt(t)

        return jd.value(jd.games.experts(count, rounds=rounds, loss=loss, stopping="adversary"))

    constant = 0.4
    while True:
        excess, slope = value(constant)
        if excess < 1e-12:
            return constant
        constant = float(constant - excess / slope)


def row(*cells):
    print("| " + " | ".join(cell if isinstance(cell, str) else f"{cell:.4f}" for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    row("experts", "rounds", "minimax", "Hedge", "Hedge at its best rate", "follow the leader", "anytime constant")
    for count, rounds in [(2, 10), (2, 100), (2, 1000), (3, 10), (3, 100), (3, 300), (4, 10), (4, 30), (4, 100)]:
        game, usual = jd.games.experts(count, rounds=rounds), np.sqrt(8 * np.log(count) / rounds)
        worst = jd.worst_case(game, hedge(usual)), best_hedge(game, usual), jd.worst_case(game, follow_the_leader)
        row(str(count), f"{rounds:,}", jd.value(game), *worst, anytime_constant(count, rounds))

    row("edge δ", "rounds", "minimax", "AdaBoost's weights", "AdaBoost's usual bound", "equal weights")
    for delta, rounds in [(0.2, 25), (0.2, 101), (0.1, 101), (0.1, 201)]:
        game = jd.DiscreteGame(loss=jd.losses.ZeroOne(), delta=delta, rounds=rounds)
        adaboost = jd.worst_case(game, exponential(np.arctanh(delta)))
        equal = jd.worst_case(game, lambda s, t: jnp.ones_like(s))
        row(str(delta), str(rounds), jd.value(game), adaboost, (1 - delta**2) ** (rounds / 2), equal)
