"""The flags that several commands share, and the game that they describe."""

import inspect
import math
import os
import warnings
from collections.abc import Callable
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
NORM_HELP = "The norm of the weights: any p ≥ 1, inf, 'Polytope([0,1])' MODULE:NAME, or edge.  [default: 2, or edge]"
STEPS_HELP = "The steps: -1,1 (the default), '[[0,1],[1,0],[-1,-1]]', triangle or 'regular(3)'."
DIFFUSION_HELP = "The matrix D, in place of steps: '[[1,0.3],[0.3,1]]', a list for the adversary, or MODULE:NAME."
DELTA_HELP = (
    "The drift δ: a number, 'Schedule([0.5], [2, 0])', or your function of (s, t) as MODULE:NAME.  [default: 1]"
)
COST_HELP = "Paid per unit of τ, or per unscaled round: a number, or your function of (s, t) as MODULE:NAME."
STOPPING_HELP = "The rate at which the game ends early, its chance in an unscaled round, or adversary."
DRIFT_HELP = "A velocity that every sheep has: a vector, or your function of (s, t) as MODULE:NAME."
CLASSES_HELP = "Boost this many classes. The loss is then optional, and takes their scores."
EXPERTS_HELP = "Follow this many experts. The loss is then optional, and takes their scores."
SOLVER_HELP = "Such as 'HighOrder(points=201)', 'Recursion(memory_limit=16)' or your own MODULE:NAME.  [default: Auto]"

Loss = Annotated[str | None, Option("--loss", metavar="LOSS", help=LOSS_HELP)]
Delta = Annotated[str | None, Option("--delta", metavar="DELTA", help=DELTA_HELP)]
Rounds = Annotated[float, Option("--rounds", metavar="T", help="The rounds to discretize to; inf is the PDE.")]
Norm = Annotated[str | None, Option("--norm", metavar="NORM", help=NORM_HELP, show_default=False)]
Steps = Annotated[str | None, Option("--steps", metavar="STEPS", help=STEPS_HELP)]
Diffusion = Annotated[str | None, Option("--diffusion", metavar="MATRIX", help=DIFFUSION_HELP)]
Start = Annotated[str | None, Option("--start", metavar="POINT", help="Where the sheep start.  [default: 0]")]
RunningCost = Annotated[str | None, Option("--running-cost", metavar="COST", help=COST_HELP)]
Stopping = Annotated[str | None, Option("--stopping", metavar="RATE", help=STOPPING_HELP)]
Drift = Annotated[str | None, Option("--drift", metavar="VELOCITY", help=DRIFT_HELP)]
Classes = Annotated[int | None, Option("--classes", help=CLASSES_HELP)]
Experts = Annotated[int | None, Option("--experts", help=EXPERTS_HELP)]
Unscaled = Annotated[bool, Option("--unscaled", help="Take δ and the steps as they are in each round.")]
Solver = Annotated[str | None, Option("--solver", metavar="SOLVER", help=SOLVER_HELP)]
Tolerance = Annotated[float | None, Option("--tolerance", help="The absolute error to meet.")]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Save a picture, such as FILE.png.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
Float32 = Annotated[bool, Option("--float32", help="Compute in float32 rather than float64.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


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


def read_game(
    loss: str | None,
    delta: str | float | Schedule | None,
    rounds: float,
    norm: str | None,
    steps: str | None,
    diffusion: str | None,
    start: str | None,
    unscaled: bool,
    **terms: str | int | None,
) -> AbstractGame:
    """The game before it is discretized, from the text of the flags."""
    return make_game(
        loss=None if loss is None else read_loss(loss)[1],
        delta=read_delta(delta) if isinstance(delta, str) else delta,
        rounds=rounds,
        norm=read_norm(norm),
        steps=read(steps, "steps", STEPS),
        diffusion=read_term(diffusion, "diffusion"),
        start=read(start, "start"),
        unscaled=unscaled,
        **{name: read_term(text, name) for name, text in terms.items()},
    )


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
