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
from jaxdrift._cli.notation import names_code, read_loss, read_norm, read_solver, read_term
from jaxdrift._cli.output import check_picture, picture, report
from jaxdrift._cli.sweep_settings import FUNCTIONS, Settings, read_file, sweep_arguments
from jaxdrift._native import backends
from jaxdrift._sweep.plain import is_own
from jaxdrift._sweep.record import record_of, recorded_call
from jaxdrift.games._coefficients import Coefficient

if TYPE_CHECKING:
    import xarray as xr

_MOST_ROWS = 40


def _many(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help)


@options.takes_game(repeatable=tuple(options.GAME_FLAGS.keys() - {"start", "drift"}))
def sweep(
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="A .toml file whose keys are these flags, or a result to repeat.")
    ] = None,
    loss: Annotated[list[str] | None, _many("--loss", "LOSS", options.LOSS_HELP)] = None,
    delta: Annotated[list[str] | None, _many("--delta", "VALUES", "The drift δ.  [default: 1]")] = None,
    rounds: Annotated[
        list[str] | None, _many("--rounds", "VALUES", "The rounds; inf, the default, is the PDE.")
    ] = None,
    flags: options.Flags = options.NO_FLAGS,
    axis: Annotated[list[str] | None, _many("--axis", "PATH=VALUES", "Any other axis: loss.half_width=0.5,1.")] = None,
    solver: Annotated[list[str] | None, _many("--solver", "SOLVER", options.SOLVER_HELP)] = None,
    tolerance: options.Tolerance = None,
    gradient: Annotated[list[str] | None, _many("--gradient", "PATH", "Differentiate the value in this.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save as FILE.nc or FILE.csv. A cut run resumes.")
    ] = None,
    plot: options.Plot = None,
    overwrite: options.Overwrite = False,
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
    float32: options.Float32 = False,
    json: options.Json = False,
) -> None:
    """Solve every combination of the values given, on all cores.

    VALUES are a list such as 0.5,1,2 or a range first:last:count. Repeat a flag for several losses or step sets. Flags
    take precedence over a file.

    \b
    Example:
      jaxdrift sweep --loss ZeroOne --loss 'Interval(1)' --delta 0:2:1024 --rounds 2001,inf -o sweep.nc
    """
    _join_cluster(distributed, coordinator, processes, process_id)
    given = {"loss": loss, "delta": delta, "rounds": rounds, "solver": solver, "tolerance": tolerance, **flags}
    given |= {"gradient": gradient, "axis": _split_axes(axis) or None, "float32": float32}
    given = {key: value for key, value in given.items() if value is not None and value is not False}
    settings, arguments = _arguments(file, given)
    output, overwrite = output or settings.get("output"), overwrite or settings.get("overwrite", False)
    extend = extend or settings.get("extend", False)
    check_picture(plot, overwrite)

    began = time.monotonic()
    with _standard_output_aside():
        result = jd.sweep(
            **arguments, output=output, overwrite=overwrite, extend=extend, progress=None if json else True
        )
    if jax.process_index() > 0:
        return
    if json:
        variables = {str(name): variable.values for name, variable in result.data_vars.items()}
        axes = {name: result[name].values for name in result["value"].dims}
        report({"axes": axes, **variables, "output": output and str(output)}, as_json=True)
    else:
        _summarise(result, time.monotonic() - began, output)
    failures = result.attrs.get("failures", "").splitlines()
    if (result["status"] != jd.Status.OK).all():
        raise ValueError(f"no game was solved. {' '.join(failures)}")
    for failure in failures:
        print(f"Warning: {failure}", file=sys.stderr)
    if plot is not None:
        from jaxdrift.plot._sweeps import in_panels

        with picture(plot, overwrite) as ax:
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


def _split_axes(texts: list[str] | None) -> dict[str, str]:
    axes = {}
    for path, equals, values in (text.partition("=") for text in texts or []):
        if not equals or path in axes:
            raise ValueError(
                f"--axis takes each PATH=VALUES once, such as loss.half_width=0.5,1, not {path + equals!r}"
            )
        axes[path] = values
    return axes


def _arguments(file: Path | None, flags: Settings) -> tuple[Settings, dict[str, Any]]:
    if file is not None and file.suffix.lower() in (".nc", ".csv"):
        given = {key: flags[key] if key != "drift" else [flags[key]] for key in flags.keys() & FUNCTIONS}
        code = {key: texts for key, texts in given.items() if all(map(names_code, texts))}
        if changes := sorted(flags.keys() - {"loss", "norm", "solver", *code}):
            raise ValueError(f"a saved sweep is repeated as it was, so it takes no --{changes[0].replace('_', '-')}")
        saved = jd.load(file)
        options.prepare_jax(record_of(saved)["precision"] == "float32")
        own: list[Any] = [*map(read_norm, flags.get("norm", [])), *map(read_solver, flags.get("solver", []))]
        if not all(map(is_own, own)):
            raise ValueError("a saved sweep is repeated as it was, so it takes no --norm or --solver but your own")
        own += [Coefficient.of(read_term(text, key)) for key, texts in code.items() for text in texts]
        return {}, recorded_call(saved, [*(read_loss(text)[1] for text in flags.get("loss", [])), *own])
    settings = {} if file is None else read_file(file)
    folder = Path() if file is None or "loss" in flags else file.parent
    settings |= flags | {"axis": settings.get("axis", {}) | flags.get("axis", {})}
    options.prepare_jax(settings.get("float32", False))
    return settings, sweep_arguments(settings, folder)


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
