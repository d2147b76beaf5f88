import jax
import numpy as np
import pytest

import jaxdrift as jd
from tests import oracles

GAME = jd.Game(loss=jd.losses.Interval(1), delta=1)


@pytest.fixture(scope="module")
def continuous():
    return jd.solve(GAME, times=[0.5, 1])


@pytest.fixture(scope="module")
def discrete():
    return jd.solve(GAME.discretize(100), times="all")


def test_queries_keep_the_shape_of_the_points(continuous):
    s = np.linspace(-2, 2, 6).reshape(2, 3)
    np.testing.assert_allclose(continuous.potential(s, 0.5), oracles.interval(1, 1, s, 0.5))
    np.testing.assert_allclose(continuous.potential(s, 1), abs(s) > 1)
    np.testing.assert_allclose(continuous.drift(s, 0.5), -np.sign(s))


@pytest.mark.parametrize(("s", "t", "message"), [(0, 0.3, "not among the kept times"), (3.5, 0, "larger region")])
def test_a_bad_query_raises_or_is_nan(continuous, s, t, message):
    with pytest.raises(ValueError, match=message):
        continuous.potential(s, t)
    answers = jax.jit(lambda s, t: continuous.potential(s, t))(np.array([s, 0.0]), np.array([t, 0.0]))
    np.testing.assert_allclose(answers, [np.nan, continuous.value])


@pytest.mark.parametrize(
    ("s", "t", "message"),
    [(0.1, 0, "not on the lattice"), (0, 0.5, "not a kept round"), (0, 100, "no move follows"), (40, 2, "outside")],
)
def test_a_discrete_solution_never_interpolates(discrete, s, t, message):
    with pytest.raises(ValueError, match=message):
        discrete.weights(s, t)


def test_discrete_weights_are_minus_the_next_slope(discrete):
    nodes, potential = discrete.on_grid(51)
    middles = (nodes[1:] + nodes[:-1]) / 2
    np.testing.assert_allclose(discrete.weights(middles, 50), -np.diff(potential) / 0.2, atol=1e-14)
    assert discrete.value == pytest.approx(0.0683816, abs=1e-7)


@pytest.mark.parametrize(
    ("norm", "expected"), [(1, [-1, 1]), (2, [-0.8, 0.6]), (np.inf, [-1, 0]), (3, [-16, 9] / np.cbrt(91) ** 2)]
)
def test_the_drift_is_a_subgradient_of_the_norm(norm, expected):
    game = jd.Game(loss=jd.losses.Exponential([0.8, -0.6]), delta=0.5, steps=jd.steps.triangle(), norm=norm)
    np.testing.assert_allclose(jd.solve(game).drift([0.1, 0.2]), 0.5 * np.array(expected), atol=1e-14)


def test_without_throw_a_failure_is_a_status():
    game = jax.tree.map(lambda leaf: -leaf if leaf is GAME.delta else leaf, GAME)
    solution = jd.solve(game, times=[0.5, 1], throw=False)
    assert solution.status == jd.Status.BAD_INPUT
    assert np.isnan([solution.value, solution.potential(0.0)]).all()


def test_a_solver_of_the_wrong_kind_is_refused():
    with pytest.raises(ValueError, match="discretize"):
        jd.solve(GAME, jd.solvers.Recursion())


def test_a_solution_prints_its_value(continuous):
    assert repr(continuous) == "Solution(value=0.09041777, status='OK', times=[0, 0.5, 1])"
