"""Drifting games in JAX: the exact recursion and its PDE, batched and differentiable."""

from jaxdrift import games, losses, norms, solvers, steps, training
from jaxdrift._core.density import Density
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.checks import Status
from jaxdrift._studies.calibration import calibrate
from jaxdrift._studies.designing import Design, design
from jaxdrift._studies.playing import play
from jaxdrift._studies.rounds import Play
from jaxdrift._studies.strategies import worst_case
from jaxdrift._studies.tuning import tune
from jaxdrift._sweep import pickles  # noqa: F401
from jaxdrift._sweep.files import load, save
from jaxdrift._sweep.sweeping import sweep
from jaxdrift.games._coefficients import Schedule
from jaxdrift.games._continuous import Game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.solvers._density import density
from jaxdrift.solvers._solve import solve, value

__all__ = [
    "Density",
    "Design",
    "DiscreteGame",
    "Game",
    "Play",
    "Schedule",
    "Solution",
    "Status",
    "calibrate",
    "density",
    "design",
    "games",
    "load",
    "losses",
    "norms",
    "play",
    "save",
    "solve",
    "solvers",
    "steps",
    "sweep",
    "training",
    "tune",
    "value",
    "worst_case",
]
