"""The `jaxdrift` command."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from jaxdrift._cli.check import check
from jaxdrift._cli.one_game import play, solve
from jaxdrift._cli.studies import calibrate, design, figures
from jaxdrift._cli.sweeps import sweep
from jaxdrift._native.backends import kernel_summary
from jaxdrift._sweep.hosts import PartnerLost
from jaxdrift._sweep.record import release

_LONGEST_MESSAGE = 500

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (solve, sweep, play, design, calibrate, figures, check):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jaxdrift {release()}\n{kernel_summary()}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version, and which kernels there are.")
    ] = False,
) -> None:
    """Solve drifting games: the exact recursion and its PDE.

    \b
    Example:
      jaxdrift solve --loss 'Interval(half_width=1)' --delta 1
    """


def main(arguments: list[str] | None = None) -> None:
    """Bad input gets one short message. Any other error is in our code or the user's, and keeps its traceback."""
    if arguments is None:
        # Searching JAX's modules and traces for cycles, as it runs and as it exits, took a tenth of a short sweep.
        gc.freeze()
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="jaxdrift")
    except (ValueError, OSError, ImportError) as error:
        cause = (str(error).strip().splitlines() or [""])[0]
        if len(cause) > _LONGEST_MESSAGE:
            cause = f"{cause[: _LONGEST_MESSAGE // 3]} … {cause[-_LONGEST_MESSAGE // 2 :]}"
        print(f"Error: {cause}", file=sys.stderr, flush=True)
        if isinstance(error, PartnerLost):
            os._exit(1)  # At exit JAX would wait for the process that is gone.
        sys.exit(1)
