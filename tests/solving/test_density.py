import jax
import numpy as np
import pytest
from scipy import stats

import jaxdrift as jd
from jaxdrift import losses
from tests import oracles


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "game",
    [
        jd.Game(loss=losses.PiecewiseConstant([-0.5, 1], [1, 0, 3]), delta=1).discretize(101),
        jd.DiscreteGame(loss=losses.ZeroOne(tie=1), delta=0.2, rounds=21, steps=[-1, 0, 1]),
        jd.Game(loss=losses.Box(1), delta=1, steps=jd.steps.triangle(), norm=1).discretize(30),
    ],
    ids=["line", "abstaining", "plane"],
)
def test_a_discrete_density_is_a_distribution_that_gives_the_value(game):
    density = jd.density(game, times=[7])
    assert density.expect(game.loss) == pytest.approx(float(jd.value(game)), abs=1e-12)
    for time in (7, game.rounds):
        _, chances = density.on_grid(time)
        assert chances.sum() == pytest.approx(1, abs=1e-13)


def test_a_monotone_loss_gives_a_binomial():
    game = jd.DiscreteGame(loss=losses.Exponential(-0.1), delta=0.2, rounds=30)
    nodes, chances = jd.density(game).on_grid()
    np.testing.assert_allclose(nodes, np.arange(-30, 31, 2))
    np.testing.assert_allclose(chances, stats.binom.pmf(np.arange(31), 30, 0.6), rtol=1e-12)


@pytest.mark.exhaustive
def test_the_drift_gives_the_derivative_in_the_loss_for_the_one_norm():
    game = jd.Game(loss=losses.Exponential([1, -0.5]), delta=1, steps=jd.steps.triangle(), norm=1).discretize(16)
    np.testing.assert_allclose(jd.density(game).expect(lambda s: s), [-1, 1], atol=1e-12)


def test_a_band_that_loses_sheep_fails():
    game = jd.Game(loss=losses.ZeroOne(), delta=8).discretize(400)
    with pytest.raises(ValueError, match="band"):
        jd.density(game, jd.solvers.Recursion(band=8.5))


@pytest.mark.exhaustive
def test_the_square_loss_gives_a_particle_above_a_reflecting_floor():
    game = jd.Game(loss=losses.Square(), delta=1)
    density = jd.density(game, times=[0.5])
    for time in (0.5, 1):
        nodes, values = density.on_grid(time)
        r, root = abs(nodes), np.sqrt(time)
        floor = 2 * stats.norm.pdf((r + time) / root) / root + 2 * np.exp(-2 * r) * stats.norm.cdf((time - r) / root)
        assert values.sum() * (nodes[1] - nodes[0]) == pytest.approx(1, abs=1e-11)
        np.testing.assert_allclose(2 * values[r > 0], floor[r > 0], atol=2e-3)
    assert density.expect(losses.Interval(0.7)) == pytest.approx(oracles.interval(1, 0.7), abs=1e-5)
    assert density.expect(game.loss) == pytest.approx(float(jd.value(game)), abs=1e-5)
    with pytest.raises(ValueError, match="not among the kept times"):
        density.on_grid(0.3)


@pytest.mark.exhaustive
def test_sheep_drift_even_where_the_potential_is_flat_to_rounding():
    game = jd.Game(loss=losses.ZeroOne(0.3), delta=1)
    density = jd.density(game)
    assert density.expect(game.loss) == pytest.approx(stats.norm.cdf(-0.7), abs=1e-5)
    assert density.expect(lambda s: s) == pytest.approx(1, abs=1e-4)


@pytest.mark.exhaustive
def test_a_continuous_density_in_the_plane():
    game = jd.Game(loss=losses.HalfSpace([1, -1], 0.2), delta=0.5, diffusion=[[1, 0.3], [0.3, 0.5]])
    density = jd.density(game)
    assert density.expect(game.loss) == pytest.approx(float(jd.value(game)), abs=1e-4)


def test_a_batch_of_densities_with_a_bad_game():
    def mean(delta):
        return jd.density(jd.DiscreteGame(loss=losses.Exponential(-0.1), delta=delta, rounds=10)).expect(lambda s: s)

    np.testing.assert_allclose(jax.jit(jax.vmap(mean))(np.array([0.2, 1.5])), [2, np.nan])
