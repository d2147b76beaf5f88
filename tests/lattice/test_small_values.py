"""Tails, which must be right in relative terms."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import Recursion


def majority(threshold, delta, rounds):
    return jd.DiscreteGame(loss=losses.ZeroOne(threshold, tie=1), delta=delta, rounds=rounds)


def tail(threshold, delta, rounds):
    return binom.cdf((rounds + threshold) // 2, rounds, (1 + delta) / 2)


@pytest.mark.parametrize(
    "case",
    [
        (-300, 0.0, 500),
        (0, 0.4, 2001),
        pytest.param((0, 0.1, 100_001), marks=pytest.mark.exhaustive),
        pytest.param((300, 0.75, 2001), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_binomial_tails_and_their_weights(case):
    (threshold, delta, rounds), solution = case, jd.solve(majority(*case), region=0)
    weight = (tail(threshold + 1, delta, rounds - 1) - tail(threshold - 1, delta, rounds - 1)) / 2
    np.testing.assert_allclose([solution.value, solution.weights(0, 0)], [tail(*case), weight], rtol=1e-9)
    assert 0 < solution.value < 1e-40


@pytest.mark.exhaustive
def test_a_traced_tail_is_right_or_fails_with_advice_that_works():
    thresholds = np.array([-1200.0, -500, 0, 1200])
    values = jax.vmap(lambda threshold: jd.value(majority(threshold, 0.05, 2001)))(thresholds)
    np.testing.assert_allclose(values, tail(thresholds, 0.05, 2001), rtol=1e-9)
    # A narrow band still serves a value that is not small.
    assert jd.value(majority(1200, 0.05, 2001), Recursion(13)) == pytest.approx(1, abs=1e-14)
    with pytest.raises(ValueError, match="band=") as error:
        jd.value(majority(-1200, 0.05, 2001), Recursion(13))
    band = float(re.search(r"band=([\d.]+)", str(error.value))[1])
    np.testing.assert_allclose(jd.value(majority(-1200, 0.05, 2001), Recursion(band)), values[0], rtol=1e-9)


@pytest.mark.exhaustive
def test_a_tail_of_ones_own_function():
    game = jd.DiscreteGame(loss=lambda s: jnp.where(s <= -1400, 1.0, 0), delta=0, rounds=2000)
    np.testing.assert_allclose(jd.value(game), tail(-1400, 0, 2000), rtol=1e-9)


@pytest.mark.exhaustive
def test_weights_too_small_to_square():
    """The steps' first coordinates are a game on a line, in which the 2-norm is the size of the one weight."""
    steps, loss = [[1, 0], [-1, 1], [-1, -1]], losses.HalfSpace([1, 0], -0.5)
    game = jd.DiscreteGame(loss=loss, delta=0.44, rounds=500, steps=steps, start=[310, 0])
    np.testing.assert_allclose(jd.value(game), tail(-311, 0.44, 500), rtol=1e-8)
    assert 0 < tail(-311, 0.44, 500) < 1e-130
