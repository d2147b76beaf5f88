"""Two processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import xarray as xr

import jaxdrift as jd

GAME = jd.Game(loss=jd.losses.Interval(1), delta=1)
COMMAND = ["-m", "jaxdrift", "sweep", "--loss", "Interval(1)"]

# Process 0 stalls after its first block. Then each prints how many games of each number of rounds it solved.
STALLING = """
import sys, time, jax, numpy as np, jaxdrift as jd
from jaxdrift._sweep import ledger, sweeping
output, stall, address, rank = sys.argv[1], float(sys.argv[2]), sys.argv[4], int(sys.argv[-1])
jax.distributed.initialize(address, 2, rank)
solve_group, solved, ledger._SECONDS_BETWEEN_SAVES = sweeping.solve_group, [], -1

def stalling(*arguments):
    for places, results in solve_group(*arguments):
        yield places, results
        time.sleep(stall * (rank == 0 and len(places) and not solved))
        solved.extend(places)

sweeping.solve_group = stalling
game = jd.Game(loss=jd.losses.Interval(1), delta=1)
result = jd.sweep(game, {"delta": np.arange(10) / 5, "rounds": [100, np.inf]}, output=output, progress=False)
assert jd.load(output).equals(result)
print(np.bincount(np.array(solved, int) % 2, minlength=2).tolist())
"""


@contextlib.contextmanager
def two_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *arguments, "--coordinator", address, "--processes", "2", "--process-id"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    processes = [subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE) for rank in "01"]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def printed_by(processes):
    texts = [process.communicate(timeout=300)[0].decode() for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return texts


@pytest.mark.exhaustive
def test_two_processes_give_the_result_of_one_and_clean_json(tmp_path):
    flags = ["--delta", "0:12:13", "--rounds", "100", "--gradient", "delta", "--json", "-o", tmp_path / "two.nc"]
    with two_processes(*COMMAND, *flags) as processes:
        assert isinstance(json.loads("".join(printed_by(processes))), dict)
    one = jd.sweep(GAME, {"delta": np.arange(13.0), "rounds": [100]}, gradients="delta")
    xr.testing.assert_allclose(jd.load(tmp_path / "two.nc").squeeze("loss", drop=True), one, rtol=1e-13)


@pytest.mark.exhaustive
def test_they_share_each_kind_and_wait_longer_than_a_collective_would(tmp_path):
    with two_processes("-c", STALLING, tmp_path / "two.nc", "40") as processes:
        assert [text.splitlines()[-1] for text in printed_by(processes)] == ["[5, 5]", "[5, 5]"]


@pytest.mark.exhaustive
def test_sigterm_stops_them_and_they_resume(tmp_path):
    with two_processes("-c", STALLING, tmp_path / "two.nc", "1000") as processes:
        while processes[0].poll() is None and len(list(tmp_path.glob("*.partial/*.npz"))) < 3:
            time.sleep(0.05)
        for process in processes:
            process.terminate()
        assert processes[0].wait(60) == -signal.SIGTERM
    with two_processes("-c", STALLING, tmp_path / "two.nc", "0") as processes:
        assert sum(sum(json.loads(text.splitlines()[-1])) for text in printed_by(processes)) == 5


@pytest.mark.exhaustive
def test_the_command_ends_when_its_partner_dies(tmp_path, capfd):
    with two_processes(*COMMAND, "--delta", "0:2:20000", "--rounds", "200000", "-o", tmp_path / "two.nc") as processes:
        while processes[0].poll() is None and not list(tmp_path.glob("*.partial/*.npz")):
            time.sleep(0.05)
        processes[1].terminate()
        assert processes[0].wait(60) == 1
    assert "start them all again to resume" in capfd.readouterr().err
