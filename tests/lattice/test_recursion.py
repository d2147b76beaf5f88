import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import Recursion
from tests import oracles, reference

CROSS = np.vstack([np.eye(2), -np.eye(2)])


@pytest.mark.parametrize("case", reference.each_of(reference.DISCRETE, quick=4))
def test_reference_cases(case):
    assert reference.error_of(case) < 1e-11


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([-1, 1], 0.1743778664),
        ([-1, 0, 1], 0.2817201221),
        pytest.param(np.arange(-5, 6) / 5, 0.3534370853, marks=pytest.mark.exhaustive),
    ],
)
def test_abstaining_helps_the_adversary(steps, expected):
    game = jd.DiscreteGame(loss=losses.ZeroOne(tie=1), delta=0.2, rounds=21, steps=steps)
    assert jd.value(game) == pytest.approx(expected, abs=1e-10)


@pytest.mark.exhaustive
def test_prediction_with_expert_advice():
    two = jd.DiscreteGame(loss=lambda s: abs(s) / 2, delta=0, rounds=100)
    steps = [[1, 0], [-1, 0], [0, 1], [0, -1], [1, 1], [-1, -1], [0, 0]]
    three = jd.DiscreteGame(loss=lambda s: jnp.maximum(s.max(), 0), delta=0, rounds=200, steps=steps)
    assert jd.value(two) == pytest.approx(3.9794618694, abs=1e-10)
    assert jd.value(three) / np.sqrt(200) == pytest.approx(0.5325867, abs=1e-7)


@pytest.mark.parametrize(
    ("loss", "expected"), [(losses.Interval(1, tie=0.5), 0.2171131386), (losses.ZeroOne(tie=0.5), 0.1586552491)]
)
def test_one_sided_drift(loss, expected):
    game = jd.Game(loss=loss, delta=1, norm=jd.norms.Polytope([0, 1]))
    assert jd.value(game.discretize(2500)) == pytest.approx(expected, abs=1e-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("steps", "norm"),
    [
        (np.array([[-2.0], [0], [1], [3]]), 1),
        (CROSS, 1),
        (np.array(list(itertools.product([-1.0, 1], repeat=3))), np.inf),
        (np.array([[1, 0], [0.5, 1.5], [-1.5, -1.5]]), jd.norms.Polytope([[1, 0], [0, 1], [-0.5, 0.2]])),
    ],
    ids=["line", "cross", "cube", "polytope"],
)
def test_a_round_agrees_with_linear_programs(steps, norm):
    is_polytope = isinstance(norm, jd.norms.Polytope)
    vertices = np.asarray(norm.vertices) if is_polytope else oracles.dual_vertices(norm, steps.shape[1])
    delta = 0.7 * float(jd.steps.max_delta(steps, norm))

    def looked_up(s, table):
        return table[jnp.argmin(((steps - s.reshape(1, -1)) ** 2).sum(1))]

    for table in np.random.default_rng(0).normal(size=(8, len(steps))):
        game = jd.DiscreteGame(loss=losses.Custom(looked_up, table), delta=delta, rounds=1, steps=steps, norm=norm)
        solution, best = jd.solve(game, region=0), oracles.round_value(table, steps, delta, vertices)
        weights, chances = np.ravel(solution.weights(game.start)), solution.probabilities(game.start)
        assert solution.value == pytest.approx(best, abs=1e-12)
        assert (table + steps @ weights).max() - delta * (vertices @ weights).max() == pytest.approx(best, abs=1e-12)
        np.testing.assert_allclose([chances.sum(), chances @ table], [1, best], atol=1e-12)
        np.testing.assert_allclose(chances @ steps, np.ravel(solution.drift(game.start)), atol=1e-12)


@pytest.mark.parametrize("delta", [0.3, 12])
def test_the_band_follows_the_drift_and_the_growth_of_the_loss(delta):
    game = jd.Game(loss=losses.Exponential(3), delta=delta).discretize(4001)
    expected = oracles.line_recursion(lambda s: np.exp(3 * s), delta, 4001)
    assert jd.value(game) == pytest.approx(expected, rel=1e-11, abs=0)


def test_a_band_that_is_too_narrow_fails():
    game = jd.Game(loss=losses.Square(), delta=1).discretize(400)
    with pytest.raises(ValueError, match=r"Recursion\(band="):
        jd.value(game, Recursion(band=3))


def test_steps_that_do_not_sum_to_zero():
    game = jd.DiscreteGame(loss=losses.Exponential(0.01), delta=0.1, rounds=3000, steps=[-1, 3])
    chance = (1 - 0.1) / 4
    assert jd.value(game) == pytest.approx((chance * np.exp(0.03) + (1 - chance) * np.exp(-0.01)) ** 3000, rel=1e-11)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("steps", "norm"), [(jd.steps.triangle(), 1), (CROSS, np.inf)], ids=["triangle", "cross"])
def test_gradients_keep_their_mass_where_the_norm_has_ties(steps, norm):
    def shifted(constant):
        loss = losses.Custom(lambda s, constant: losses.Box(2.1)(s) + constant, constant)
        return jd.value(jd.DiscreteGame(loss=loss, delta=0.15, rounds=21, steps=steps, norm=norm))

    assert jax.jit(jax.grad(shifted))(0.0) == pytest.approx(1, abs=1e-12)


@pytest.mark.exhaustive
def test_the_gradient_on_a_general_set_matches_finite_differences():
    def value(delta):
        return jd.value(jd.DiscreteGame(loss=losses.Logistic(), delta=delta, rounds=15, steps=[-1, 0, 2]))

    assert jax.grad(value)(0.2) == pytest.approx(oracles.central_difference(value, 0.2), rel=1e-7)


@pytest.mark.exhaustive
def test_reverse_mode_does_not_store_every_round():
    knots = np.linspace(-4, 4, 64)
    game = jd.Game(loss=losses.PiecewiseLinear(knots, np.cos(knots)), delta=1).discretize(20001)
    assert jax.jit(jax.grad(jd.value)).lower(game).compile().memory_analysis().temp_size_in_bytes < 32e6


def test_a_game_past_the_memory_limit_is_refused_with_its_need():
    game = jd.Game(loss=losses.Ball(1), delta=1, steps=jd.steps.regular(4)).discretize(1000)
    with pytest.raises(ValueError, match=r"needs at least .* GB.*memory_limit"):
        jd.value(game)
