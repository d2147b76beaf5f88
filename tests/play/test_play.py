import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses

KEY = jax.random.key(0)
LINE = jd.Game(loss=losses.Interval(1), delta=1).discretize(100)
PLANE = jd.DiscreteGame(loss=losses.Ball(3), delta=0.1, rounds=30, steps=np.vstack([np.eye(2), -np.eye(2)]), norm=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("game", [LINE, PLANE], ids=["line", "plane"])
def test_many_sheep_come_close_to_the_bound(game):
    result = jd.play(game, sheep=100_000, key=KEY)
    assert result.bound - 0.01 < result.loss <= result.bound
    assert result.trajectories is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("sheep", [1, 7])
def test_a_few_sheep_meet_the_constraint_in_every_round(sheep):
    solution = jd.solve(LINE, times="all", region=0)
    for seed in range(5):
        result = jd.play(LINE, sheep=sheep, key=jax.random.key(seed), trajectories=True)
        steps = np.diff(result.trajectories, axis=0)
        weights = solution.weights(result.trajectories[:-1], np.arange(100)[:, None])
        np.testing.assert_allclose(abs(steps), 0.1)
        assert ((weights * steps - LINE.delta * abs(weights)).sum(1) >= -1e-15).all()
        assert result.loss == np.mean(np.abs(np.asarray(result.positions)) > 1.01) <= result.bound


def sacrifice(positions, weights, t, key):
    """Push the sheep of least weight the wrong way, as far as the constraint allows."""
    order = jnp.argsort(abs(weights))
    spare = jnp.cumsum(abs(weights)[order]) <= 0.45 * abs(weights).sum()
    return jnp.where(weights >= 0, 0.1, -0.1) * jnp.where(spare[jnp.argsort(order)], -1, 1)


def test_the_bound_holds_against_another_adversary():
    result = jd.play(LINE, sheep=500, key=KEY, adversary=sacrifice)
    assert 0 < result.loss <= result.bound


def test_a_worse_shepherd_does_worse():
    result = jd.play(LINE, sheep=20_000, key=KEY, shepherd=lambda positions, t: jnp.ones_like(positions))
    assert result.positions.mean() == pytest.approx(1, abs=0.01)
    assert result.loss > 0.4


@pytest.mark.parametrize(
    ("players", "message"),
    [
        ({"adversary": lambda s, w, t, key: jnp.where((w >= 0) == (t < 3), 0.1, -0.1)}, r"t = 3.*constraint \(1\)"),
        ({"adversary": lambda s, w, t, key: jnp.sign(w)}, "not one of the game's steps"),
        ({"shepherd": lambda s, t: 1 / s}, "weights are not finite"),
    ],
)
def test_an_illegal_move_is_reported(players, message):
    with pytest.raises(ValueError, match=message):
        jd.play(LINE, sheep=7, key=KEY, **players)
    result = jd.play(LINE, sheep=7, key=KEY, throw=False, **players)
    assert result.status == jd.Status.ILLEGAL_MOVE
    assert np.isnan(result.loss)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"game": jd.Game(loss=losses.Square(), delta=1)}, "discretize"),
        ({"sheep": 0}, "sheep must be at least 1"),
        ({"key": 0}, "jax.random.key"),
        ({"sheep": 10**7, "trajectories": True}, "GB of memory"),
        ({"shepherd": lambda s, t: s[:2]}, "shape of the positions"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.play(**{"game": LINE, "sheep": 7, "key": KEY} | arguments)
