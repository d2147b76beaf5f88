"""The values were computed without jaxdrift, by a separate linear program and a separate recursion."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses

KEY = jax.random.key(0)
MAJORITY = jd.DiscreteGame(loss=losses.ZeroOne(), delta=0.2, rounds=25)
ABSTAINING = jd.DiscreteGame(loss=losses.ZeroOne(tie=1), delta=0.2, rounds=20, steps=[-1, 0, 1])


class Exponential(eqx.Module):
    rate: jax.Array

    def __call__(self, positions, t):
        return jnp.exp(-self.rate * positions)


class Hedge(eqx.Module):
    rate: jax.Array

    def __call__(self, scores, t):
        return -jax.nn.softmax(self.rate * scores, axis=1)


def uniform(positions, t):
    return jnp.ones_like(positions)


def leader(scores, t):
    leads = 1.0 * (scores == scores.max(1, keepdims=True)).astype(float)
    return -leads / leads.sum(1, keepdims=True)


def tuned_hedge(count, rounds):
    return Hedge(jnp.sqrt(8 * np.log(count) / rounds))


@pytest.mark.parametrize(
    ("game", "shepherd", "expected"),
    [
        (MAJORITY, lambda s, t: 1 / (1 + jnp.exp(s / 2)), 0.425100156804),
        (MAJORITY, Exponential(jnp.arctanh(0.2)), 0.487534640423),
        (MAJORITY, lambda s, t: jax.nn.softmax(-np.arctanh(0.2) * s), 0.487534640423),
        (MAJORITY, uniform, 20 / 26),
        (ABSTAINING, Exponential(jnp.array(0.3)), 0.730025764718),
        (jd.games.experts(2, rounds=100), tuned_hedge(2, 100), 5.550906253317),
        (jd.games.experts(2, rounds=100), leader, 25),
        (jd.games.experts(3, rounds=20), tuned_hedge(3, 20), 3.077184358719),
    ],
)
def test_known_worst_cases(game, shepherd, expected):
    assert jd.worst_case(game, shepherd) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "game",
    [
        MAJORITY,
        jd.DiscreteGame(loss=losses.Ball(1.5), delta=0.1, rounds=8, steps=jd.steps.triangle(), norm=1),
        jd.DiscreteGame(
            loss=losses.Hinge(), delta=lambda s, t: 0.3 / (1 + s * s), rounds=9, stopping=0.1, running_cost=0.02
        ),
        jd.DiscreteGame(loss=lambda s, t: abs(s) - 0.1 * t, delta=0.2, rounds=9, stopping="adversary"),
        jd.games.experts(3, rounds=6, stopping=0.2),
    ],
    ids=["line", "plane", "terms", "adversary", "experts"],
)
def test_the_minimax_weights_lose_the_value_and_no_more(game):
    solution = jd.solve(game, times="all", region=0)
    assert jd.worst_case(game, solution.weights) == pytest.approx(float(solution.value), abs=1e-9)


def by_every_history(count, rounds, shepherd):
    gains = np.array(list(itertools.product((0.0, 1.0), repeat=count)))

    @functools.cache
    def regret(scores, t):
        if t == rounds:
            return max(scores)
        weights = shepherd(np.array([scores]), t, np)[0]
        return max(regret(tuple(scores + gain), t + 1) + weights @ gain for gain in gains)

    return regret((0.0,) * count, 0)


def with_a_favourite(scores, t, xp=jnp):
    odds = xp.exp(scores) * np.array([[3.0, 1, 1]])
    return -odds / odds.sum(1, keepdims=True)


def in_proportion(scores, t, xp=jnp):
    return -(scores + 1) / (scores + 1).sum(1, keepdims=True)


@pytest.mark.parametrize("shepherd", [with_a_favourite, in_proportion])
@pytest.mark.parametrize("little_work", [0, 1e9], ids=["from the fewest states", "on all states"])
def test_a_learner_that_sees_the_order_or_the_level(shepherd, little_work, monkeypatch):
    monkeypatch.setattr("jaxdrift._studies.experts_response._LITTLE_WORK", little_work)
    found = jd.worst_case(jd.games.experts(3, rounds=6), shepherd)
    assert found == pytest.approx(by_every_history(3, 6, shepherd), abs=1e-12)


def test_gradients_in_the_strategy_and_in_the_game():
    @jax.jit
    def loss(x):
        return jd.worst_case(jd.DiscreteGame(loss=losses.Hinge(x[2]), delta=x[1], rounds=12), Exponential(x[0]))

    x, direction = np.array([0.31, 0.21, 0.4]), np.array([1, -0.7, 0.5])
    difference = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert jax.grad(loss)(x) @ direction == pytest.approx(float(difference), rel=1e-4)


def test_design_finds_the_best_rate_of_hedge():
    game = jd.games.experts(2, rounds=100)
    found = jd.design(lambda hedge: jd.worst_case(game, hedge), Hedge(jnp.array(0.5)), tolerance=1e-12)
    assert found.params.rate == pytest.approx(0.23541, abs=1e-5)
    assert found.objective == pytest.approx(5.5509061, abs=1e-7)


@pytest.mark.exhaustive
def test_weights_that_span_many_orders_of_magnitude():
    game = jd.DiscreteGame(loss=losses.Exponential(-np.arctanh(0.4)), delta=0.4, rounds=120)
    # AdaBoost's weights are minimax for its own loss.
    assert jd.worst_case(game, Exponential(jnp.arctanh(0.4))) == pytest.approx((1 - 0.4**2) ** 60, rel=1e-8)


@pytest.mark.parametrize(
    ("game", "shepherd", "message"),
    [
        (MAJORITY, lambda s, t: jnp.where(s < jnp.median(s), 1.0, 0.1), "its own position"),
        (MAJORITY, lambda s, t: jnp.exp((s.min() - s) / (1 + jnp.ptp(s))), "its own position"),
        (MAJORITY, lambda s, t: 1 / s, "not finite"),
        (jd.games.experts(2, rounds=3), lambda x, t: jax.nn.softmax(x), "do not add up to −1"),
        (jd.games.experts(9, rounds=1000), leader, "too many states"),
        (jd.games.multiclass(3, delta=0.1, rounds=3), uniform, "many classes"),
        (jd.Game(loss=losses.ZeroOne(), delta=1), uniform, "discretize"),
        (jd.DiscreteGame(loss=losses.ZeroOne(), delta=0.1, rounds=10**5), uniform, "too large beyond"),
    ],
)
def test_what_cannot_be_graded_is_refused(game, shepherd, message):
    with pytest.raises(ValueError, match=message):
        jd.worst_case(game, shepherd)


@pytest.mark.parametrize(
    ("game", "shepherd", "within"),
    [
        (MAJORITY, uniform, 0.003),
        pytest.param(ABSTAINING, Exponential(jnp.array(0.3)), 0.005, marks=pytest.mark.exhaustive),
        (jd.DiscreteGame(loss=losses.Interval(2), delta=0.1, rounds=9, stopping="adversary"), lambda s, t: -s, 0.005),
        (jd.games.experts(3, rounds=20), tuned_hedge(3, 20), 1e-9),
        (jd.games.experts(2, rounds=9, stopping="adversary", loss=lambda x, t: x.max() - 0.2 * t), leader, 1e-9),
    ],
)
def test_play_meets_the_best_response(game, shepherd, within):
    worst = jd.worst_case(game, shepherd)
    assert worst - within < jd.play(game, sheep=50_000, key=KEY, shepherd=shepherd).loss < worst + 1e-9


def test_play_asks_for_an_adversary_where_there_is_no_best_response():
    with pytest.raises(ValueError, match="pass an adversary"):
        jd.play(jd.games.multiclass(3, delta=0.1, rounds=3), sheep=5, key=KEY, shepherd=uniform)
