"""A plain function that only compares s with thresholds is solved as the staircase that it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._core.problem import lower
from tests import oracles
from tests.exact_search import touches


def game_of(function, parameter=1.013):
    return jd.Game(loss=jd.losses.Custom(function, parameter), delta=1)


@pytest.mark.parametrize(
    ("function", "edges"),
    [
        (lambda s, a: jnp.where(s < -0.7, 1, jnp.where(s > a, 3, 0)), [-0.7, 2]),
        (lambda s, a: abs(1 - 4 * s) / 2 >= a, [-0.75, 1.25]),
        (lambda s, a: (-s > a * jnp.array([1.0, 2, -3])).sum() ** 2, [-4, -2, 6]),
        (lambda s, a: jnp.where(s < a, 1, jnp.where(a < s, 0, 0.5)), [2]),
        (lambda s, a: a * jnp.sign(s + a), [-2]),
        (lambda s, a: (a < s - 1) & (s * a < 10), [3, 5]),
    ],
)
def test_the_thresholds_are_where_the_function_jumps(function, edges):
    loss = lower(game_of(function, 2.0)).loss
    np.testing.assert_allclose(loss.breakpoints(), edges)
    line = np.arange(-8, 8, 0.01) + 0.003
    values = np.asarray(loss.sample(jnp.asarray(line)[:, None]))
    np.testing.assert_allclose(line[1:][np.diff(values) != 0], edges, atol=0.01)
    np.testing.assert_allclose(loss.blurred(jnp.asarray(line)[:, None], jnp.full((1, 1), 1e-5)), values, atol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, a: jnp.where(s > a, s, 0),
        lambda s, a: jnp.floor(s) > a,
        lambda s, a: s.astype(int) > 0,
        lambda s, a: jnp.sin(s) > 0,
        lambda s, a: a / s > 1,
        lambda s, a: s > jnp.where(s > 0, a, -a),
        lambda s, a: s + jnp.sign(s) > a,
        lambda s, a: s == a,
        lambda s, a: (a * jnp.arange(1000.0) > s).mean(),
    ],
)
def test_no_other_function_is_taken_for_one(function):
    assert not lower(game_of(function)).loss.facts.is_staircase


def test_a_threshold_has_its_gradient_without_being_declared():
    value, gradient = jax.value_and_grad(jd.value)(game_of(lambda s, a: abs(s) > a))
    assert value == pytest.approx(oracles.interval(1, 1.013), abs=1e-7)
    assert gradient.loss.params == pytest.approx(-0.23569591, abs=2e-5)


@pytest.mark.exhaustive
def test_thresholds_that_coincide_have_no_gradient():
    game = game_of(lambda s, a: jnp.where(s < a, 1.0, 0) + jnp.where(s < 1, 1.0, 0), 1.0)
    value, gradient = jax.value_and_grad(jd.value)(game)
    assert value == pytest.approx(1, abs=1e-6)
    assert np.isnan(gradient.loss.params)
    assert gradient.delta == pytest.approx(-2 / np.sqrt(2 * np.pi), abs=1e-5)


@pytest.mark.exhaustive
def test_a_point_between_coinciding_thresholds_costs_nothing():
    game = jd.Game(loss=lambda s: jnp.where(s - 0.1 < 0.2, 1.0, 0) + jnp.where(s > 0.3, 1.0, 0), delta=6)
    assert jd.value(game) == pytest.approx(1, abs=1e-12)


@pytest.mark.exhaustive
def test_a_barrier_has_its_gradient_though_the_function_rounds_coarsely(float32):
    def value(level):
        return jd.value(jd.Game(loss=lambda s: jnp.where(100 + s > level, 1.0, 0), delta=1, stopping="adversary"))

    found = jax.value_and_grad(value)(100.1)
    np.testing.assert_allclose(found, jax.value_and_grad(touches, 2)(0.0, 1.0, 0.1, 1.0), rtol=2e-3)


def test_on_a_threshold_it_is_the_function():
    loss = lower(game_of(lambda s, a: (s >= 0) & (s < a), 1.0)).loss
    assert loss.sample(jnp.array([[0.0], [1.0]])).tolist() == [1, 0]
