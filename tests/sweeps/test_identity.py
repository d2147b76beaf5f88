"""Saved results are reused only when they are certainly this sweep's, whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._cli.app import main
from jaxdrift._sweep import sweeping

GAME, AXES = jd.Game(loss=jd.losses.ZeroOne(), delta=1), {"delta": [0.5, 1, 2]}


def short(loss, **more):
    return jd.DiscreteGame(loss=loss, delta=0, rounds=1, **more)


def test_an_array_inside_a_jitted_function_is_part_of_the_identity(tmp_path):
    levels = [np.ones(3)]

    def loss(s):
        table = levels[0]
        return jax.jit(lambda s: jnp.asarray(table)[1] + 0 * s)(s)

    call = {"game": short(loss), "axes": {"delta": [0]}, "output": tmp_path / "result.nc"}
    assert jd.sweep(**call)["value"] == 1
    assert jd.sweep(**call)["value"] == 1
    levels[0] = np.full(3, 9.0)
    with pytest.raises(FileExistsError, match="may have changed"):
        jd.sweep(**call)
    assert jd.sweep(**call, overwrite=True)["value"] == 9


def test_code_that_cannot_be_seen_is_never_trusted(tmp_path):
    def loss(s):
        return jax.pure_callback(np.square, s, jax.lax.stop_gradient(s), vmap_method="broadcast_all")

    call = {"game": short(loss), "axes": {"delta": [0]}, "output": tmp_path / "result.nc"}
    assert jd.sweep(**call)["value"] == 1
    with pytest.raises(FileExistsError, match="overwrite"):
        jd.sweep(**call)


def test_a_loss_is_called_only_in_its_own_dimension(tmp_path):
    shapes = set()

    def loss(s):
        shapes.add(s.shape)
        return s @ s

    for _ in range(2):
        jd.sweep(short(loss, steps=jd.steps.triangle()), {"delta": [0]}, output=tmp_path / "result.nc")
    assert shapes == {(2,)}


@pytest.mark.parametrize("suffix", [".nc", ".csv"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data.isel(delta=[0]),
        lambda data: data.isel(delta=[2, 1, 0]),
        lambda data: data.drop_vars("status"),
        lambda data: data.assign(value=2 * data["value"]),
    ],
)
def test_a_part_or_an_edit_is_not_the_sweep(edit, suffix, tmp_path):
    jd.save(edit(jd.sweep(GAME, AXES)), output := tmp_path / f"result{suffix}")
    with pytest.raises(FileExistsError, match="a part of this sweep"):
        jd.sweep(GAME, AXES, output=output)


def test_labels_are_the_decimals_that_were_meant(tmp_path):
    for axis in (np.float32([0.1, 0.3, 3.1622776e-8]), np.arange(11, dtype=np.float32) * np.float32(0.1)):
        labels = jd.sweep(GAME, {"delta": axis})["delta"].values.tolist()
        assert labels in ([0.1, 0.3, 3.1622776e-8], (np.arange(11) / 10).tolist())
    with pytest.raises(SystemExit, match="^0$"):
        main(["sweep", "--loss", "ZeroOne", "--delta", "0:1:11", "-o", str(tmp_path / "result.nc")])
    assert jd.load(tmp_path / "result.nc")["delta"].values.tolist() == (np.arange(11) / 10).tolist()


def test_an_error_is_raised_and_is_never_a_status(tmp_path, monkeypatch):
    def exhausted(group, places, *rest):
        yield from solve_group(group, places[:1], *rest)
        raise ValueError("RESOURCE_EXHAUSTED: out of memory")

    def faulty(s):
        raise ValueError("a slip in the loss")

    solve_group = sweeping.solve_group
    with monkeypatch.context() as patch:
        patch.setattr(sweeping, "solve_group", exhausted)
        with pytest.raises(ValueError, match="RESOURCE_EXHAUSTED"):
            jd.sweep(GAME, AXES, output=tmp_path / "result.nc")
    assert jd.sweep(GAME, AXES, output=tmp_path / "result.nc").identical(jd.sweep(GAME, AXES))
    with pytest.raises(ValueError, match="a slip"):
        jd.sweep(GAME, {"loss": [GAME.loss, faulty]})


@pytest.mark.parametrize(
    ("loss", "axes"),
    [
        (jd.losses.Custom(lambda s, params: params["σ"] * s, {"σ": 1.0}), {"loss.params.σ": [1, 2]}),
        (GAME.loss, {"delta": {2**31: 1.0}}),
    ],
)
def test_a_sweep_that_cannot_be_saved_is_refused_before_it_starts(loss, axes, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "solve_group", None)
    with pytest.raises(ValueError, match="could not hold"):
        jd.sweep(jd.Game(loss=loss, delta=1), axes, output=tmp_path / "result.nc")
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_a_judge_that_fails_is_refined_and_not_the_solver():
    game = jd.Game(loss=jd.losses.Absolute(), delta=25)
    result = jd.sweep(game, {"delta": [25]}, solver=jd.solvers.ExplicitUpwind(), atol=0.5)
    assert abs(result["value"].item() - 1 / 50) <= result["error_estimate"].item() <= 0.5
