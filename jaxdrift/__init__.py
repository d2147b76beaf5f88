"""Drifting games in JAX: the exact recursion and its PDE, batched and differentiable."""

from jaxdrift import losses, norms, solvers, steps
from jaxdrift._games.continuous import Game
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._numerics.checks import Status
from jaxdrift._solving.driver import solve, value
from jaxdrift._solving.solution import Solution
from jaxdrift._storage.files import load, save
from jaxdrift._studies.calibration import calibrate
from jaxdrift._studies.designing import Design, design
from jaxdrift._studies.distribution import Density, density
from jaxdrift._studies.playing import Play, play
from jaxdrift._studies.tuning import tune
from jaxdrift._sweeps.sweeping import sweep

__all__ = [
    "Density",
    "Design",
    "DiscreteGame",
    "Game",
    "Play",
    "Solution",
    "Status",
    "calibrate",
    "density",
    "design",
    "load",
    "losses",
    "norms",
    "play",
    "save",
    "solve",
    "solvers",
    "steps",
    "sweep",
    "tune",
    "value",
]
