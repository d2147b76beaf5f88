"""Files that a release wrote. They are never regenerated: a new format version adds new ones."""

import pickle
import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import xarray as xr

import jaxdrift as jd
from jaxdrift._cli.app import main
from jaxdrift._sweep import sweeping
from jaxdrift.solvers import ClosedForm, ExplicitUpwind, HighOrder, ImplicitUpwind, Radial, Recursion
from tests import oracles
from tests.storage import release_3

STORED = Path(__file__).parents[1] / "data" / "version_1"
RELEASE_2 = STORED.with_name("release_2")
RELEASE_3 = STORED.with_name("release_3")
# Another machine made the stored numbers, and NumPy's exp and log round differently with each instruction set.
LAST_PLACES = {"rtol": 1e-14, "atol": 1e-15}


def test_losses():
    majorant, mlp = jd.load(STORED / "majorant.json"), jd.load(STORED / "mlp.json")
    np.testing.assert_allclose([majorant(s) for s in (-1, 0, 1, 2)], [11 / 6, 1, 1 / 6, 0], atol=1e-14)
    assert mlp(0.5) == pytest.approx(3 * np.tanh(0.5 * 2 - 0.25) + 1)


@pytest.mark.parametrize("name", ["sweep.nc", "sweep.csv"])
def test_a_sweep_opens_and_repeats(name, tmp_path):
    result = jd.load(STORED / name)
    assert result["value"].sizes == {"loss": 2, "delta": 3, "rounds": 2}
    assert set(result.data_vars) == {"value", "status", "d_delta"}
    np.testing.assert_allclose(result["value"][1, :, 1], oracles.interval(np.array([0, 1, 5]), 1))
    assert result["status"][0, 2, 0] == jd.Status.TOO_FEW_ROUNDS
    with pytest.raises(SystemExit, match="^0$"):
        main(["sweep", str(STORED / name), "-o", str(tmp_path / "again.nc")])
    xr.testing.assert_allclose(jd.load(tmp_path / "again.nc"), result, rtol=1e-12, atol=1e-15)


def test_a_cut_sweep_resumes(tmp_path, monkeypatch):
    shutil.copytree(STORED / "journal", tmp_path / "cut.nc.partial")
    monkeypatch.setattr(sweeping, "solve_group", None)
    game = jd.Game(loss=jd.losses.Interval(1), delta=1)
    result = jd.sweep(game, {"delta": [0.5, 1]}, output=tmp_path / "cut.nc")
    np.testing.assert_allclose(result["value"], oracles.interval(np.array([0.5, 1]), 1))


def test_pickled_boosters_predict_as_they_did():
    stored = pickle.loads((STORED / "boosters.pickle").read_bytes())
    for booster, decisions in zip(stored["boosters"], stored["decisions"], strict=True):
        np.testing.assert_allclose(booster.decision_function(stored["X"]), decisions, **LAST_PLACES)


def test_games_saved_by_equinox():
    like = jd.Game(loss=jd.losses.PiecewiseConstant([0, 1], [0, 0, 0]), delta=0, norm=jd.norms.Polytope([-1, 1]))
    game, discrete = eqx.tree_deserialise_leaves(STORED / "games.eqx", (like, like.discretize(16)))
    assert jd.value(discrete) == pytest.approx(0.5894917655740639, rel=1e-13)
    # The release's own value on this grid, which was 10⁻⁶ too high.
    assert jd.value(game, jd.solvers.HighOrder(81)) == pytest.approx(0.5413338825889139, abs=1e-6)


def test_pickled_games_and_solvers_open_before_jaxdrift_is_imported(python):
    code = f"""
import pickle
game, discrete, _, recursion, high_order, *others, status = pickle.load(open({str(STORED / "objects.pickle")!r}, "rb"))
import jaxdrift as jd
assert (recursion, high_order, status) == (jd.solvers.Recursion(9), jd.solvers.HighOrder(81), jd.Status.BAD_LOSS)
print(jd.value(discrete, recursion), jd.value(game, high_order))
"""
    np.testing.assert_allclose(
        np.array(python(code).split(), float), [0.5894917655740639, 0.5413338825889139], atol=1e-6
    )


def test_what_release_2_pickled():
    stored = pickle.loads((RELEASE_2 / "objects.pickle").read_bytes())
    (line, choice, ball, cross, discrete, _), solvers = stored["games"], stored["solvers"]
    assert solvers[:3] == [HighOrder(81, backend="jax"), Radial(97, memory_limit=2), Recursion(9)]
    assert solvers[3:] == [ExplicitUpwind(41), ImplicitUpwind(41, 7), ClosedForm()]
    assert eqx.tree_equal(stored["games"], release_2_games())
    found = [jd.value(line, solvers[0]), jd.value(ball, solvers[1]), jd.value(discrete, solvers[2])]
    np.testing.assert_allclose(found, stored["values"], rtol=1e-8)
    assert (choice.hamiltonian(0, 0, -8), cross.dimension) == (-1, 2)
    assert [loss(-3.0) for loss in stored["own"]] == [-1.5, 3]
    assert (len(stored["design"].history), stored["play"].positions.shape) == (5, (3,))


def release_2_games(scale=1):
    loss = 2 * scale * jd.losses.Interval(1) + jd.losses.Hinge(0.5) - 1
    line = jd.Game(loss=loss, delta=jd.Schedule([0.5], [2, 0.5]), norm=jd.norms.Polytope([-1, 0.5]), start=0.1)
    choice = jd.Game(loss=jd.losses.ZeroOne(), delta=scale, diffusion=[[[0.25]], [[1]]])
    ball = jd.Game(loss=jd.losses.Radial(jd.losses.ClippedSquare(scale)), delta=0.5, steps=jd.steps.regular(4))
    cross = jd.Game(loss=jd.losses.Box(scale), delta=0.3, steps=[[1, 0], [-1, 0], [0, 1], [0, -1]], norm=1)
    return [line, choice, ball, cross, line.discretize(30), cross.discretize(9)]


def test_games_that_release_2_saved_by_equinox():
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(RELEASE_2 / "games.eqx", release_2_games(2)), release_2_games())


def test_boosters_that_release_2_pickled():
    stored = pickle.loads((RELEASE_2 / "boosters.pickle").read_bytes())
    (classifier, regressor, majority), X = stored["boosters"], stored["X"]
    found = classifier.predict_proba(X), regressor.predict(X), majority.decision_function(X)
    for ours, theirs in zip(found, stored["predictions"], strict=True):
        np.testing.assert_allclose(ours, theirs, **LAST_PLACES)
    np.testing.assert_allclose(stored["objective"](X.sum(1) + (X[:, 0] > 1) * 99 > 0, X[:, 0]), stored["gradients"])


@pytest.mark.parametrize("name", ["sweep.nc", "sweep.csv", "journal"])
def test_what_release_2_swept_is_not_solved_again(name, tmp_path, monkeypatch):
    output, solvers = tmp_path / name, [Recursion(), HighOrder(81)]
    if name == "journal":
        output, solvers = tmp_path / "cut.nc", solvers[:1]
        shutil.copytree(RELEASE_2 / name, tmp_path / "cut.nc.partial")
    else:
        shutil.copy(RELEASE_2 / name, output)
    monkeypatch.setattr(sweeping, "solve_group", None)
    game = jd.Game(loss=jd.losses.Interval(1), delta=1)
    result = jd.sweep(game, {"delta": [0.5, 1], "rounds": [9, np.inf]}, solver=solvers, output=output)
    np.testing.assert_allclose(result["value"][:, 1], oracles.interval(np.array([0.5, 1]), 1), atol=1e-4)


def test_what_release_3_pickled_is_what_the_same_code_builds_today():
    stored = pickle.loads((RELEASE_3 / "objects.pickle").read_bytes())
    assert stored["solvers"] == release_3.solvers()
    for game, built in zip(stored["games"], release_3.games(), strict=True):
        assert eqx.tree_equal(game, built, rtol=1e-14)
    assert eqx.tree_equal(pickle.loads(pickle.dumps(stored["games"])), stored["games"])


@pytest.mark.exhaustive
def test_the_games_that_release_3_pickled_keep_their_values():
    stored = pickle.loads((RELEASE_3 / "objects.pickle").read_bytes())
    np.testing.assert_allclose([jd.value(game) for game in stored["games"][:6]], stored["values"], rtol=1e-12)


def test_games_and_a_loss_that_release_3_saved():
    games = eqx.tree_deserialise_leaves(RELEASE_3 / "games.eqx", release_3.games(0.5))
    assert eqx.tree_equal(games, release_3.games(), rtol=1e-14)
    assert eqx.tree_equal(jd.load(RELEASE_3 / "loss.json", like=release_3.waves), games[1].loss, rtol=1e-14)


def test_boosters_that_release_3_pickled():
    stored = pickle.loads((RELEASE_3 / "boosters.pickle").read_bytes())
    for booster, predictions in zip(stored["boosters"], stored["predictions"], strict=True):
        np.testing.assert_allclose(booster.predict(stored["X"]), predictions, **LAST_PLACES)
    np.testing.assert_allclose(stored["boosters"][0].predict_proba(stored["X"]), stored["probabilities"], **LAST_PLACES)


@pytest.mark.parametrize("name", ["plain.csv", "own.nc", "solver.nc"])
def test_what_release_3_swept_is_not_solved_again(name, tmp_path, monkeypatch):
    if name != "plain.csv" and jax.__version__ != "0.10.2":
        pytest.skip("the digest of a user's code is of JAX's text for it, which changes with JAX")
    shutil.copy(RELEASE_3 / name, tmp_path)
    monkeypatch.setattr(sweeping, "solve_group", None)
    assert jd.sweep(**release_3.sweeps()[name], output=tmp_path / name).identical(jd.load(RELEASE_3 / name))
