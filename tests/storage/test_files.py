import csv
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxdrift as jd
from jaxdrift import losses


@pytest.fixture(scope="module")
def result():
    game = jd.Game(loss=losses.ZeroOne(), delta=1)
    axes = {"loss": {"=1+1": game.loss, 'δ, "quoted"': losses.ZeroOne(1), "007": losses.ZeroOne(2)}, "delta": [0.1, -1]}
    return jd.sweep(game, axes, gradients=["steps"])


@pytest.mark.parametrize("name", ["result.nc", "RESULT.CSV"])
def test_a_sweep_comes_back_whole(result, tmp_path, name):
    jd.save(result, tmp_path / name)
    xr.testing.assert_identical(jd.load(tmp_path / name), result)
    with jax.enable_x64(False):
        xr.testing.assert_identical(jd.load(tmp_path / name), result)


def test_a_label_like_a_formula_stays_text(result, tmp_path):
    jd.save(result, tmp_path / "result.csv")
    with (tmp_path / "result.csv").open(encoding="utf-8") as stream:
        assert next(csv.DictReader(stream))["loss"] == "'=1+1"


def test_a_file_is_replaced_only_when_asked(tmp_path):
    path = tmp_path / "loss.json"
    jd.save(losses.Hinge(1), path)
    with pytest.raises(FileExistsError, match="overwrite"):
        jd.save(losses.Hinge(2), path)
    assert jd.load(path).margin == 1
    jd.save(losses.Hinge(2), path, overwrite=True)
    assert jd.load(path).margin == 2


@pytest.mark.parametrize(
    "loss",
    [
        losses.ConvexMajorant(losses.ZeroOne(0.1), [-1, 0.5, 1, 2], [0.1, 0.2, 0.7]),
        losses.Monotone([-1, 0, 2], params=[1, 3]),
        losses.Lipschitz([-1, 0, 2], 2, 1, params=[1, 3]),
        eqx.nn.MLP("scalar", "scalar", 3, 2, activation=jnp.tanh, key=jax.random.key(1)),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_a_loss_loads_in_either_precision(loss, tmp_path):
    jd.save(loss, tmp_path / "loss.json")
    assert jd.load(tmp_path / "loss.json")(0.3) == loss(jnp.array(0.3))
    with jax.enable_x64(False):
        single = jd.load(tmp_path / "loss.json")(0.3)
    assert single.dtype == np.float32
    assert float(single) == pytest.approx(float(loss(jnp.array(0.3))), rel=1e-5)


def test_the_users_own_function_must_be_given_again(tmp_path):
    def scaled(s, params):
        return params["scale"] * s

    jd.save(losses.Custom(scaled, {"scale": 3}), tmp_path / "loss.json")
    with pytest.raises(ValueError, match="like="):
        jd.load(tmp_path / "loss.json")
    assert jd.load(tmp_path / "loss.json", like=losses.Custom(scaled, {"scale": 0}))(2) == 6


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", json.dumps({"format": "jaxdrift.loss", "format_version": 99}), "upgrade jaxdrift"),
        ("a.json", "[1, 2]", "not a jaxdrift loss file"),
        ("a.json", '{"format": "jaxdr', "damaged"),
        ("a.json", '{"format": "jaxdrift.loss", "format_version": 1, "loss": {"type": "Custom"}}', "damaged"),
        ("a.nc", "text", "damaged"),
        ("a.csv", "delta,value\n1,2\n", "needs one `record` cell"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        jd.load(tmp_path / name)


def test_a_table_as_a_spreadsheet_saves_it(result, tmp_path):
    path = tmp_path / "result.csv"
    jd.save(result, path)
    path.write_text(path.read_text(encoding="utf-8") + ",,,,,,\n\n", encoding="utf-8-sig", newline="\r\n")
    xr.testing.assert_identical(jd.load(path), result)


def test_reordered_rows_give_the_same_dataset(result, tmp_path):
    path = tmp_path / "result.csv"
    jd.save(result, path)
    header, *rows = path.read_text(encoding="utf-8").splitlines()
    path.write_text("\n".join([header, *rows[::-1]]), encoding="utf-8")
    xr.testing.assert_identical(jd.load(path), result)


def test_a_loss_file_with_no_type_is_named(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"format": "jaxdrift.loss", "format_version": 1, "loss": {"margin": 1}}))
    with pytest.raises(ValueError, match=r'mine\.json needs .* "type"'):
        jd.load(path)
