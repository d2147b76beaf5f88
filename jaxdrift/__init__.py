"""Drifting games in JAX: the exact recursion and its PDE, batched and differentiable."""

from jaxdrift import losses, norms, solvers, steps
from jaxdrift._games.continuous import Game
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._numerics.checks import Status
from jaxdrift._solving.driver import solve, value
from jaxdrift._solving.solution import Solution

__version__ = "0.1.0"

__all__ = ["DiscreteGame", "Game", "Solution", "Status", "losses", "norms", "solve", "solvers", "steps", "value"]
