"""Drifting games in JAX: the exact recursion and its PDE, batched and differentiable."""

from jaxdrift import _compatibility, games, losses, norms, solvers, steps, training  # noqa: F401
from jaxdrift._design.calibration import calibrate
from jaxdrift._design.designing import Design, design
from jaxdrift._games.continuous import Game
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._games.schedule import Schedule
from jaxdrift._play.playing import Play, play
from jaxdrift._schemes.solution import Solution
from jaxdrift._solving.density import Density, density
from jaxdrift._solving.driver import solve, value
from jaxdrift._storage.files import load, save
from jaxdrift._sweeps.sweeping import sweep
from jaxdrift._tuning.tuning import tune
from jaxdrift._validation.status import Status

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
]
