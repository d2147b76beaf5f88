"""The flags that several commands share, and the game that they describe."""

import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import jax
from typer import Option

from jaxdrift import games
from jaxdrift._cli.notation import STEPS, read, read_delta, read_loss, read_norm, read_term
from jaxdrift._native.cuda import cache_folder
from jaxdrift._numerics.checks import as_count
from jaxdrift.games._coefficients import Schedule
from jaxdrift.games._common import AbstractGame, rounds_of
from jaxdrift.games._continuous import Game
from jaxdrift.games._discrete import DiscreteGame

LOSS_HELP = "A call such as 'Interval(half_width=1)', a saved FILE.json, or your own MODULE:NAME."
DELTA_HELP = (
    "The drift δ: a number, 'Schedule([0.5], [2, 0])', or your function of (s, t) as MODULE:NAME.  [default: 1]"
)
SOLVER_HELP = "Such as 'HighOrder(points=201)', 'Recursion(memory_limit=16)' or your own MODULE:NAME.  [default: Auto]"

Loss = Annotated[str | None, Option("--loss", metavar="LOSS", help=LOSS_HELP)]
Delta = Annotated[str | None, Option("--delta", metavar="DELTA", help=DELTA_HELP)]
Rounds = Annotated[float, Option("--rounds", metavar="T", help="The rounds to discretize to; inf is the PDE.")]
Unscaled = Annotated[bool, Option("--unscaled", help="Take δ and the steps as they are in each round.")]
Solver = Annotated[str | None, Option("--solver", metavar="SOLVER", help=SOLVER_HELP)]
Tolerance = Annotated[float | None, Option("--tolerance", help="The absolute error to meet.")]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Save a picture, such as FILE.png.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
Float32 = Annotated[bool, Option("--float32", help="Compute in float32 rather than float64.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


Flags = Mapping[str, Any]
NO_FLAGS: Flags = {}
# The flags that describe a game, beside its loss, δ and rounds: what their values are called, and their help.
GAME_FLAGS = {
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
    "running_cost": (
        "COST",
        "Paid per unit of τ, or per unscaled round: a number, or your function of (s, t) as MODULE:NAME.",
    ),
    "stopping": ("RATE", "The rate at which the game ends early, its chance in an unscaled round, or adversary."),
    "drift": ("VELOCITY", "A velocity that every sheep has: a vector, or your function of (s, t) as MODULE:NAME."),
    "horizon": ("TIME", "The time τ at which the game ends.  [default: 1]"),
    "classes": ("COUNT", "Boost this many classes. The loss is then optional, and takes their scores."),
    "experts": ("COUNT", "Follow this many experts. The loss is then optional, and takes their scores."),
}


def takes_game(*, without: tuple[str, ...] = (), repeatable: tuple[str, ...] = ()) -> Callable[[Callable], Callable]:
    """Give a command the `GAME_FLAGS` and `--unscaled`, in the place of its argument `flags`."""

    def parameter(name: str, annotation: Any, default: object = None) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)

    shared = [parameter("unscaled", Unscaled, False)]
    for name, (metavar, text) in GAME_FLAGS.items():
        kind = list[str] if name in repeatable else str
        option = Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text, show_default=False)
        shared += [] if name in without else [parameter(name, Annotated[kind | None, option])]

    def decorate(command: Callable) -> Callable:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            command(flags={each.name: arguments.pop(each.name) for each in shared}, **arguments)

        own = list(inspect.signature(command).parameters.values())
        place = [each.name for each in own].index("flags")
        with_flags.__signature__ = inspect.Signature(own[:place] + shared + own[place + 1 :])  # type: ignore[attr-defined]
        return with_flags

    return decorate


def prepare_jax(float32: bool) -> None:
    jax.config.update("jax_enable_x64", not float32)
    use_compilation_cache()


def make_game(*, unscaled: bool, rounds: float, **given: Any) -> AbstractGame:
    """The game before it is discretized, from values that have been read. What was not given is None."""
    fields = {name: value for name, value in given.items() if value is not None}
    if unscaled and (rounds == math.inf or "diffusion" in fields):
        raise ValueError("an unscaled game needs a finite number of rounds, and steps rather than a diffusion")
    fields |= {"rounds": as_count(rounds, "rounds")} if unscaled else {}
    if "experts" in fields:
        return _made(games.experts, "--experts", count=fields.pop("experts"), **fields)
    if "classes" in fields:
        return _made(games.multiclass, "--classes", **{"delta": 1} | fields)
    if "loss" not in fields:
        raise ValueError("a game needs a loss, such as --loss 'Interval(half_width=1)', or --classes or --experts")
    return _made(DiscreteGame if unscaled else Game, "--unscaled", **{"delta": 1} | fields)


def _made(make: Callable[..., AbstractGame], flag: str, **fields: Any) -> AbstractGame:
    takes = inspect.signature(make.__init__ if isinstance(make, type) else make).parameters  # type: ignore[misc]
    for name in sorted(fields.keys() - takes.keys()):
        raise ValueError(f"a game with {flag} cannot take --{name.replace('_', '-')}")
    return make(**fields)


def read_game(flags: Flags, rounds: float, loss: str | None, delta: str | float | Schedule | None) -> AbstractGame:
    """The game before it is discretized, from the text of the flags."""
    readers = {"norm": read_norm, "steps": lambda text: read(text, "steps", STEPS), "unscaled": bool}
    fields = {name: readers[name](text) if name in readers else read_term(text, name) for name, text in flags.items()}
    fields["delta"] = read_delta(delta) if isinstance(delta, str) else delta
    return make_game(loss=None if loss is None else read_loss(loss)[1], rounds=rounds, **fields)


def as_played(game: AbstractGame, rounds: float) -> AbstractGame:
    if rounds_of(game) is None and rounds != math.inf:
        return game._lasting(as_count(rounds, "rounds"))
    return game


MOST_BYTES = 100 * 10**6


def use_compilation_cache() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # A program whose entry is damaged is compiled again, so the user has nothing to do.
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")
