"""The command `check`."""

import functools
import json as json_module
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import jax
import typer
from jaxtyping import Array

from jaxdrift._cli import options
from jaxdrift._native import backends, cpu, cuda, trials
from jaxdrift._native.library import Launch, NoKernels
from jaxdrift._native.target import Target, dimension_of
from jaxdrift._numerics.progress import progress_bar
from jaxdrift._sweep.files import stamped
from jaxdrift.games._paths import suggestion
from jaxdrift.solvers._grid import cases as grid_cases
from jaxdrift.solvers._lattice import cases as lattice_cases

CASES = {kernel: family.case_of for family in (lattice_cases, grid_cases) for kernel in family.KERNELS}
# By platform and dimension: the games in a batch, and the width of their window. The first is cut into tiles on a CPU,
# and on a GPU it is too large for a multiprocessor's own memory if it is a plane.
_BATCHES = {
    "cpu": {1: [(1, 6001), (37, 301)], 2: [(1, 221), (5, 71)]},
    "cuda": {1: [(1, 8001), (1024, 2001)], 2: [(1, 301), (256, 101)]},
}
_STEPS = {1: 400, 2: 64}
_KERNEL_HELP = "Check only this, such as 'line round' or 'plane stencil 2'.  [default: all]"


class Trial(NamedTuple):
    """One kernel beside JAX, on a batch of `games` windows of this many `cells`.

    `error` is relative, and None if either side gave no finite answer.
    """

    kernel: str
    precision: str
    mode: str
    games: int
    cells: int
    error: float | None
    agrees: bool
    seconds: float | None
    jax_seconds: float | None


def check(
    kernel: Annotated[list[str] | None, typer.Option("--kernel", metavar="NAME", help=_KERNEL_HELP)] = None,
    json: options.Json = False,
) -> None:
    """Compare each native kernel with JAX on the devices at hand, and time both.

    It exits with 1 if any disagree. Paste its table into any report about a kernel.

    \b
    Example:
      jaxdrift check --kernel 'line round'
    """
    for name in set(kernel or ()) - CASES.keys():
        raise ValueError(f"there is no kernel {name!r}; {suggestion(name, CASES)}")
    options.prepare_jax(float32=False)
    reports, agrees = [], True
    # One of each kind. With a GPU that is the default, the CPU's kernels are left to JAX_PLATFORMS=cpu.
    for device in {device.device_kind: device for device in backends.default_devices()}.values():
        try:
            found = _check_device(device, kernel or list(CASES))
        except NoKernels as cause:
            raise ValueError(f"there is nothing to check: {cause}") from cause
        machine = {"card": device.device_kind, "driver": trials.driver_of(device), "jax": jax.__version__}
        reports.append(stamped("check", **machine, trials=[trial._asdict() for trial in found]))
        agrees &= all(trial.agrees for trial in found)
        if not json:
            print(", ".join(f"{name} {value}" for name, value in machine.items()), _table(found), sep="\n")
    if json:
        print(json_module.dumps(reports, allow_nan=False))
    if not agrees:
        raise typer.Exit(1)


def _check_device(device: jax.Device, kernels: list[str]) -> list[Trial]:
    platform = backends.platform_of(device)
    kernels = [kernel for kernel in kernels if platform == "cpu" or (platform == "cuda" and kernel in cuda.RULES)]
    if not kernels:
        raise NoKernels(f"{device.device_kind} has no such kernel")
    found: list[Trial] = []
    with progress_bar("Checking", len(kernels) * len(trials.TOLERANCES), None) as advance, jax.default_device(device):
        for kernel in kernels:
            for precision in trials.TOLERANCES:
                with jax.enable_x64(precision == "float64"):
                    for games, width in _BATCHES[platform][dimension_of(kernel)]:
                        found += _run_trials(platform, kernel, precision, games, width)
                advance(1)
    return found


def _run_trials(platform: str, kernel: str, precision: str, games: int, width: int) -> Iterator[Trial]:
    """A trial in each mode. All is compiled before anything is timed."""
    dimension = dimension_of(kernel)
    case = CASES[kernel](kernel, width, _STEPS[dimension])
    inputs, cells = trials.inputs_for(case, games), math.prod(case.window[-dimension:])
    launch = (
        Launch(cpu.library()) if platform == "cpu" else Launch(cuda.library(kernel, precision), cuda.threads_for(cells))
    )
    with ThreadPoolExecutor() as pool:
        programs = {
            (mode, side): pool.submit(
                jax.jit(functools.partial(trials.in_mode, mode, case, target)).lower(inputs).compile
            )
            for mode in trials.MODES
            for side, target in (("kernel", Target(launch=launch)), ("jax", None))
        }
    for mode in trials.MODES:
        try:
            ours, seconds = _timed(programs[mode, "kernel"].result(), inputs)
            theirs, jax_seconds = _timed(programs[mode, "jax"].result(), inputs)
            error = trials.relative_error(ours, theirs)
            if launch.threads:
                error = max(error, trials.error_of_every_launch(launch.library, CASES[kernel], kernel, mode))
        except jax.errors.JaxRuntimeError as fault:
            logging.getLogger("jaxdrift").error("%s", str(fault).splitlines()[0])
            yield Trial(kernel, precision, mode, games, cells, None, False, None, None)
            continue
        agrees = error <= trials.TOLERANCES[precision]
        yield Trial(
            kernel, precision, mode, games, cells, error if error < math.inf else None, agrees, seconds, jax_seconds
        )


def _timed(program: Callable[[trials.Inputs], list[Array]], inputs: trials.Inputs) -> tuple[list[Array], float]:
    """The result, and the best of at least two runs."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.05):
        began = time.perf_counter()
        result = jax.block_until_ready(program(inputs))
        times.append(time.perf_counter() - began)
    return result, min(times)


def _table(found: list[Trial]) -> str:
    rows = [("kernel", "precision", "mode", "games", "cells", "error", "ms", "JAX ms", "speedup", "")]
    for trial in found:
        error, times = "not finite" if trial.error is None else f"{trial.error:.0e}", ("-", "-", "-")
        if trial.seconds and trial.jax_seconds:
            times = (
                f"{1e3 * trial.seconds:.2f}",
                f"{1e3 * trial.jax_seconds:.2f}",
                f"{trial.jax_seconds / trial.seconds:.1f}",
            )
        rows.append(
            (*trial[:3], str(trial.games), str(trial.cells), error, *times, "ok" if trial.agrees else "DISAGREES")
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, f"{sum(trial.agrees for trial in found)} of {len(found)} trials agree."])
