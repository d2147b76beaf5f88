import errno
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import xarray as xr

import jaxdrift as jd
from jaxdrift._sweeps import blocks, ledger, sweeping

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


def fill_the_disk(monkeypatch, output):
    """Run the sweep on a disk that takes the rehearsal of the output, and three blocks."""
    room = iter(range(4))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="cannot write .* No space left"):
            jd.sweep(GAME, AXES, output=output)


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
