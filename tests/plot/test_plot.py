import jax
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import jaxdrift as jd
from jaxdrift import plot
from tests import oracles

GAME = jd.Game(loss=jd.losses.Interval(1), delta=1)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_curves_show_the_potential_and_the_weights(ax):
    solution = jd.solve(GAME, times=[0.5])
    assert plot.potential(solution, ax=ax) is ax
    s, drawn = ax.lines[1].get_data()
    np.testing.assert_allclose(drawn, oracles.interval(1, 1, s, 0.5))
    assert [text.get_text()[-3:] for text in ax.get_legend().get_texts()] == ["= 0", "0.5"]
    np.testing.assert_allclose(
        plot.weights(solution, 0.5, ax=ax).lines[2].get_ydata(), solution.weights(s, 0.5), atol=1e-15
    )
    assert "weight" in ax.get_ylabel()
    with pytest.raises(ValueError, match="kept times"):
        plot.potential(solution, 0.7, ax=ax)


@pytest.mark.exhaustive
def test_the_plane(ax):
    game = jd.Game(loss=jd.losses.Ball(1), delta=1, steps=jd.steps.triangle()).discretize(20)
    solution = jd.solve(game, region=2)
    values = plot.potential(solution, ax=ax).collections[0].get_array()
    assert not np.ma.is_masked(values)
    assert values[80, 80] == pytest.approx(float(solution.value))
    assert plot.weights(solution, ax=ax).collections[1].U[-1] < 0
    play = jd.play(game, sheep=5, key=jax.random.key(0), trajectories=True)
    np.testing.assert_array_equal(
        plot.trajectories(play, solution, ax=ax).lines[2].get_xydata(), play.trajectories[:, 2]
    )
    assert plot.density(jd.density(game), ax=ax).get_ylabel() == "position $s_2$"


def test_the_bands_of_a_density_hold_their_share(ax):
    game = jd.DiscreteGame(loss=jd.losses.Square(), delta=0, rounds=100)
    plot.density(jd.density(game, times=[50]), ax=ax)
    assert ax.lines[3].get_ydata()[-1] == pytest.approx(16.45, abs=0.2)


def test_a_sweep_is_curves_or_a_map(ax):
    result = jd.sweep(GAME, {"loss.half_width": np.linspace(0.5, 2, 13), "delta": np.linspace(0, 2, 30)})
    plot.sweep(result.isel({"loss.half_width": [0, 4]}), ax=ax)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), oracles.interval(np.linspace(0, 2, 30), 1))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("delta", "value")
    np.testing.assert_array_equal(plot.sweep(result, ax=ax).collections[0].get_array(), result["value"])
    with pytest.raises(ValueError, match="did you mean 'value'"):
        plot.sweep(result, "values", ax=ax)


def test_three_axes_give_panels_and_the_estimate_a_band(ax):
    value, axes = (
        np.random.default_rng(0).random((2, 30, 5)),
        {"norm": [1, 2], "delta": np.arange(30), "start": range(5)},
    )
    result = xr.Dataset({"value": (list(axes), value), "error_estimate": (list(axes), value / 10)}, axes)
    panels = plot.sweep(result).figure.axes
    assert [panel.get_title() for panel in panels] == ["norm = 1", "norm = 2"]
    np.testing.assert_array_equal(panels[1].lines[3].get_ydata(), value[1, :, 3])
    band = panels[1].collections[3].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 7, 1]), value[1, 7, 3] * np.array([0.9, 1.1]))
    assert len(plot.sweep(result, ax=ax).lines) == 10
