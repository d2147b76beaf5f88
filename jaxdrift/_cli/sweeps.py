"""The command `sweep`."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import jax
import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

import jaxdrift as jd
from jaxdrift._cli import options
from jaxdrift._cli.notation import as_list, names_code, read, read_loss, read_solver
from jaxdrift._cli.sweep_settings import Settings, read_file, sweep_arguments
from jaxdrift._native import backends
from jaxdrift._sweep.axes import TERMS
from jaxdrift._sweep.plain import Own, is_own
from jaxdrift._sweep.record import record_of, recorded_call
from jaxdrift.games._coefficients import Coefficient

if TYPE_CHECKING:
    import xarray as xr

_MOST_ROWS = 40


def _many(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help)


@options.takes_game(repeatable=True)
def sweep(
    flags: options.Flags,
    report: options.Report,
    *,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="A .toml file whose keys are these flags, or a result to repeat.")
    ] = None,
    rounds: Annotated[
        list[str] | None, _many("--rounds", "VALUES", "The rounds; inf, the default, is the PDE.")
    ] = None,
    axis: Annotated[list[str] | None, _many("--axis", "PATH=VALUES", "Any other axis: loss.half_width=0.5,1.")] = None,
    solver: Annotated[list[str] | None, _many("--solver", "SOLVER", options.SOLVER_HELP)] = None,
    tolerance: options.Tolerance = None,
    gradient: Annotated[list[str] | None, _many("--gradient", "PATH", "Differentiate the value in this.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save as FILE.nc or FILE.csv. A cut run resumes.")
    ] = None,
    extend: Annotated[
        bool, Option("--extend", help="Keep the output's games, and add those for other values of the same axes.")
    ] = False,
    distributed: Annotated[
        bool, Option("--distributed", help="Share the work among the tasks of a Slurm job.")
    ] = False,
    coordinator: Annotated[
        str | None, _many("--coordinator", "HOST:PORT", "Without Slurm: process 0's address.")
    ] = None,
    processes: Annotated[int | None, Option(help="With --coordinator: how many there are.")] = None,
    process_id: Annotated[int | None, Option(help="With --coordinator: which this is, from 0.")] = None,
) -> None:
    """Solve every combination of the values given, on all cores.

    For δ, the rounds and other numbers, give a list such as 0.5,1,2 or a range first:last:count. Repeat a flag for
    several losses or step sets. Flags take precedence over a file.

    \b
    Example:
      jaxdrift sweep --loss ZeroOne --loss 'Interval(1)' --delta 0:2:1024 --rounds 2001,inf -o sweep.nc
    """
    _join_cluster(distributed, coordinator, processes, process_id)
    flags |= {
        "rounds": rounds,
        "solver": solver,
        "tolerance": tolerance,
        "gradient": gradient,
        "axis": axis and _split_axes(axis),
    }
    flags = {key: value for key, value in flags.items() if value is not None and value is not False}
    if file is not None and file.suffix.lower() in (".nc", ".csv"):
        arguments = _repeated(jd.load(file), flags)
    else:
        settings = {} if file is None else read_file(file)
        settings |= flags | {"axis": settings.get("axis", {}) | flags.get("axis", {})}
        options.prepare_jax(settings.get("float32", False))
        arguments = sweep_arguments(settings, Path() if file is None or "loss" in flags else file.parent)
        output, extend = output or settings.get("output"), extend or settings.get("extend", False)
        report.overwrite |= settings.get("overwrite", False)
    report.check()

    began = time.monotonic()
    with _standard_output_aside():
        result = jd.sweep(
            **arguments,
            output=output,
            overwrite=report.overwrite,
            extend=extend,
            progress=None if report.json else True,
        )
    if jax.process_index() > 0:
        return
    if report.json:
        variables = {str(name): variable.values for name, variable in result.data_vars.items()}
        axes = {name: result[name].values for name in result["value"].dims}
        report.print(axes=axes, **variables, output=output and str(output))
    else:
        _summarise(result, time.monotonic() - began, output)
    failures = result.attrs.get("failures", "").splitlines()
    if (result["status"] != jd.Status.OK).all():
        raise ValueError(f"no game was solved. {' '.join(failures)}")
    for failure in failures:
        print(f"Warning: {failure}", file=sys.stderr)
    if report.plot:
        from jaxdrift.plot._results import in_panels

        with report.picture() as ax:
            in_panels(result, "value", None, ax, {})


def _join_cluster(distributed: bool, coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    given = [part is not None for part in (coordinator, processes, process_id)]
    if any(given) and not (all(given) and 0 <= process_id < processes):  # type: ignore[operator]
        raise ValueError("--coordinator, --processes and --process-id go together, with ids from 0 to processes − 1")
    # This service would swallow the SIGTERM with which a scheduler stops a job.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is not None:
        # Left to itself, the coordinator listens on every address of its host.
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    elif distributed:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise ValueError("--distributed found no cluster; launch with srun, or pass --coordinator") from error


@contextlib.contextmanager
def _standard_output_aside() -> Iterator[None]:
    """Gloo greets on standard output when processes first meet, which would spoil the JSON."""
    if jax.process_count() == 1:
        yield
        return
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _split_axes(texts: list[str]) -> dict[str, str]:
    axes = {}
    for text in texts:
        path, equals, values = text.partition("=")
        if not equals or path in axes:
            raise ValueError(
                f"--axis takes each PATH=VALUES once, such as loss.half_width=0.5,1, not {path + equals!r}"
            )
        axes[path] = values
    return axes


def _repeated(saved: "xr.Dataset", flags: Settings) -> dict[str, Any]:
    """The arguments of `sweep` that repeat a saved one. Its record holds no code, which is all that flags may give."""
    options.prepare_jax(record_of(saved)["precision"] == "float32")
    own = [_own_code(key, text) for key, texts in flags.items() for text in as_list(texts)]
    return recorded_call(saved, own)


def _own_code(key: str, text: Any) -> Own:
    if key == "loss":
        return read_loss(text)[1]
    if key in (*TERMS, "diffusion") and names_code(text):
        return Coefficient.of(read(text, key))
    part: Any = read_solver(text) if key == "solver" else read(text, key) if key == "norm" else None
    if is_own(part):
        return part
    raise ValueError(f"a saved sweep is repeated as it was, so it takes no {options.flag(key)} but your own code")


def _summarise(result: "xr.Dataset", seconds: float, output: Path | None) -> None:
    """A row for each game of a small sweep; otherwise the range of values along its longest axes."""
    kept = list(result["value"].dims)
    while np.prod([result.sizes[name] for name in kept]) > _MOST_ROWS:
        kept.remove(max(kept, key=result.sizes.__getitem__))
    merged = [name for name in result["value"].dims if name not in kept]
    columns = {name: result[name] for name in result.data_vars if name != "status" and result[name].ndim == len(kept)}
    if merged:
        columns = {"least value": result["value"].min(merged), "greatest value": result["value"].max(merged)}
        if "error_estimate" in result:
            columns["worst error"] = result["error_estimate"].max(merged)
    failed = result["status"] != jd.Status.OK
    if failed.any():
        columns["failed"] = failed.sum(merged)
    table = Table(box=None, header_style="bold", pad_edge=False)
    for name in (*kept, *columns):
        table.add_column(str(name), overflow="fold", no_wrap=name in columns)
    for index in np.ndindex(*(result.sizes[name] for name in kept)):
        labels = [result[name].values[entry] for name, entry in zip(kept, index, strict=True)]
        cells = [*labels, *(column.values[index] for column in columns.values())]
        table.add_row(
            *(Text(cell if isinstance(cell, str) else "-" if np.isnan(cell) else f"{cell:.7g}") for cell in cells)
        )
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    over = " and ".join(f"{result.sizes[name]:,} values of {name}" for name in merged)
    print(f"{result['value'].size:,} games in {seconds:.1f} s" + (f"; each row spans {over}." if merged else "."))
    print(_machinery())
    print(f"Saved to {output}" if output else "Not saved; pass -o FILE.nc or -o FILE.csv to keep the results.")


def _machinery() -> str:
    """The devices, and the back end that this run's programs called."""
    devices = backends.default_devices()
    place = "the CPU" if devices[0].platform == "cpu" else f"{len(devices)} × {devices[0].device_kind}"
    builds = sorted({name.split("_")[1] for name in backends.in_use})
    return f"Ran on {place}, " + (f"with the native kernels ({', '.join(builds)})." if builds else "in JAX.")
