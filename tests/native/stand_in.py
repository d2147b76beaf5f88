"""The CPU threads that stand in for a GPU's thread blocks."""

import os
from pathlib import Path

from jaxdrift._native import cpu, library
from jaxdrift._native.library import Launch
from jaxdrift._native.target import Target

# scripts/sanitize builds its own.
cpu.FOLDER = Path(os.environ.get("KERNELS_UNDER_TEST", cpu.FOLDER))
FILE = cpu.FOLDER / "kernels-threads.so"


def on_threads(on_chip=True):
    """An odd number of threads to a block."""
    return Target(launch=Launch(library.load(FILE, "cpu"), threads=3, may_use_chip=on_chip))
