"""What is installed and built for a card, given stand-ins for NVIDIA's tools."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import jaxdrift as jd
from jaxdrift._native import backends, cuda
from jaxdrift._native.library import NoKernels

CARD = SimpleNamespace(platform="gpu", compute_capability="8.6", client=SimpleNamespace(platform_version="cuda 13000"))
LOGS_ITS_FLAGS = '[ "$1" = --version ] && exit; for last; do :; done; echo "$@" | tee "$last" >> "$0.log"'


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def wheel(monkeypatch, tmp_path):
    """Where the wheel's nvcc would be, on a machine with a card and no toolkit."""
    for name in ("g++", "tee"):
        program(tmp_path / "bin" / name, f'exec {shutil.which(name)} "$@"')
    for name in ("CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folders = SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"])
    monkeypatch.setattr(cuda, "find_spec", lambda name: folders)
    monkeypatch.setattr(cuda, "cards", lambda: [CARD])
    monkeypatch.setattr(cuda, "load", lambda file, platform: file)
    monkeypatch.setattr(cuda, "_outcome", cuda._outcome.__wrapped__)
    monkeypatch.setattr(backends, "default_devices", lambda: (CARD,))
    backends._say_once.cache_clear()
    return tmp_path / "nvidia" / "cu13" / "bin" / "nvcc"


def test_the_wheels_nvcc_builds_each_rule_once_for_the_card(wheel):
    program(wheel, LOGS_ITS_FLAGS)
    first, again, other = (cuda.library("line round", each) for each in ("float64", "float64", "float32"))
    assert first == again != other
    assert {"-gencode=arch=compute_86,code=sm_86", "-DONLY_RULE=LineRound", "-DONLY_REAL=double"} <= set(
        first.read_text().split()
    )
    assert len(wheel.with_suffix(".log").read_text().splitlines()) == 2


def test_a_build_that_fails_gives_its_cause_and_leaves_no_file(wheel, tmp_path):
    program(wheel, "echo unsupported GNU version >&2; exit 1")
    with pytest.raises(NoKernels, match="unsupported GNU version"):
        cuda.library("line round", "float64")
    assert list((tmp_path / "jaxdrift" / "kernels").iterdir()) == []


@pytest.mark.parametrize(("missing", "cause"), [("nvcc", "need nvcc"), ("g++", "need a C.. compiler")])
def test_with_no_compiler_it_says_why_once(missing, cause, wheel, tmp_path):
    if missing == "g++":
        program(wheel, LOGS_ITS_FLAGS)
        (tmp_path / "bin" / "g++").unlink()
    with pytest.warns(RuntimeWarning, match=cause) as said:
        assert [backends.choose_target("auto", None) for _ in range(2)] == [None, None]
    assert len(said) == 1
    with pytest.raises(ValueError, match=cause):
        jd.value(jd.DiscreteGame(loss=jd.losses.Square(), delta=0, rounds=3), jd.solvers.Recursion(backend="native"))


@pytest.mark.parametrize(
    ("driver", "capabilities", "extra"),
    [
        ("580.65.06", "9.0 12.0", "cuda"),
        ("580.65.06", "9.0 7.0", "cuda12"),
        ("550.54", "8.6", "cuda12"),
        ("470.1", "8.0", ""),
        ("No devices were found", "", ""),
    ],
)
def test_the_scripts_install_the_build_that_the_driver_takes(driver, capabilities, extra, tmp_path):
    answers = f'case "$1" in *driver*) echo "{driver}" ;; *) printf "%s\\n" {capabilities} ;; esac'
    program(tmp_path / "nvidia-smi", answers)
    script = f"set -euo pipefail; source {Path(__file__).parents[2]}/scripts/_environment.sh; cuda_extra"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).strip() == extra
