"""The command `check`."""

import json as json_module
from typing import Annotated

import jax
import typer

from jaxdrift._checking.cases import KERNELS
from jaxdrift._checking.trials import run_trials, save_trials, trial_count
from jaxdrift._cli import options
from jaxdrift._display.progress import progress_bar
from jaxdrift._games.paths import suggestion
from jaxdrift._native import library
from jaxdrift._native.record import Machine, Trial, as_record, machine_of

_KERNEL_HELP = "Check only this, such as 'line round' or 'plane stencil 2'.  [default: all]"


def check(
    kernel: Annotated[list[str] | None, typer.Option("--kernel", metavar="NAME", help=_KERNEL_HELP)] = None,
    json: options.Json = False,
) -> None:
    """Compare each native kernel with JAX on the devices at hand, and time both.

    It exits with 1 if any disagree. On a GPU, backend="auto" then takes the kernels that were right and faster.

    \b
    Example:
      jaxdrift check --kernel 'line round'
    """
    for name in set(kernel or ()) - KERNELS.keys():
        raise ValueError(f"there is no kernel {name!r}; {suggestion(name, KERNELS)}")
    options.prepare_jax(float32=False)
    # One of each kind. With a GPU that is the default, the CPU's kernels are left to JAX_PLATFORMS=cpu.
    devices = {device.device_kind: device for device in library.default_devices()}.values()
    outcomes = [_check_device(device, kernel or list(KERNELS)) for device in devices]
    if json:
        print(json_module.dumps([as_record(*outcome) for outcome in outcomes], allow_nan=False))
    else:
        print("\n\n".join(_table(*outcome) for outcome in outcomes))
    if not all(trial.agrees for _, trials in outcomes for trial in trials):
        raise typer.Exit(1)


def _check_device(device: jax.Device, kernels: list[str]) -> tuple[Machine, list[Trial]]:
    platform = library.platform_of(device)
    if not (builds := library.runnable_builds(platform)):
        raise ValueError(f"there is nothing to check: {library.why_no_kernels(platform)}")
    target = library.register(builds[-1], platform)
    if not (kernels := [kernel for kernel in kernels if platform == "cpu" or target.fields(kernel)]):
        raise ValueError(f"there is nothing to check: {device.device_kind} has no such kernel")
    machine, trials = machine_of(device, target.file), []
    with progress_bar("Checking", sum(trial_count(target, kernel) for kernel in kernels), None) as advance:
        for kernel in kernels:
            for trial in run_trials(target, kernel, device):
                trials.append(trial)
                advance(1)
            # A fault in the next kernel may leave the card unusable.
            save_trials(machine, trials)
    return machine, trials


def _table(machine: Machine, trials: list[Trial]) -> str:
    def milliseconds(seconds: float | None) -> str:
        return "-" if seconds is None else f"{1000 * seconds:.2f}"

    rows = [("kernel", "precision", "mode", "games", "cells", "error", "ms", "JAX ms", "speedup", "")]
    for trial in trials:
        error = "not finite" if trial.error is None else f"{trial.error:.0e}"
        times = milliseconds(trial.seconds), milliseconds(trial.jax_seconds), f"{trial.speedup:.1f}"
        sizes = str(trial.games), str(trial.cells)
        rows.append((*trial[:3], *sizes, error, *times, "ok" if trial.agrees else "DISAGREES"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    heading = ", ".join(f"{name} {value}" for name, value in machine._asdict().items())
    return "\n".join([heading, *lines, f"{sum(trial.agrees for trial in trials)} of {len(trials)} trials agree."])
