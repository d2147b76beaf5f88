"""Finding the compiled kernels, and choosing between them and JAX."""

import ctypes
import functools
import signal
import warnings
from collections.abc import Set
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import jax

from jaxdrift._native.record import Trial, is_right_and_faster, machine_of, recorded_trials
from jaxdrift._validation.status import GameError

Backend = Literal["auto", "native", "jax"]

FOLDER = Path(__file__).parent
_VECTOR_BYTES = {"baseline": 16, "avx2": 32, "avx512": 64}
_REMEDIES = {"cpu": "; install it again with a C++ compiler", "cuda": "; install it again with JAXDRIFT_CUDA=ON"}
_UNCHECKED = "jaxdrift runs on JAX until its CUDA kernels have been checked on this card; run `jaxdrift check` once"


class Target(NamedTuple):
    """A library of kernels that XLA knows by this name, on this platform. If it has `trials`, a kernel runs only where
    they show it to be right and faster. Unless it is `reversible`, no checkpoints are kept for the adjoint, and the
    caller must refuse reverse mode."""

    name: str
    platform: str
    file: Path
    trials: tuple[Trial, ...] | None = None
    reversible: bool = True

    def fields(self, kernel: str) -> list[str]:
        """The names of a kernel's fields, in the order in which it reads them; none if the library lacks it."""
        listing = _loaded(self.file).jaxdrift_fields
        listing.restype = ctypes.c_char_p
        return (listing(kernel.encode()) or b"").decode().split()

    def ordered(self, kernel: str, names: Set[str]) -> list[str]:
        if set(fields := self.fields(kernel)) != names:
            raise RuntimeError("jaxdrift's kernels were built from other sources; install it again")
        return fields

    def runs(self, kernel: str, precision: str, mode: str, games: int, cells: int) -> bool:
        if self.trials is None:
            return True
        if not (trials := [trial for trial in self.trials if trial.kernel == kernel]):
            _say_once(_UNCHECKED)
        return is_right_and_faster(trials, precision, mode, games, cells)


def as_backend(backend: Backend) -> Backend:
    if not isinstance(backend, str) or backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'native' or 'jax', not {backend!r}")
    return backend


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _loaded(file: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(file))


def _file(build: str) -> Path:
    return FOLDER / f"kernels-{build}.so"


def _installed_builds(platform: str) -> list[str]:
    return [build for build in (_VECTOR_BYTES if platform == "cpu" else [platform]) if _file(build).exists()]


def _widest_vector() -> int:
    """In bytes. Merely loading a library for wider ones could be an illegal instruction."""
    return _loaded(_file("processor")).jaxdrift_vector_bytes()


def _cannot_run(build: str) -> str | None:
    try:
        if build in _VECTOR_BYTES and _VECTOR_BYTES[build] > _widest_vector():
            return f"this processor has no {build}"
        _loaded(_file(build))
    except OSError as error:
        return f"they do not load here: {error}"
    return None


@functools.cache
def runnable_builds(platform: str) -> tuple[str, ...]:
    """The installed builds that this machine can run on the platform, with the fastest last."""
    return tuple(build for build in _installed_builds(platform) if _cannot_run(build) is None)


def _built_elsewhere(platform: str) -> str | None:
    for build in _installed_builds(platform):
        if cause := _cannot_run(build):
            remedy = "install it again here, or with JAXDRIFT_PORTABLE=ON for every machine"
            return f"jaxdrift's kernels were built for another machine, and {cause}; {remedy}"
    return None


def why_no_kernels(platform: str) -> str:
    missing = f"this install of jaxdrift has no kernels for the platform {platform!r}{_REMEDIES.get(platform, '')}"
    return _built_elsewhere(platform) or missing


@functools.cache
def register(build: str, platform: str) -> Target:
    handler = jax.ffi.pycapsule(_loaded(_file(build)).jaxdrift_march)
    jax.ffi.register_ffi_target(f"jaxdrift_{build}", handler, platform={"cpu": "cpu", "cuda": "CUDA"}[platform])
    jax.ffi.register_ffi_target_as_batch_partitionable(f"jaxdrift_{build}")
    return Target(f"jaxdrift_{build}", platform, _file(build))


def kernel_summary() -> str:
    """Which kernels there are, for `jaxdrift --version`."""
    kernels = [f"CPU ({build})" for build in runnable_builds("cpu")[-1:]] + ["CUDA"] * len(runnable_builds("cuda"))
    return ", ".join(kernels) or f"none, so everything runs on JAX: {why_no_kernels('cpu')}"


def default_devices() -> tuple[jax.Device, ...]:
    """The devices of this process that new work goes to."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return tuple(jax.local_devices(backend=chosen)) if chosen is None or isinstance(chosen, str) else (chosen,)


def platform_of(device: jax.Device) -> str:
    """JAX calls AMD's cards "gpu" too, and not every card of NVIDIA's has the maker in its name."""
    return "cuda" if device.platform == "gpu" and "cuda" in device.client.platform_version.lower() else device.platform


def choose_target(
    backend: Backend, obstacle: str | None, *, unchecked: bool = False, on_gpu: bool = True
) -> Target | None:
    """The kernels to run, or None for JAX. `obstacle` says why the game has no kernel, if it has none.

    `unchecked` lets "auto" take a GPU's kernels with no record. Without `on_gpu`, the kernel is for a CPU only.
    """
    if backend == "jax":
        return None
    device = default_devices()[0]
    platform = platform_of(device)
    if obstacle is None and platform != "cpu" and not on_gpu:
        obstacle = "its kernel runs on a CPU only"
    if obstacle is not None or not runnable_builds(platform):
        if backend == "native":
            cause, kind = (why_no_kernels(platform), ValueError) if obstacle is None else (obstacle, GameError)
            raise kind(f"backend='native' has no kernel for this game: {cause}. backend='auto' falls back on JAX")
        if obstacle is None and (elsewhere := _built_elsewhere(platform)):
            _say_once(f"{elsewhere}. Until then everything runs on JAX")
        return None
    target = register(runnable_builds(platform)[-1], platform)
    if platform == "cpu":
        _loaded(target.file).jaxdrift_stop_on_interrupt(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    if backend == "native" or unchecked or platform == "cpu":
        return target
    if not (trials := recorded_trials(machine_of(device, target.file))):
        _say_once(_UNCHECKED)
    return target._replace(trials=trials) if any(trial.speedup > 1 for trial in trials) else None
