"""Finding the compiled kernels, and choosing between them and JAX."""

import ctypes
import functools
from collections.abc import Set
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from jaxdrift._validation.status import GameError

Backend = Literal["auto", "native", "jax"]

FOLDER = Path(__file__).parent
_BY_VECTOR_BYTES = {16: "baseline", 32: "avx2", 64: "avx512"}
# The CUDA kernels have been run only on CPU threads, so "auto" leaves them alone.
_CHECKED_PLATFORMS = ("cpu",)


class Target(NamedTuple):
    """A library of kernels that XLA knows by this name, on this platform."""

    name: str
    platform: str
    file: Path

    def fields_of(self, rule: str, given: Set[str]) -> list[str]:
        """The names of a rule's fields, in the order in which its kernel reads them."""
        listing = ctypes.CDLL(str(self.file)).jaxdrift_fields
        listing.restype = ctypes.c_char_p
        names = (listing(rule.encode()) or b"").decode().split()
        if set(names) != given:
            raise RuntimeError("jaxdrift's kernels were built from other sources; install it again")
        return names


def as_backend(backend: Any) -> Backend:
    if not isinstance(backend, str) or backend not in ("auto", "native", "jax"):
        raise ValueError(f"backend must be 'auto', 'native' or 'jax', not {backend!r}")
    return backend  # type: ignore[return-value]


def _file(build: str) -> Path:
    return FOLDER / f"kernels-{build}.so"


@functools.cache
def runnable_builds(platform: str) -> tuple[str, ...]:
    """The installed builds that this machine can run on the platform, with the fastest last."""
    builds = [platform]
    if platform == "cpu" and _file("processor").exists():
        widest = ctypes.CDLL(str(_file("processor"))).jaxdrift_vector_bytes()
        builds = [build for size, build in _BY_VECTOR_BYTES.items() if size <= widest]
    return tuple(build for build in builds if _file(build).exists())


@functools.cache
def register(build: str, platform: str) -> Target:
    handler = jax.ffi.pycapsule(ctypes.CDLL(str(_file(build))).jaxdrift_march)
    jax.ffi.register_ffi_target(f"jaxdrift_{build}", handler, platform={"cpu": "cpu", "cuda": "CUDA"}[platform])
    return Target(f"jaxdrift_{build}", platform, _file(build))


def kernel_summary() -> str:
    """Which kernels there are, for `jaxdrift --version`."""
    cpu = runnable_builds("cpu")
    kernels = [f"CPU ({cpu[-1]})"] if cpu else []
    kernels += ["CUDA (with backend='native')"] * len(runnable_builds("cuda"))
    return ", ".join(kernels) or "none, so everything runs on JAX"


def default_devices() -> tuple[Any, ...]:
    """The devices of this process that new work goes to."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return tuple(jax.local_devices(backend=chosen)) if chosen is None or isinstance(chosen, str) else (chosen,)


def choose_target(
    backend: Backend, obstacle: str | None, *, unchecked: bool = False, on_gpu: bool = True
) -> Target | None:
    """The kernels to run, or None for JAX. `obstacle` says why the game has no kernel, if it has none.

    `unchecked` lets "auto" take kernels that have not been checked on this kind of device.
    """
    if backend == "jax":
        return None
    device = default_devices()[0]
    platform = "cuda" if device.platform == "gpu" and "NVIDIA" in device.device_kind else device.platform
    if obstacle is None and platform != "cpu" and not on_gpu:
        obstacle = "its kernel runs on a CPU only"
    kind = ValueError if obstacle is None else GameError
    if obstacle is None and not runnable_builds(platform):
        remedy = {"cpu": "; install it again with a C++ compiler", "cuda": "; install it again with nvcc on the PATH"}
        obstacle = f"this install of jaxdrift has no kernels for the platform {platform!r}{remedy.get(platform, '')}"
    if obstacle is not None and backend == "native":
        raise kind(f"backend='native' has no kernel for this game: {obstacle}. backend='auto' falls back on JAX")
    if obstacle is not None or (backend == "auto" and not unchecked and platform not in _CHECKED_PLATFORMS):
        return None
    return register(runnable_builds(platform)[-1], platform)
