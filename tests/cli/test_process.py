"""What shows only in a process of its own."""

import os
import signal
import subprocess
import sys

from jaxdrift._cli import cache

SOLVE = ["-m", "jaxdrift", "solve", "--loss", "ZeroOne", "--delta", "1", "--json"]


def test_ctrl_c_during_the_imports_is_one_line():
    # A background job ignores SIGINT, and a child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([sys.executable, "-X", "importtime", *SOLVE], stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        next(line for line in process.stderr if "numpy" in line)
        process.send_signal(signal.SIGINT)
        rest = [line for line in process.stderr if not line.startswith("import time:")]
    assert (process.returncode, rest) == (130, ["Interrupted\n"])


def test_a_damaged_cache_is_mended_in_silence(tmp_path):
    def run():
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, *SOLVE], env=environment, capture_output=True, check=True)

    first, entry = run(), max(tmp_path.glob("*-cache"), key=os.path.getsize)
    entry.write_bytes(entry.read_bytes()[:50])
    second = run()
    assert (second.stdout, second.stderr) == (first.stdout, b"")
    assert entry.stat().st_size > 50


def test_the_cache_drops_its_oldest_entries(tmp_path, monkeypatch):
    for age in range(4):
        (tmp_path / f"{age}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{age}-cache", (0, 100 - age))
    monkeypatch.setattr(cache, "MOST_BYTES", 25)
    cache._trim(tmp_path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["0-cache", "1-cache"]
