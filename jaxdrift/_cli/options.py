"""The flags that several commands share: those that describe a game, and those that say how to report."""

import contextlib
import dataclasses
import functools
import inspect
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from typer import Option

import jaxdrift as jd
from jaxdrift._cli.notation import read, read_loss
from jaxdrift._native.cuda import cache_folder
from jaxdrift._numerics.arrays import show
from jaxdrift._numerics.checks import as_count, require_extra
from jaxdrift._sweep.files import refuse_to_replace, replacing
from jaxdrift._sweep.plain import to_plain
from jaxdrift.games._common import AbstractGame, rounds_of

LOSS_HELP = "A call such as 'Interval(half_width=1)', a saved FILE.json, or your own MODULE:NAME."
SOLVER_HELP = "Such as 'HighOrder(points=201)', 'Recursion(memory_limit=16)' or your own MODULE:NAME.  [default: Auto]"

Rounds = Annotated[float, Option("--rounds", metavar="T", help="The rounds to discretize to; inf is the PDE.")]
Solver = Annotated[str | None, Option("--solver", metavar="SOLVER", help=SOLVER_HELP)]
Tolerance = Annotated[float | None, Option("--tolerance", help="The absolute error to meet.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]

# The values of the flags that `takes_game` adds, by name. What was not given is None, or False for a switch.
Flags = dict[str, Any]
# The flags that describe a game, beside its rounds: what their values are called, and their help. The axes of a sweep
# come in this order, which is a part of its identity.
GAME_FLAGS = {
    "loss": ("LOSS", LOSS_HELP),
    "norm": (
        "NORM",
        "The norm of the weights: any p ≥ 1, inf, 'Polytope([0,1])' MODULE:NAME, or edge.  [default: 2, or edge]",
    ),
    "steps": ("STEPS", "The steps: -1,1 (the default), '[[0,1],[1,0],[-1,-1]]', triangle or 'regular(3)'."),
    "diffusion": (
        "MATRIX",
        "The matrix D, in place of steps: '[[1,0.3],[0.3,1]]', a list for the adversary, or MODULE:NAME.",
    ),
    "start": ("POINT", "Where the sheep start.  [default: 0]"),
    "classes": ("COUNT", "Boost this many classes. The loss is then optional, and takes their scores."),
    "experts": ("COUNT", "Follow this many experts. The loss is then optional, and takes their scores."),
    "delta": (
        "DELTA",
        "The drift δ: a number, 'Schedule([0.5], [2, 0])', or your function of (s, t) as MODULE:NAME.  [default: 1]",
    ),
    "running_cost": (
        "COST",
        "Paid per unit of τ, or per unscaled round: a number, or your function of (s, t) as MODULE:NAME.",
    ),
    "stopping": ("RATE", "The rate at which the game ends early, its chance in an unscaled round, or adversary."),
    "drift": ("VELOCITY", "A velocity that every sheep has: a vector, or your function of (s, t) as MODULE:NAME."),
    "horizon": ("TIME", "The time τ at which the game ends.  [default: 1]"),
}
# Several numbers for one of these are a vector, and never the values of an axis.
VECTORS = ("start", "drift")
SWITCHES = {
    "unscaled": "Take δ and the steps as they are in each round.",
    "float32": "Compute in float32 rather than float64.",
}
_MOST_CACHED_BYTES = 100 * 10**6


@dataclasses.dataclass(kw_only=True)
class Report:
    """The flags that say how a command reports."""

    plot: Annotated[Path | None, Option("--plot", metavar="FILE", help="Save a picture, such as FILE.png.")] = None
    overwrite: Overwrite = False
    json: Json = False

    def check(self) -> None:
        """Refuse now, rather than after the work, a picture that cannot be saved."""
        if self.plot is None:
            return
        require_extra("plot", "matplotlib")
        if self.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"a picture's name must end in .png, .pdf or .svg, not {str(self.plot)!r}")
        refuse_to_replace(self.plot, self.overwrite)

    def print(self, **facts: Any) -> None:
        """A line for each fact that is not None, or all of them as JSON."""
        if self.json:
            print(json.dumps(to_plain(facts), allow_nan=False))
            return
        lines: dict[str, Any] = {}
        for name, fact in facts.items():
            lines |= {f"{name} {key}": entry for key, entry in fact.items()} if isinstance(fact, dict) else {name: fact}
        width = max(map(len, lines))
        for name, fact in lines.items():
            if fact is not None:
                print(f"{name:<{width}}  {show(fact) if isinstance(fact, jax.Array | np.ndarray | float) else fact}")

    @contextlib.contextmanager
    def picture(self, panels: int = 1) -> Iterator[Any]:
        """Axes to draw on, side by side, which are then saved."""
        from matplotlib.figure import Figure

        assert self.plot is not None
        figure = Figure(figsize=(1 + 5 * panels, 4.2), layout="constrained")
        yield figure.subplots(1, panels)
        with replacing(self.plot, overwrite=self.overwrite) as temporary:
            figure.savefig(temporary, format=self.plot.suffix[1:].lower(), dpi=120)


def takes_game(*without: str, repeatable: bool = False) -> Callable[[Callable], Callable]:
    """Make a command of a function whose first two arguments are `Flags` and a `Report`. Its own flags follow a `*`.

    The command has the `GAME_FLAGS`, but for those that it is `without`; the `SWITCHES`; and the fields of `Report`.
    JAX is set up before the function is called.
    """
    of_game = {}

    def add(name: str, kind: Any, default: bool | None, **settings: Any) -> None:
        annotation = Annotated[kind, Option(flag(name), **settings)]
        of_game[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    for name, (metavar, text) in GAME_FLAGS.items():
        if name not in without:
            kind = list[str] if repeatable and name not in VECTORS else str
            add(name, kind | None, None, metavar=metavar, help=text)
    for name, text in SWITCHES.items():
        add(name, bool, False, help=text)
    of_report = inspect.signature(Report).parameters

    def decorate(function: Callable) -> Callable:
        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in of_game}
            report = Report(**{name: arguments.pop(name) for name in of_report})
            prepare_jax(flags["float32"])
            function(flags, report, **arguments)

        _, _, *own = inspect.signature(function).parameters.values()
        command.__signature__ = inspect.Signature([*of_game.values(), *own, *of_report.values()])  # type: ignore[attr-defined]
        return command

    return decorate


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def prepare_jax(float32: bool) -> None:
    """Set the precision, and keep compiled programs for later commands."""
    jax.config.update("jax_enable_x64", not float32)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_compilation_cache_max_size", _MOST_CACHED_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # A program whose entry is damaged is compiled again, so the user has nothing to do.
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")


def make_game(unscaled: bool, rounds: float = math.inf, **given: Any) -> AbstractGame:
    """The game before it is discretized, from values that have been read. What was not given is None."""
    fields = {name: value for name, value in given.items() if value is not None}
    if unscaled:
        if rounds == math.inf or "diffusion" in fields:
            raise ValueError("an unscaled game needs a finite number of rounds, and steps rather than a diffusion")
        fields["rounds"] = as_count(rounds, "rounds")
    if "experts" in fields:
        return _made(jd.games.experts, "--experts", count=fields.pop("experts"), **fields)
    fields.setdefault("delta", 1)
    if "classes" in fields:
        return _made(jd.games.multiclass, "--classes", **fields)
    if "loss" not in fields:
        raise ValueError("a game needs a loss, such as --loss 'Interval(half_width=1)', or --classes or --experts")
    return _made(jd.DiscreteGame if unscaled else jd.Game, "--unscaled", **fields)


def _made(make: Callable[..., AbstractGame], chosen_by: str, **fields: Any) -> AbstractGame:
    takes = inspect.signature(make.__init__ if isinstance(make, type) else make).parameters  # type: ignore[misc]
    for name in sorted(fields.keys() - takes.keys()):
        raise ValueError(f"a game with {chosen_by} cannot take {flag(name)}")
    return make(**fields)


def read_game(flags: Flags, rounds: float) -> AbstractGame:
    """The game before it is discretized, from the text of the flags."""
    fields = {name: read(flags.get(name), name) for name in GAME_FLAGS if name != "loss"}
    loss = None if flags["loss"] is None else read_loss(flags["loss"])[1]
    return make_game(flags["unscaled"], rounds, loss=loss, **fields)


def as_played(game: AbstractGame, rounds: float) -> AbstractGame:
    if rounds_of(game) is None and rounds != math.inf:
        return game._lasting(as_count(rounds, "rounds"))
    return game
