"""What shows only in a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SOLVE = ["-m", "jaxdrift", "solve", "--loss", "ZeroOne", "--delta", "1", "--json"]


def test_ctrl_c_during_the_imports_is_one_line():
    # A background job ignores SIGINT, and a child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("jaxdrift"), *SOLVE[2:]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        next(line for line in process.stderr if "numpy" in line)
        process.send_signal(signal.SIGINT)
        rest = [line for line in process.stderr if not line.startswith("import time:")]
    assert (process.returncode, rest) == (130, ["Interrupted\n"])


@pytest.mark.exhaustive
def test_a_damaged_cache_is_passed_over_in_silence(tmp_path):
    def run():
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, *SOLVE], env=environment, capture_output=True, check=True)

    first, entry = run(), max(tmp_path.glob("*-cache"), key=os.path.getsize)
    entry.write_bytes(entry.read_bytes()[:50])
    second = run()
    assert (second.stdout, second.stderr) == (first.stdout, b"")


@pytest.mark.exhaustive
def test_ctrl_c_ends_a_native_loop(python):
    """Each of these would run for many minutes. The signal comes soon after the program is compiled."""
    code = """
import os, signal, threading, jax, jaxdrift as jd
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(120)
game = jd.Game(loss=jd.losses.Interval(1), delta=1)
solver = jd.solvers.Recursion(6)

def interrupt_soon(event, duration, fun_name="", **_):
    if event.endswith("backend_compile_duration") and fun_name in ("jit(_value)", "jit(on_device)"):
        threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()

jax.monitoring.register_event_duration_secs_listener(interrupt_soon)
for work in (
    lambda: float(jd.value(game.discretize(10**8), solver)),
    lambda: jd.sweep(game, {"delta": [0.5, 1, 1.5, 2, 2.5], "rounds": [10**8]}, solver=solver, progress=False),
):
    try:
        work()
    except KeyboardInterrupt:
        print("stopped")
"""
    assert python(code) == "stopped\nstopped\n"
