"""What holds for every game, on seeded random ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import solvers

SOLVERS = [solvers.Recursion(), solvers.ExplicitUpwind(201), solvers.ImplicitUpwind(101), solvers.HighOrder(161)]
RANDOM = np.random.default_rng(0)
LEVELS, DELTAS = RANDOM.uniform(-1, 1, (12, 4)), RANDOM.uniform(0, 2, 12)
RAISES = RANDOM.uniform(0, 0.5, (12, 4))

pytestmark = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)


def value(solver, levels, delta):
    game = jd.Game(loss=jd.losses.PiecewiseConstant([-0.7, 0.1, 0.9], levels), delta=delta)
    return jd.value(game.discretize(60) if isinstance(solver, solvers.Recursion) else game, solver)


@functools.cache
def batch(solver):
    return jax.jit(jax.vmap(functools.partial(value, solver)))


def test_monotone_in_the_loss(solver):
    assert (batch(solver)(LEVELS + RAISES, DELTAS) > batch(solver)(LEVELS, DELTAS)).all()


def test_decreasing_in_delta(solver):
    assert (batch(solver)(LEVELS, DELTAS + 0.5) < batch(solver)(LEVELS, DELTAS)).all()


def test_commutes_with_shifts_and_scales(solver):
    np.testing.assert_allclose(batch(solver)(3 * LEVELS + 7, DELTAS), 3 * batch(solver)(LEVELS, DELTAS) + 7, atol=1e-9)


def test_a_batch_equals_a_loop(solver):
    loop = [value(solver, levels, delta) for levels, delta in zip(LEVELS, DELTAS, strict=True)]
    np.testing.assert_allclose(batch(solver)(LEVELS, DELTAS), loop, atol=1e-11)


def test_float32_agrees_with_float64(solver):
    with jax.enable_x64(False):
        single = value(solver, LEVELS[0].copy(), DELTAS[0])
    assert single.dtype == np.float32
    assert float(single) == pytest.approx(float(batch(solver)(LEVELS, DELTAS)[0]), abs=5e-5)


@pytest.mark.exhaustive
def test_a_failed_game_spoils_only_the_gradients_that_it_reaches(solver):
    deltas = np.array([0.5, np.nan, 1.5])
    _, pull_back = jax.vjp(jax.vmap(functools.partial(value, solver), (None, 0)), LEVELS[0], deltas)
    shared, _ = pull_back(jnp.array([0.5, 0, 0.5]))
    assert shared.sum() == pytest.approx(1, abs=1e-9)
    assert np.isnan(pull_back(jnp.ones(3))[1]).tolist() == [False, True, False]
