"""The `jaxdrift` command."""

import sys
from typing import Annotated

import typer

from jaxdrift._cli.figures import figures
from jaxdrift._cli.one_game import play, solve
from jaxdrift._cli.studies import calibrate, design
from jaxdrift._cli.sweeps import sweep
from jaxdrift._native.library import kernel_summary
from jaxdrift._sweeps.record import release

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (solve, sweep, play, design, calibrate, figures):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jaxdrift {release()}\nnative kernels: {kernel_summary()}")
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
    try:
        app(arguments, prog_name="jaxdrift")
    except Exception as error:
        expected = isinstance(error, ValueError | OSError | ImportError)
        cause = str(error).strip().splitlines() or [""]
        print(f"Error: {'' if expected else type(error).__name__ + ': '}{cause[0]}", file=sys.stderr)
        sys.exit(1)
