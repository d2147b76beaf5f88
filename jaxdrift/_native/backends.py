"""Choosing between a kernel and JAX."""

import functools
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import jax

from jaxdrift._native import cpu, cuda
from jaxdrift._native.library import Launch, NoKernels
from jaxdrift._native.target import Case, Target
from jaxdrift._native.trials import fault_of
from jaxdrift._numerics.checks import GameError

Backend = Literal["auto", "native", "jax"]

# A GPU's kernel gives a game to one multiprocessor, while JAX spreads it over all of them and pays for a launch in each
# step. By an H100's specification, JAX wins only with fewer games than this, each of more cells than that.
FEW_GAMES, MANY_CELLS = 16, 2**16
# The libraries that programs compiled in this process call, so that a command can say what it ran on.
in_use: set[str] = set()


class Work(NamedTuple):
    """One call of a kernel: `games` on each device, with this many `cells` in each."""

    kernel: str
    precision: str
    mode: str
    games: int
    cells: int


def as_backend(backend: Backend) -> Backend:
    if not isinstance(backend, str) or backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'native' or 'jax', not {backend!r}")
    return backend


def default_devices() -> tuple[jax.Device, ...]:
    """The devices of this process that new work goes to."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return tuple(jax.local_devices(backend=chosen)) if chosen is None or isinstance(chosen, str) else (chosen,)


def platform_of(device: jax.Device) -> str:
    """JAX calls AMD's cards "gpu" too, and not every card of NVIDIA's has the maker in its name."""
    return "cuda" if device.platform == "gpu" and "cuda" in device.client.platform_version.lower() else device.platform


def kernel_summary() -> str:
    """Which kernels there are, for `jaxdrift --version`."""
    try:
        lines = [f"native kernels: CPU ({cpu.library().name.removeprefix('jaxdrift_')})"]
    except NoKernels as cause:
        lines = [f"native kernels: none, so a CPU runs everything in JAX: {cause}"]
    try:
        lines.append(f"CUDA kernels: built at first use, by {cuda.find_nvcc()}")
    except NoKernels as cause:
        lines.append(f"CUDA kernels: none, since {cause}")
    return "\n".join(lines)


def choose_target(
    backend: Backend, obstacle: str | None, case_of: Callable[..., Case] | None = None, *, on_gpu: bool = True
) -> Target | None:
    """The back end for the default device, or None for JAX.

    `obstacle` says why the game has no kernel, if it has none. Without `on_gpu`, its kernel is for a CPU only.
    """
    platform = platform_of(default_devices()[0])
    if obstacle is None and platform != "cpu" and not (platform == "cuda" and on_gpu):
        obstacle = "its kernel runs on a CPU only" if platform == "cuda" else f"there is none for a {platform}"
    if obstacle is not None and backend == "native":
        raise GameError(_no_kernel(obstacle))
    if obstacle is not None or backend == "jax":
        return None
    target = Target(case_of, is_required=backend == "native")
    try:
        cpu.library() if platform == "cpu" else cuda.find_nvcc()
    except NoKernels as cause:
        # To install with no compiler is a choice, which needs no warning.
        if target.is_required or platform == "cuda" or cpu.installed_builds():
            _fall_back(target, str(cause))
        return None
    return target


def choose_launch(target: Target, platform: str | None, work: Work) -> Launch | None:
    """How to run this work in a program for the platform, or None for JAX."""
    if target.launch is not None:
        return target.launch
    try:
        launch = Launch(cpu.library()) if platform == "cpu" else _on_gpu(target, work) if platform == "cuda" else None
    except NoKernels as cause:
        _fall_back(target, str(cause))
        return None
    in_use.update([launch.library.name] if launch else [])
    return launch


def _on_gpu(target: Target, work: Work) -> Launch | None:
    if work.kernel not in cuda.RULES:
        return None
    # With no card the program is only being compiled, and there is nothing to check a kernel on.
    if not target.is_required and (not cuda.cards() or (work.games < FEW_GAMES and work.cells > MANY_CELLS)):
        return None
    library = cuda.library(work.kernel, work.precision)
    # The adjoint reads checkpoints that the value's kernel wrote.
    for mode in dict.fromkeys(["value", work.mode]):
        fault = fault_of(library, target.case_of, work.kernel, work.precision, mode)
        if fault is not None:
            name = f"the CUDA kernel {work.kernel!r} ({work.precision}, {mode})"
            raise NoKernels(f"{name} {fault}; please report that, with the table that `jaxdrift check` prints")
    return Launch(library, cuda.threads_for(work.cells))


def _no_kernel(cause: str) -> str:
    return f"backend='native' has no kernel for this game: {cause}. backend='auto' falls back on JAX"


def _fall_back(target: Target, cause: str) -> None:
    if target.is_required:
        raise ValueError(_no_kernel(cause))
    _say_once(f"jaxdrift runs in JAX, which is slower, because {cause}")


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
