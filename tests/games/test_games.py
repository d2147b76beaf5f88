import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses

INTERVAL = losses.Interval(half_width=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"diffusion": [[1, 1], [1, 1]], "loss": losses.Square()}, "diffusion must be positive definite"),
        ({"diffusion": [[1, 0.5], [0, 1]], "loss": losses.Square()}, "diffusion must be symmetric"),
        ({"diffusion": -1.0}, "diffusion must be positive definite"),
        ({"diffusion": 1.0, "steps": [-1, 1]}, "steps or diffusion, not both"),
        ({"steps": [[1, 1], [2, 2], [-3, -3]], "loss": losses.Square()}, "steps must span"),
        ({"steps": [1, 2]}, "steps must surround the origin"),
        ({"delta": -1}, "delta must be at least 0"),
        ({"delta": np.nan}, "delta must be finite"),
        ({"delta": [1, 2]}, "delta must be a single number"),
        ({"delta": "1"}, "delta must hold real numbers"),
        ({"norm": 0.5}, "norm must be"),
        ({"start": [0, 0]}, "start has 2"),
        ({"steps": jd.steps.triangle()}, "loss .* is for d=1"),
        ({"loss": lambda s: jnp.stack([s, s])}, "loss must return a scalar"),
        ({"loss": lambda s: s[2], "steps": jd.steps.triangle()}, "loss must .* take one point"),
        ({"loss": losses.Square}, "not a class"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.Game(**{"loss": INTERVAL, "delta": 1} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rounds": 0}, "rounds must be at least 1"),
        ({"rounds": 2.5}, "rounds must be a whole number"),
        ({"delta": 1.5}, "exceeds δ₀ = 1"),
        ({"steps": [1, 2]}, "steps must surround the origin"),
        ({"steps": [-1, 0, np.sqrt(2)]}, "no lattice"),
        ({"steps": np.arange(-1000, 1001)}, "over the limit of 2,000"),
    ],
)
def test_a_bad_argument_of_a_discrete_game_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.DiscreteGame(**{"loss": INTERVAL, "delta": 0.1, "rounds": 5} | arguments)


def test_too_few_rounds_names_the_least():
    game = jd.Game(loss=INTERVAL, delta=15)
    with pytest.raises(ValueError, match="at least 225 rounds.*δ₀ = 1"):
        game.discretize(100)
    assert game.discretize(225).rounds == 225


def test_every_leaf_is_a_floating_array():
    game = jd.DiscreteGame(loss=INTERVAL, delta=0, rounds=3, steps=[-1, 0, 1], norm=jd.norms.Polytope([0, 1]))
    assert all(isinstance(leaf, jax.Array) and leaf.dtype == float for leaf in jax.tree.leaves(game))


def test_discretizing_a_diffusion_keeps_it():
    diffusion = np.array([[1, 0.6], [0.6, 0.5]])
    game = jd.Game(loss=losses.Square(), delta=1, diffusion=diffusion).discretize(100)
    np.testing.assert_allclose(100 * game.steps.T @ game.steps / 3, diffusion)
    assert game.delta == 0.01


def test_games_print_as_they_are_built():
    text = repr(jd.Game(loss=INTERVAL, delta=0.5))
    assert text == "Game(loss=Interval(half_width=1, tie=0), delta=0.5, norm=2, start=0, steps=[[-1], [1]])"


@pytest.mark.parametrize("d", [1, 2, 5])
def test_regular_steps_are_unit_and_isotropic(d):
    steps = np.asarray(jd.steps.regular(d))
    np.testing.assert_allclose(steps @ steps.T, (1 + 1 / d) * np.eye(d + 1) - 1 / d, atol=1e-15)


@pytest.mark.parametrize(
    ("steps", "limits"),
    [
        (jd.steps.triangle(), [0.366025, 0.5, 0.5]),
        (jd.steps.regular(3), [0.192450, 1 / 3, 0.346410]),
        ([[1, 0], [0.5, 1.5], [-1.5, -1.5]], [0.3, 0.416025, 0.5]),
        ([[1, 0], [-1, 0], [0, 1], [0, -1]], [0.5, 0.5**0.5, 1]),
    ],
)
def test_the_exact_largest_drift(steps, limits):
    np.testing.assert_allclose([jd.steps.max_delta(steps, norm) for norm in (1, 2, np.inf)], limits, atol=1e-6)


def test_a_delta_whose_square_overflows_has_too_few_rounds():
    with pytest.raises(ValueError, match="needs at least inf rounds"):
        jd.Game(loss=jd.losses.ZeroOne(), delta=1e200).discretize(3)
