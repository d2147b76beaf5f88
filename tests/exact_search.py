"""A seeded search among games with exact answers: `python -m tests.exact_search MINUTES [FIRST_SEED]`.

No error estimate was fitted on these families. A seed draws a family and a precision, and then games of that family.
Each is solved under `jit`, so on its first grid alone. Its value, a potential and a weight at a later time, and the
derivative in its first parameter must each be right or NaN. A value that is NaN is asked for again in an eager call.
"""

import collections
import functools
import itertools
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

import jaxdrift as jd
from jaxdrift import losses

TIMES = (0.5, 0.9, 0.99)


class Family(NamedTuple):
    """`game` takes the parameters, which lie within `bounds`. `potential` takes a point and the time to go first.
    Payoffs vary by about `size`, and the point is within `spread` of the start, both as functions of the parameters."""

    bounds: list
    game: object
    potential: object
    size: object = lambda *_: 1.0
    spread: object = lambda *_: 2.0


def linear_quadratic(s, theta, pull, cost):
    growth = jnp.expm1(2 * pull * theta) / (2 * pull)
    return s * s * (jnp.exp(2 * pull * theta) + cost * growth) + growth + cost * (growth - theta) / (2 * pull)


def black_scholes(s, theta, volatility, strike, rate):
    forward, deviation = s * jnp.exp(rate * theta), volatility * jnp.sqrt(theta)
    upper = jnp.log(forward / strike) / deviation + deviation / 2
    return forward * ndtr(upper) - strike * ndtr(upper - deviation)


def square_root(s, theta, rate, variance, pull, mean):
    """The Laplace transform of a process of Cox, Ingersoll and Ross."""
    factor = 1 + rate * variance * -jnp.expm1(-pull * theta) / (2 * pull)
    return factor ** (-2 * pull * mean / variance) * jnp.exp(-rate * s * jnp.exp(-pull * theta) / factor)


def touches(s, theta, gap, delta):
    ahead, deviation = jnp.maximum(s + gap, 0), jnp.sqrt(theta)
    direct, mirrored = (ndtr((side * delta * theta - ahead) / deviation) for side in (-1, 1))
    return direct + jnp.exp(-2 * delta * ahead) * mirrored


def changed_time(s, theta, margin, depth, frequency, delta):
    variance = theta + depth * (jnp.sin(frequency) - jnp.sin(frequency * (1 - theta))) / frequency
    return ndtr((margin - s - delta * theta) / jnp.sqrt(variance))


def hinge(gap, variance):
    z = gap / jnp.sqrt(variance)
    return gap * ndtr(z) + jnp.sqrt(variance / (2 * np.pi)) * jnp.exp(-z * z / 2)


def separable(d):
    """With the 1-norm, each axis drifts by δ against its own convex, falling loss."""
    variances = np.array([1.0, 0.6, 1.4])[:d].tolist()

    def game(rate, delta):
        def loss(s):
            return jnp.exp(-rate * s[0]) + jnp.maximum(0.3 - s[1:], 0).sum()

        return jd.Game(loss=loss, delta=delta, diffusion=np.diag(variances), norm=1)

    def potential(s, theta, rate, delta):
        others = sum(hinge(0.3 - s[k] - delta * theta, variances[k] * theta) for k in range(1, d))
        return jnp.exp(-rate * (s[0] + delta * theta) + rate * rate * theta / 2) + others

    return Family([(0.2, 1.5), (0, 1.2)], game, potential, lambda rate, _: np.exp(3 * rate) + 3, lambda *_: 1.5)


def two_experts(s, theta, steepness):
    """The adversary gives one of the two a gain, so the lead is a Brownian motion."""
    return s.mean() + jnp.cosh(steepness * (s[0] - s[1])) * jnp.exp(steepness**2 * theta / 2)


def two_classes(s, theta, delta, rate):
    return jnp.exp(-rate * (s[0] - s[1] + delta * theta) + rate * rate * theta / 2)


FAMILIES = {
    "linear-quadratic": Family(
        [(-4, 1), (0, 3)],
        lambda pull, cost: jd.Game(
            loss=losses.Square(),
            delta=0,
            drift=lambda s, t: pull * s,
            running_cost=lambda s, t: cost * s * s,
            start=0.7,
        ),
        linear_quadratic,
        lambda *_: 9.0,
    ),
    "lognormal": Family(
        [(0.1, 1.3), (60, 160), (-0.1, 0.2)],
        lambda volatility, strike, rate: jd.Game(
            loss=lambda s: jnp.maximum(s - strike, 0),
            delta=0,
            drift=lambda s, t: rate * s,
            diffusion=lambda s, t: (volatility * s) ** 2,
            start=100,
        ),
        black_scholes,
        lambda volatility, *_: 300 * volatility,
        lambda volatility, *_: min(200 * volatility, 60),
    ),
    "square root": Family(
        [(0.5, 8), (0.1, 1.5), (0.2, 2), (0.05, 0.5)],
        lambda rate, variance, pull, mean: jd.Game(
            loss=lambda s: jnp.exp(-rate * jnp.maximum(s, -0.1)),
            delta=0,
            drift=lambda s, t: pull * (mean - s),
            diffusion=lambda s, t: variance * jnp.maximum(s, 0),
            start=0.3,
        ),
        square_root,
        spread=lambda *_: 0.25,
    ),
    "barrier": Family(
        [(0.05, 2.5), (0, 3)],
        lambda gap, delta: jd.Game(loss=losses.ZeroOne(-gap), delta=delta, stopping="adversary"),
        touches,
    ),
    "time change": Family(
        [(-1.5, 1.5), (0, 0.9), (1, 60), (0, 2)],
        lambda margin, depth, frequency, delta: jd.Game(
            loss=losses.ZeroOne(margin), delta=delta, diffusion=lambda s, t: 1 + depth * jnp.cos(frequency * t)
        ),
        changed_time,
    ),
    "separable in d=2": separable(2),
    "separable in d=3": separable(3),
    "two experts": Family(
        [(0.2, 3)],
        lambda steepness: jd.games.experts(2, loss=lambda s: s.mean() + jnp.cosh(steepness * (s[0] - s[1]))),
        two_experts,
        lambda steepness: np.cosh(3 * steepness),
        lambda _: 1.0,
    ),
    "two classes": Family(
        [(0, 1.5), (0.2, 2)],
        lambda delta, rate: jd.games.multiclass(2, delta=delta, loss=lambda s: jnp.exp(-rate * (s[0] - s[1]))),
        two_classes,
        lambda _, rate: np.exp(3 * rate),
        lambda *_: 1.0,
    ),
}
QUESTIONS = "value", "derivative", "potential", "weight", "eager value"


@functools.cache
def answers_of(name):
    """Ours, and the truth."""
    family = FAMILIES[name]

    def ours(parameters, move, time):
        value, slope = jax.jvp(lambda first: jd.value(family.game(first, *parameters[1:])), parameters[:1], (1.0,))
        game = family.game(*parameters)
        solution, point = jd.solve(game, times=TIMES), jnp.asarray(game.start) + move
        return value, slope, solution.potential(point, time), solution.weights(point, time).ravel()[0]

    def truth(parameters, start, move, time):
        value, slope = jax.value_and_grad(family.potential, 2)(start, 1.0, *parameters)
        potential, gradient = jax.value_and_grad(family.potential)(start + move, 1 - time, *parameters)
        return value, slope, potential, -gradient.ravel()[0]

    return jax.jit(ours), jax.jit(truth)


def eager_value(game):
    try:
        return float(jd.value(game))
    except ValueError:
        return np.nan


def search(seed, games):
    """A count of each question's outcomes, and a line for each wrong answer."""
    random, counts, lines = np.random.default_rng(seed), collections.Counter(), []
    name, is_wide = list(FAMILIES)[seed % len(FAMILIES)], seed // len(FAMILIES) % 2 == 0
    family, (ours, truth) = FAMILIES[name], answers_of(name)
    with jax.enable_x64(True):
        start = np.asarray(family.game(*np.mean(family.bounds, 1)).start)
    for _ in range(games):
        parameters = tuple(random.uniform(*np.transpose(family.bounds)).astype(np.float32).tolist())
        spread, time = family.spread(*parameters), float(random.choice(TIMES))
        move = spread * random.uniform(-1, 1, start.shape)
        with jax.enable_x64(is_wide):
            found = np.array(ours(parameters, move, time), float)
        with jax.enable_x64(True):
            expected = np.array(truth(parameters, start, move, time))
        # A derivative keeps a digit fewer, over the range of its parameter or the sheep's spread in the time to go.
        lengths = np.array([10, np.ptp(family.bounds[0]), 10, spread / 2 * np.sqrt(1 - time)])
        allowed = np.maximum(0.01 * abs(expected), 1e-3 * family.size(*parameters) / lengths)
        with jax.enable_x64(is_wide):
            found = np.append(found, eager_value(family.game(*parameters)) if np.isnan(found[0]) else found[0])
        expected, allowed = np.append(expected, expected[0]), np.append(allowed, allowed[0])
        for question, answer, right, most in zip(QUESTIONS, found, expected, allowed, strict=True):
            outcome = "refused" if np.isnan(answer) else "right" if abs(answer - right) <= most else "wrong"
            counts[question, outcome] += 1
            if outcome == "wrong":
                lines.append(f"seed {seed}, {name}, {parameters}, {move} at {time}: {question} {answer}, not {right}")
    return counts, lines


if __name__ == "__main__":
    deadline, totals = time.monotonic() + 60 * float(sys.argv[1]), collections.Counter()
    for seed in itertools.count(int(sys.argv[2]) if len(sys.argv) > 2 else 0):
        if time.monotonic() > deadline:
            break
        counts, lines = search(seed, 3 if "d=3" in list(FAMILIES)[seed % len(FAMILIES)] else 24)
        totals += counts
        refused = {question: counts[question, "refused"] for question in QUESTIONS}
        print(*lines, f"seed {seed}, {list(FAMILIES)[seed % len(FAMILIES)]}: refused {refused}", sep="\n", flush=True)
    for question in QUESTIONS:
        print(question, {outcome: totals[question, outcome] for outcome in ("right", "refused", "wrong")})
    sys.exit(any(totals[question, "wrong"] for question in QUESTIONS))
