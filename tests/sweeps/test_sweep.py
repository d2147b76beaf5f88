import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift.solvers import HighOrder
from tests import oracles

GAME = jd.Game(loss=losses.Interval(1), delta=1)


def test_the_product_of_the_axes_with_gradients():
    deltas, widths = np.array([0.5, 1, 2]), np.array([0.55, 1.05])
    axes = {"delta": deltas, "loss.half_width": widths, "rounds": [100, np.inf]}
    result = jd.sweep(GAME, axes, gradients=["delta", "loss.half_width"])
    assert result["value"].dims == tuple(axes)
    limit, discrete = result.sel(rounds=np.inf), result.sel(rounds=100, delta=2).isel({"loss.half_width": 1})
    np.testing.assert_allclose(limit["value"], oracles.interval(deltas[:, None], widths))
    slopes = oracles.central_difference(lambda widths: oracles.interval(deltas[:, None], widths), widths)
    np.testing.assert_allclose(limit["d_loss_half_width"], slopes, rtol=1e-7)

    def recursion(delta):
        return oracles.line_recursion(lambda s: 1.0 * (abs(s) > 1.05), delta, 100)

    assert discrete["value"].item() == pytest.approx(recursion(2), rel=1e-12)
    assert discrete["d_delta"].item() == pytest.approx(oracles.central_difference(recursion, 2), rel=1e-7)


def test_many_blocks_in_a_band_keep_their_order():
    deltas = np.random.default_rng(0).uniform(0, 3, 301)
    result = jd.sweep(GAME, {"rounds": [2001], "delta": deltas})["value"][0]
    expected = [oracles.line_recursion(lambda s: 1.0 * (abs(s) > 1), delta, 2001) for delta in deltas[::30]]
    np.testing.assert_allclose(result[::30], expected, rtol=1e-11)


def test_labelled_losses_norms_and_diffusions():
    rate = np.array([1, -0.5])
    game = jd.Game(loss=losses.Exponential(rate), delta=1, diffusion=np.eye(2))
    axes = {
        "loss": {"smooth": game.loss, "line": losses.Hinge()},
        "norm": {"sum": 1, "corner": jd.norms.Polytope([[0, 2]])},
        "diffusion": [np.eye(2), 2 * np.eye(2)],
    }
    result = jd.sweep(game, axes)
    np.testing.assert_allclose(result["value"].sel(loss="smooth"), np.exp(np.array([0.625, 1.25]) - [[1.5], [1]]))
    assert (result["status"].sel(loss="line") == jd.Status.BAD_INPUT).all()
    assert "is for d=1" in result.attrs["failures"]


def test_a_bad_game_spoils_no_other():
    result = jd.sweep(GAME, {"delta": [1, -1, np.nan, 15], "rounds": [100]}, gradients="delta").squeeze()
    assert result["status"].values.tolist() == [0, 1, 1, jd.Status.TOO_FEW_ROUNDS]
    np.testing.assert_allclose(result["value"], [0.0683816, np.nan, np.nan, np.nan], atol=1e-7)
    assert np.isnan(result["d_delta"]).values.tolist() == [False, True, True, True]
    assert "225 rounds" in result.attrs["failures"]


@pytest.mark.exhaustive
def test_a_tolerance_refines_only_the_games_that_need_it():
    deltas = np.array([0.1, 5])
    result = jd.sweep(GAME, {"delta": deltas}, solver=HighOrder(81), atol=1e-5)
    assert (abs(result["value"] - oracles.interval(deltas, 1)) <= 1e-5).all()
    assert (result["error_estimate"] <= 1e-5).all()


def test_a_game_too_large_gets_a_status():
    game = jd.Game(loss=losses.Ball(1), delta=0.1, steps=jd.steps.regular(4))
    assert jd.sweep(game, {"rounds": [10_000]})["status"].item() == jd.Status.TOO_LARGE


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ({"detla": [1]}, {}, "did you mean 'delta'"),
        ({"delta": [1]}, {"gradients": ["loss.width"]}, "did you mean 'half_width'"),
        ({"delta": []}, {}, "no values"),
        ({"delta": ["a"]}, {}, "must hold numbers"),
        ({"delta": np.ones(10**5), "start": np.ones(10**5)}, {}, "the limit is"),
        ({"delta": [1]}, {"solver": jd.solvers.Recursion()}, "this sweep has none"),
        ({"delta": [1]}, {"output": "result.txt"}, "must end in .nc or .csv"),
    ],
)
def test_a_wrong_call_raises(axes, options, message):
    with pytest.raises(ValueError, match=message):
        jd.sweep(GAME, axes, **options)
