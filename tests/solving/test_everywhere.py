import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import binom, norm

import jaxdrift as jd
from jaxdrift import losses, solvers
from tests import oracles

FAR = np.array([-1e6, -40, -9, -2, 0.3, 1.5, 9, 40, 1e6])


@pytest.mark.exhaustive
@pytest.mark.parametrize("solver", [None, solvers.HighOrder()])
def test_flat_tails_are_answered_everywhere(solver):
    solution = jd.solve(jd.Game(loss=losses.Interval(1), delta=1), solver, times="all", region=np.inf)
    for t in (0, 0.6):
        np.testing.assert_allclose(solution.potential(FAR, t), oracles.interval(1, 1, FAR, 1 - t), atol=1e-5)
    np.testing.assert_allclose(solution.potential(FAR, 1), abs(FAR) > 1)
    np.testing.assert_allclose(solution.weights(FAR[[0, 1, -1]], 0.6), 0, atol=1e-7)
    with pytest.raises(ValueError, match="finite"):
        solution.potential(np.inf)


@pytest.mark.exhaustive
def test_a_straight_tail_keeps_its_slope():
    game = jd.Game(loss=losses.Hinge(2), delta=0.5)
    solution = jd.solve(game, solvers.HighOrder(), region=np.inf)
    z = 2 - FAR - 0.5
    np.testing.assert_allclose(solution.potential(FAR), z * norm.cdf(z) + norm.pdf(z), atol=1e-5)
    np.testing.assert_allclose(solution.weights(FAR), norm.cdf(z), atol=1e-5)


@pytest.mark.exhaustive
def test_a_discrete_game_is_answered_on_its_whole_lattice():
    game, s = jd.DiscreteGame(loss=losses.Hinge(), delta=0.2, rounds=6), np.array([-1000, -30, -2, 4, 1000])
    solution, ups = jd.solve(game, region=np.inf), np.arange(7)
    expected = np.maximum(1 - (s[:, None] + 2 * ups - 6), 0) @ binom.pmf(ups, 6, 0.6)
    np.testing.assert_allclose(solution.potential(s), expected, atol=1e-10)
    with pytest.raises(ValueError, match="lattice"):
        solution.potential(1001)


def test_unknown_tails_are_refused_by_name():
    with pytest.raises(ValueError, match="region=inf needs a (loss|game) that is"):
        jd.solve(jd.Game(loss=lambda s: jax.numpy.sin(s), delta=1), region=np.inf)


@pytest.mark.exhaustive
def test_one_time_for_all_points_equals_a_time_for_each():
    game = jd.Game(loss=losses.PiecewiseConstant([-0.6, 1.2], [1, 0, 3]), delta=1)
    solution, s = jd.solve(game, times="all"), np.random.default_rng(0).uniform(-3, 3, 17_000)
    for question in (solution.potential, solution.weights):
        np.testing.assert_allclose(question(s, 0.37), question(s, np.full(len(s), 0.37)), atol=1e-11)


def test_a_loss_of_ones_own_that_is_flat_far_away():
    own = jd.solve(jd.Game(loss=lambda s: jnp.clip(1 - s, 0, 1), delta=1), region=np.inf)
    built_in = jd.solve(jd.Game(loss=jd.losses.Monotone([0, 1]), delta=1), region=np.inf)
    points = np.array([-1e5, -9, 0, 2, 30])
    np.testing.assert_allclose(own.potential(points), built_in.potential(points), atol=1e-6)
    with pytest.raises(ValueError, match="straight, far away"):
        jd.solve(jd.Game(loss=lambda s: jnp.sin(s), delta=1), region=np.inf)


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_the_weights_of_experts_are_a_distribution_at_any_scores(count):
    random, solution = np.random.default_rng(0), jd.solve(jd.games.experts(count), times="all", region=np.inf)
    scores = random.normal(size=(200, count)) * np.geomspace(0.01, 300, 200)[:, None]
    times = 1 - random.permutation(np.geomspace(1e-4, 1, 200))
    chances = -jax.jit(jd.Solution.weights)(solution, scores, times)
    assert chances.min() >= 0
    np.testing.assert_allclose(chances.sum(1), 1, atol=1e-12)
    if count == 2:
        np.testing.assert_allclose(chances[:, 0], ndtr((scores[:, 0] - scores[:, 1]) / np.sqrt(1 - times)), atol=1e-4)
