"""What CMake decides, given stand-ins for NVIDIA's tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

WRITES_ITS_FLAGS = 'for last; do :; done; echo "$@" > "$last"'


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("card", "nvcc", "asked", "succeeds", "flag"),
    [
        ("echo 'GPU 0: Tesla T4'", WRITES_ITS_FLAGS, "AUTO", True, "-arch=native"),
        ("echo 'No devices were found'", WRITES_ITS_FLAGS, "AUTO", True, None),
        ("echo 'No devices were found'", WRITES_ITS_FLAGS, "ON", True, "code=[sm_75,compute_75]"),
        ("echo 'GPU 0: Tesla T4'", "exit 1", "AUTO", True, None),
        ("echo 'GPU 0: Tesla T4'", "exit 1", "ON", False, None),
    ],
)
def test_cuda_is_built_for_the_card_and_fails_only_if_asked_for(card, nvcc, asked, succeeds, flag, tmp_path):
    for name, script in {"nvidia-smi": card, "nvcc": nvcc}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"PATH": path, "PYTHON": sys.executable}
    script = Path(__file__).parents[2] / "scripts" / "build_kernels"
    built = subprocess.run([script, tmp_path, "-DJAXDRIFT_CPU=OFF", f"-DJAXDRIFT_CUDA={asked}"], env=environment)
    library = tmp_path / "kernels-cuda.so"
    assert (built.returncode == 0, library.exists()) == (succeeds, flag is not None)
    assert flag is None or flag in library.read_text()
