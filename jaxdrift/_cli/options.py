"""The flags that several commands share, and the game that they describe."""

import math
from pathlib import Path
from typing import Annotated, Any

import jax
from typer import Option

from jaxdrift._cli.cache import use_compilation_cache
from jaxdrift._cli.notation import STEPS, read, read_delta, read_loss, read_norm, read_term
from jaxdrift._games.common import AbstractGame
from jaxdrift._games.continuous import Game
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._games.schedule import Schedule
from jaxdrift._validation.arrays import Numbers, as_count

LOSS_HELP = "A call such as 'Interval(half_width=1)', a saved FILE.json, or your own MODULE:NAME."
NORM_HELP = "The norm of the weights: any p ≥ 1, inf, 'Polytope([0,1])' or your own MODULE:NAME.  [default: 2]"
STEPS_HELP = "The steps: -1,1 (the default), '[[0,1],[1,0],[-1,-1]]', triangle or 'regular(3)'."
DIFFUSION_HELP = "The matrix D, in place of steps: '[[1,0.3],[0.3,1]]', a list for the adversary, or MODULE:NAME."
DELTA_HELP = "The drift δ: a number, 'Schedule([0.5], [2, 0])', or your function of (s, t) as MODULE:NAME."
COST_HELP = "Paid per unit of τ, or per unscaled round: a number, or your function of (s, t) as MODULE:NAME."
STOPPING_HELP = "The rate at which the game ends early, its chance in an unscaled round, or adversary."
DRIFT_HELP = "A velocity that every sheep has: a vector, or your function of (s, t) as MODULE:NAME."
SOLVER_HELP = "Such as 'HighOrder(points=201)', 'Recursion(memory_limit=16)' or your own MODULE:NAME.  [default: Auto]"

Loss = Annotated[str, Option("--loss", metavar="LOSS", help=LOSS_HELP)]
Delta = Annotated[str, Option("--delta", metavar="DELTA", help=DELTA_HELP)]
Rounds = Annotated[float, Option("--rounds", metavar="T", help="The rounds to discretize to; inf is the PDE.")]
Norm = Annotated[str, Option("--norm", metavar="NORM", help=NORM_HELP, show_default=False)]
Steps = Annotated[str | None, Option("--steps", metavar="STEPS", help=STEPS_HELP)]
Diffusion = Annotated[str | None, Option("--diffusion", metavar="MATRIX", help=DIFFUSION_HELP)]
Start = Annotated[str | None, Option("--start", metavar="POINT", help="Where the sheep start.  [default: 0]")]
RunningCost = Annotated[str | None, Option("--running-cost", metavar="COST", help=COST_HELP)]
Stopping = Annotated[str | None, Option("--stopping", metavar="RATE", help=STOPPING_HELP)]
Drift = Annotated[str | None, Option("--drift", metavar="VELOCITY", help=DRIFT_HELP)]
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


def make_game(
    *, unscaled: bool, rounds: float, diffusion: Numbers | None, drift: Numbers | None, **fields: Any
) -> Game | DiscreteGame:
    """The game before it is discretized, from values that have been read."""
    if not unscaled:
        return Game(diffusion=diffusion, drift=drift, **fields)
    if diffusion is not None or rounds == math.inf:
        raise ValueError("an unscaled game needs a finite number of rounds, and steps rather than a diffusion")
    if drift is not None:
        raise ValueError("an unscaled game cannot take a drift, since the sheep would leave the lattice")
    return DiscreteGame(rounds=as_count(rounds, "rounds"), **fields)


def read_game(
    loss: str,
    delta: str | float | Schedule,
    rounds: float,
    norm: str,
    steps: str | None,
    diffusion: str | None,
    start: str | None,
    unscaled: bool,
    **terms: str | None,
) -> Game | DiscreteGame:
    """The game before it is discretized, from the text of the flags."""
    return make_game(
        loss=read_loss(loss)[1],
        delta=read_delta(delta) if isinstance(delta, str) else delta,
        rounds=rounds,
        norm=read_norm(norm),
        steps=read(steps, "steps", STEPS),
        diffusion=read_term(diffusion, "diffusion"),
        start=read(start, "start"),
        unscaled=unscaled,
        **{"drift": None} | {name: read_term(text, name) for name, text in terms.items()},
    )


def as_played(game: AbstractGame, rounds: float) -> AbstractGame:
    return game.discretize(as_count(rounds, "rounds")) if isinstance(game, Game) and rounds != math.inf else game
