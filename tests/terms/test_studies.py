"""Sweeps, tuning and the command line, on games with further terms."""

import json

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift._cli.app import app

PLAIN = jd.Game(loss=losses.Interval(1), delta=1)


class Quadratic(eqx.Module):
    scale: float

    def __call__(self, s, t):
        return self.scale * jnp.square(s)


def test_axes_add_terms_that_the_game_lacks():
    axes = {"stopping": [0, 2], "running_cost": [0, 0.5], "rounds": [16]}
    result = jd.sweep(PLAIN, axes, gradients="running_cost").squeeze()
    alone = jd.Game(loss=PLAIN.loss, delta=1, stopping=2, running_cost=0.5).discretize(16)
    assert result["value"][1, 1] == pytest.approx(float(jd.value(alone)), abs=1e-14)
    np.testing.assert_allclose(result["d_running_cost"][0], 1, atol=1e-14)


@pytest.mark.exhaustive
def test_a_sweep_over_a_modules_arrays_resumes_and_notices_an_edit(tmp_path):
    def swept(cost, **axes):
        game = jd.Game(loss=PLAIN.loss, delta=1, running_cost=cost)
        return jd.sweep(game, {"stopping": [1, "adversary"], "rounds": [9]} | axes, output=tmp_path / "costs.nc")

    result = swept(Quadratic(1.0), **{"running_cost.scale": [0, 2]})
    alone = jd.Game(loss=PLAIN.loss, delta=1, running_cost=Quadratic(2.0), stopping="adversary").discretize(9)
    assert result["value"].sel(stopping="adversary")[0, 1] == pytest.approx(float(jd.value(alone)), abs=1e-14)
    assert swept(Quadratic(1.0), **{"running_cost.scale": [0, 2]}).equals(result)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Quadratic, "__call__", lambda self, s, t: self.scale * abs(s))
        with pytest.raises(FileExistsError):
            swept(Quadratic(1.0), **{"running_cost.scale": [0, 2]})


@pytest.mark.exhaustive
def test_tune_and_design_take_the_terms():
    game = jd.Game(loss=losses.Absolute(), delta=0, stopping=2)
    assert jd.value(game, jd.tune(game, atol=1e-6)) == pytest.approx(0.47724987, abs=1e-6)

    def objective(cost):
        return (jd.value(jd.Game(loss=PLAIN.loss, delta=1, running_cost=cost).discretize(9)) - 0.5) ** 2

    assert objective(jd.design(objective, Quadratic(jnp.zeros(()))).params) < 1e-12


@pytest.mark.exhaustive
def test_the_commands_take_the_terms(tmp_path, monkeypatch):
    def run(*arguments):
        done = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_terms.py").write_text("def square(s, t):\n    return s * s\n")
    common = "--loss", "Interval(1)", "--rounds", "9", "--running-cost", "own_terms:square"
    game = jd.Game(loss=PLAIN.loss, delta=1, running_cost=Quadratic(1.0), stopping="adversary").discretize(9)
    expected = pytest.approx(float(jd.value(game)), abs=1e-14)
    assert run("solve", *common, "--stopping", "adversary", "--plot", "stops.png")["value"] == expected
    assert run("play", *common, "--stopping", "adversary", "--sheep", "10")["bound"] == expected
    swept = run("sweep", *common, "--stopping", "0,adversary", "-o", "a.csv")
    assert np.ravel(swept["value"])[1] == expected
    assert run("sweep", "a.csv", *common[-2:])["value"] == swept["value"]
