"""What `save` accepts, `load` gives back whole."""

import csv
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxdrift as jd


@functools.cache
def data():
    losses = {"=sum": jd.losses.ZeroOne(), "b; c": jd.losses.ZeroOne(1)}
    return jd.sweep(jd.Game(loss=losses["=sum"], delta=1), {"loss": losses, "delta": [2, 0.5, 1]}, gradients="delta")


@pytest.mark.parametrize("suffix", [".nc", ".csv"])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.sel(delta=1.0),
        lambda data: data.isel(delta=0, loss=1),
        lambda data: data.assign_coords(edge=("delta", [1, 2, 3], {"unit": "m"}), note="first"),
        lambda data: data.assign(best=data["value"].min("delta"), low=data["value"].T < 0.2),
        lambda data: data[["d_delta"]].isel(delta=[1, 1, 0]),
    ],
)
def test_a_changed_dataset_comes_back_identical(change, suffix, tmp_path):
    jd.save(change(data()), path := tmp_path / f"result{suffix}")
    xr.testing.assert_identical(jd.load(path), change(data()))


@pytest.mark.parametrize("suffix", [".nc", ".csv"])
def test_what_a_file_cannot_hold_is_refused(suffix, tmp_path):
    with pytest.raises(ValueError, match="could not hold"):
        jd.save(data().assign(value=data()["value"] * 1j), tmp_path / f"result{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_table_that_a_spreadsheet_saved_again(separator, tmp_path):
    jd.save(data(), path := tmp_path / "result.csv")
    header, *rows = csv.reader(path.read_text().splitlines())
    decimal = "," if separator == ";" else "."
    rows = [[row[0].lstrip("'"), *(f" {cell.replace('.', decimal)} " for cell in row[1:-1]), row[-1]] for row in rows]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([[f"{name.title()} " for name in header], *sorted(rows)[::-1]])
    xr.testing.assert_identical(jd.load(path), data())


def test_a_module_given_to_custom_keeps_its_weights(tmp_path):
    mlp = eqx.nn.MLP("scalar", "scalar", 2, 1, key=jax.random.key(0))
    jd.save(jd.losses.Custom(mlp), tmp_path / "loss.json")
    assert jd.load(tmp_path / "loss.json")(0.3) == pytest.approx(float(mlp(jnp.array(0.3))))
    assert np.size(jd.losses.Custom(mlp).params.layers[0].weight) == 2
