import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import xarray as xr

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift._sweep import blocks, ledger, sweeping
from jaxdrift._sweep.record import recorded_call
from tests.solving.games import game

GAME = jd.Game(loss=jd.losses.Interval(1), delta=1)
AXES = {"delta": np.linspace(0, 2, 300), "rounds": [1001]}
COMMAND = [sys.executable, "-m", "jaxdrift", "sweep", "--loss", "Interval(1)"]


@pytest.fixture
def solved(monkeypatch):
    """The number of games in each block that gets solved. Every block is saved at once."""
    counts, solve_group = [], sweeping.solve_group

    def counting(*arguments):
        for places, results in solve_group(*arguments):
            counts.extend([len(places)] * bool(len(places)))
            yield places, results

    monkeypatch.setattr(sweeping, "solve_group", counting)
    monkeypatch.setattr(ledger, "_SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr(blocks, "_CPU_BLOCK_UPDATES", 1)
    return counts


def fill_the_disk(monkeypatch, output, **options):
    """Run the sweep on a disk that takes the rehearsal of the output, and three blocks."""
    room = iter(range(4))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="cannot write .* No space left"):
            jd.sweep(GAME, AXES, output=output, **options)


def test_a_full_disk_loses_nothing_that_was_saved(tmp_path, monkeypatch, solved):
    output = tmp_path / "result.nc"
    fill_the_disk(monkeypatch, output)
    saved = sum(solved[:3])
    solved.clear()
    resumed = jd.sweep(GAME, AXES, output=output)
    assert sum(solved) == 300 - saved
    assert list(tmp_path.iterdir()) == [output]
    xr.testing.assert_identical(resumed, jd.sweep(GAME, AXES))


@pytest.mark.usefixtures("solved")
def test_a_different_sweep_neither_resumes_nor_replaces(tmp_path, monkeypatch):
    output, other = tmp_path / "result.csv", AXES | {"delta": AXES["delta"] + 0.01}
    fill_the_disk(monkeypatch, output)
    with pytest.raises(FileExistsError, match="different sweep"):
        jd.sweep(GAME, other, output=output)
    first = jd.sweep(GAME, AXES, output=output)
    with pytest.raises(FileExistsError, match="already exists"):
        jd.sweep(GAME, other, output=output)
    xr.testing.assert_equal(jd.sweep(GAME, AXES, output=output), first)
    xr.testing.assert_equal(jd.sweep(GAME, other, output=output, overwrite=True), jd.load(output))


@pytest.mark.exhaustive
def test_a_killed_command_resumes_to_the_identical_result(tmp_path):
    # Each kind of game has to compile, which leaves time to kill the command after its first block.
    command = [*COMMAND, "--loss", "Hinge", "--delta", "0:2:200", "--rounds", "503,inf", "-o"]
    with subprocess.Popen([*command, tmp_path / "cut.nc"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("cut.nc.partial/*.npz")):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "cut.nc").exists()
    assert list(tmp_path.glob("cut.nc.partial/*.npz"))
    for name in ("cut.nc", "whole.nc"):
        subprocess.run([*command, tmp_path / name], check=True, capture_output=True)
    xr.testing.assert_identical(jd.load(tmp_path / "cut.nc"), jd.load(tmp_path / "whole.nc"))


def test_a_second_sweep_with_the_same_output_is_refused_before_its_work(tmp_path, solved, monkeypatch):
    counting = sweeping.solve_group

    def with_a_rival(*arguments):
        with pytest.raises(FileExistsError, match="another sweep is writing"):
            jd.sweep(GAME, AXES, output=tmp_path / "a.nc")
        assert not solved
        return counting(*arguments)

    monkeypatch.setattr(sweeping, "solve_group", with_a_rival)
    jd.sweep(GAME, AXES, output=tmp_path / "a.nc")
    assert (sum(solved), os.listdir(tmp_path)) == (300, ["a.nc"])


@pytest.mark.parametrize("name", ["result.nc", "result.csv"])
def test_an_extension_solves_only_the_new_games(tmp_path, solved, name):
    output, losses = tmp_path / name, {"band": GAME.loss, "step": jd.losses.ZeroOne(), "hinge": jd.losses.Hinge()}
    jd.sweep(GAME, {"delta": np.linspace(0, 0.4, 5), "loss": {"band": GAME.loss}, "rounds": [20]}, output=output)
    solved.clear()
    other, axes = (
        jd.Game(loss=GAME.loss, delta=7),
        {"loss": {"step": losses["step"]}, "delta": [0.3, 0.25], "rounds": [20]},
    )
    grown = jd.sweep(other, axes, output=output, extend=True)
    assert sum(solved) == 12 - 5
    whole = {"delta": grown["delta"].values, "loss": {key: losses[key] for key in ("band", "step")}, "rounds": [20]}
    np.testing.assert_allclose(whole["delta"], [0, 0.1, 0.2, 0.25, 0.3, 0.4])
    solved.clear()
    xr.testing.assert_equal(jd.sweep(other, axes, output=output, extend=True), grown)
    xr.testing.assert_equal(jd.sweep(other, whole, output=output), grown)
    assert not solved
    xr.testing.assert_allclose(jd.load(output), jd.sweep(GAME, whole), rtol=1e-13)


@pytest.mark.exhaustive
def test_an_interrupted_extension_loses_nothing(tmp_path, monkeypatch, solved):
    output = tmp_path / "result.nc"
    old = jd.sweep(GAME, AXES | {"delta": np.linspace(2.5, 3, 10)}, output=output)
    solved.clear()
    fill_the_disk(monkeypatch, output, extend=True)
    xr.testing.assert_equal(jd.load(output), old)
    saved = sum(solved[:3])
    solved.clear()
    grown = jd.sweep(GAME, AXES, output=output, extend=True)
    assert (sum(solved), list(tmp_path.iterdir())) == (300 - saved, [output])
    xr.testing.assert_equal(grown.isel(delta=slice(300, None)), old)
    xr.testing.assert_allclose(grown.isel(delta=slice(300)), jd.sweep(GAME, AXES), rtol=1e-12)


def test_only_the_values_of_the_axes_may_differ_in_an_extension(tmp_path):
    def game(power=2, **changes):
        return jd.DiscreteGame(loss=lambda s: s**power, delta=0.1, rounds=4, **changes)

    output, axes = tmp_path / "result.nc", {"delta": {"low": 0.1}}
    jd.sweep(game(), axes, output=output)
    before = output.read_bytes()
    for cause, call in {
        "start is": {"game": game(start=1)},
        "may have changed": {"game": game(4)},
        "its axes are": {"axes": axes | {"start": [0]}},
        "another value for low": {"axes": {"delta": {"low": 0.2}}},
        "gradients is": {"gradients": "delta"},
    }.items():
        with pytest.raises(FileExistsError, match=cause):
            jd.sweep(**{"game": game(), "axes": axes} | call, output=output, extend=True, overwrite=True)
    assert output.read_bytes() == before
    assert jd.sweep(game(), {"delta": {"high": 0.2}}, output=output, extend=True).sizes == {"delta": 2}
    with pytest.raises(ValueError, match="needs an output"):
        jd.sweep(game(), axes, extend=True)


def test_an_axis_of_numbers_can_be_extended_by_a_schedule(tmp_path):
    output, late = tmp_path / "result.nc", jd.Schedule([0.5], [0, 2])
    jd.sweep(GAME, {"delta": [1], "rounds": [16]}, output=output)
    grown = jd.sweep(GAME, {"delta": [late], "rounds": [16]}, output=output, extend=True)
    expected = [jd.value(jd.Game(loss=GAME.loss, delta=delta).discretize(16)) for delta in (1, late)]
    np.testing.assert_allclose(grown["value"][:, 0], expected)


@pytest.mark.parametrize("axes", [{"delta": {"weak": 0.1, "strong": 0.4}}, {"loss.values": [[1, 0], [2, 0]]}])
def test_a_repeated_sweep_keeps_its_labels(axes):
    game = jd.DiscreteGame(loss=jd.losses.PiecewiseConstant([0], [1, 0]), delta=0.1, rounds=3)
    first = jd.sweep(game, axes)
    xr.testing.assert_identical(jd.sweep(**recorded_call(first, [])), first)


@pytest.mark.parametrize("release", ["version_1", "release_2"])
def test_a_released_sweep_can_be_extended(tmp_path, release):
    for stored in (Path(__file__).parents[1] / "data" / release).glob("sweep*.nc"):
        old = jd.load(output := shutil.copy(stored, tmp_path))
        call = recorded_call(old, [])
        grown = jd.sweep(**call | {"axes": call["axes"] | {"delta": [0.123]}}, output=output, extend=True)
        xr.testing.assert_equal(grown["value"].drop_sel(delta=0.123), old["value"])
    assert grown.sizes["delta"] == old.sizes["delta"] + 1


def test_a_wrong_number_from_an_unchecked_release_is_not_passed_off(tmp_path):
    steep, path = game(1 * losses.Exponential(12.0)), tmp_path / "old.nc"
    old = jd.sweep(steep, {"delta": [0.0]})
    old["value"] = old["value"] / 2
    del old.attrs["checksum"]
    jd.save(old.assign_attrs(release="0.1.0"), path)
    with pytest.raises(FileExistsError, match="1 of them fail"):
        jd.sweep(steep, {"delta": [0.0]}, output=path)
    assert jd.load(path)["value"] == old["value"]


def test_a_sweep_runs_on_a_file_system_with_no_locks(tmp_path, monkeypatch):
    def acquire(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    swept = jd.sweep(game(losses.ZeroOne()), {"delta": [0.0]}, output=tmp_path / "result.nc")
    assert swept["value"].item() == pytest.approx(0.5)
