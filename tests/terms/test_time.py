import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtr

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift._cli.app import main
from jaxdrift.solvers import HighOrder, Sampled


def zero_one(horizon, delta=0.7):
    return jd.Game(loss=losses.ZeroOne(0.3), delta=delta, horizon=horizon)


def chance(s, left, delta=0.7):
    return ndtr((0.3 - s - delta * left) / np.sqrt(left))


@pytest.mark.parametrize("solver", [None, HighOrder()], ids=["formula", "grid"])
def test_every_time_is_on_the_scale_of_the_horizon(solver):
    solution = jd.solve(zero_one(4.0), solver, times=[3, 4])
    np.testing.assert_array_equal(solution.times, [0, 3, 4])
    np.testing.assert_allclose(
        solution.potential([0.0, -1, -1], [0, 3, 4]), [chance(0, 4), chance(-1, 1), 1], atol=1e-6
    )
    assert solution.drift(0.0, 3) == pytest.approx(0.7)
    assert solution.diffusion(0.0, 3) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"t = 2 is not among the kept times \[0, 3, 4\]"):
        solution.potential(0.0, 2)


def test_the_gradient_in_the_horizon():
    slope = (chance(0, 2 + 1e-6) - chance(0, 2 - 1e-6)) / 2e-6
    assert jax.grad(jd.value)(zero_one(2.0)).horizon == pytest.approx(slope, rel=1e-7)
    at_one = jax.jit(jax.grad(lambda horizon: jd.solve(zero_one(horizon), HighOrder(161), times=[1]).potential(0.0, 1)))
    assert at_one(3.0) == pytest.approx(slope, rel=1e-3)


def test_terms_and_rounds_keep_the_scale():
    delta = jd.Schedule([1.5], [0.4, 0])
    game = jd.Game(loss=lambda s, t: t - s, delta=delta, running_cost=lambda s, t: t, horizon=3)
    assert jd.value(game, HighOrder(81)) == pytest.approx(3 - 0.6 + 4.5, abs=1e-3)
    assert jd.value(game.discretize(10)) == pytest.approx(3 - 0.6 + 0.3 * 0.3 * 45, abs=1e-12)


def test_a_density_keeps_the_scale():
    sheep = jd.density(jd.Game(loss=losses.Square(), delta=0, horizon=4), HighOrder(81), times=[3])
    np.testing.assert_array_equal(sheep.times, [0, 3, 4])
    assert sheep.expect(lambda s, t: s * s + t, 3) == pytest.approx(6, abs=1e-3)


def test_a_sweep_over_horizons_is_stored(tmp_path, capsys):
    result = jd.sweep(zero_one(None), {"horizon": [0.5, 2]}, gradients="horizon", output=tmp_path / "a.nc")
    np.testing.assert_allclose(result["value"], chance(0, np.array([0.5, 2])))
    assert result["d_horizon"][1] == pytest.approx(float(jax.grad(jd.value)(zero_one(2.0)).horizon))
    assert jd.load(tmp_path / "a.nc").identical(result)
    with pytest.raises(SystemExit):
        main(["solve", "--loss", "ZeroOne(0.3)", "--delta", "0.7", "--horizon", "2"])
    assert f"{chance(0, 2):.7g}" in capsys.readouterr().out


def anytime(count, rounds, constant):
    loss = losses.Custom(lambda scores, t, constant: scores.max() - constant * jnp.sqrt(t), constant)
    return jd.games.experts(count, rounds=rounds, loss=loss, stopping="adversary")


@pytest.mark.parametrize(
    ("game", "expected"), [(anytime(2, 10, 0.5), 0.029965152834), (anytime(3, 12, 0.6), 0.186626549879)]
)
def test_anytime_bounds(game, expected):
    assert jd.value(game) == pytest.approx(expected, abs=1e-9)


def test_a_loss_of_the_time_is_swept_and_stored(tmp_path):
    game = anytime(2, 10, 0.5)
    result = jd.sweep(game, {"loss.params": [0.5, 0.5159, 0.5160]}, gradients="loss.params", output=tmp_path / "a.csv")
    assert result["value"][0] == pytest.approx(0.029965152834, abs=1e-9)
    assert result["value"][2] == 0 < result["value"][1]
    assert 0.5159 - result["value"][1] / result["d_loss_params"][1] == pytest.approx(0.515960, abs=1e-6)
    jd.save(game.loss, tmp_path / "loss.json")
    assert jd.load(tmp_path / "loss.json", like=anytime(2, 10, 9).loss)(jnp.array([3.0, 0]), 4.0) == 2


def put(horizon=1.0, **more):
    def discounted(s, t):
        return jnp.exp(-0.06 * t) * jnp.maximum(40 - jnp.exp(s), 0)

    return jd.Game(loss=discounted, delta=0, start=np.log(36), drift=0.04, diffusion=0.04, horizon=horizon, **more)


def test_the_american_put():
    assert jd.value(put(stopping="adversary")) == pytest.approx(4.48668, abs=1e-4)


def test_a_random_end_pays_the_loss_of_its_time():
    game = jd.Game(loss=lambda s, t: t * s * s, delta=0, stopping=1.0)
    assert jd.value(game, HighOrder(161)) == pytest.approx(2 - 4 / np.e, abs=1e-4)
    ends, chance = np.arange(21), -np.expm1(-1 / 20)
    chances = (1 - chance) ** ends * np.where(ends < 20, chance, 1)
    rounds = game.discretize(20)
    assert jd.value(rounds) == pytest.approx(chances @ (ends / 20) ** 2, abs=1e-12)
    assert jd.density(rounds).expect(rounds.loss) == pytest.approx(chances @ (ends / 20) ** 2, abs=1e-12)


@pytest.mark.exhaustive
def test_a_barrier_that_moves():
    game = jd.Game(loss=lambda s, t: jnp.where(s > 1 + t / 2, 1.0, 0.0), delta=0, stopping="adversary")
    assert jd.value(game) == pytest.approx(ndtr(-1.5) + np.exp(-1) * ndtr(-0.5), rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: zero_one(0), "horizon must be positive"),
        (lambda: jd.solve(zero_one(2.0), times=[3]), r"times must lie in \[0, 2\]"),
        (lambda: zero_one(2.0, jd.Schedule([3], [1, 0])), r"in \[0, 2\]"),
        (lambda: jd.value(jd.games.experts(2, stopping="adversary")), "give the game rounds"),
        (lambda: jd.value(put(stopping=1.0), Sampled()), "a loss of the time"),
        (lambda: jd.density(put(stopping=1.0)), "a loss of the time"),
    ],
)
def test_what_cannot_be_solved_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
