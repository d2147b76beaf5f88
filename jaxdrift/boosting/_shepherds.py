"""The games that a booster plays, as weights for margins.

A margin is an example's votes for its label less its votes for one rival class. Over √T it is a position.
"""

import abc
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Float, Int
from scipy import optimize, special

from jaxdrift._core.rounds_potential import losses_at
from jaxdrift._core.solution import Solution
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.losses import Custom
from jaxdrift.losses._base import LossLike
from jaxdrift.solvers import Recursion
from jaxdrift.solvers._solve import solve

Margins = Int[np.ndarray, "examples rivals"]
Weights = Float[np.ndarray, "examples rivals"]


class Shepherd(abc.ABC):
    """`value` is the game's, and `is_exact` says whether the weights are those of its T-round potential."""

    rounds: int
    delta: float
    value: float
    is_exact: bool

    @abc.abstractmethod
    def weights(self, margins: Margins, played: int) -> Weights: ...

    @abc.abstractmethod
    def losses(self, margins: Margins) -> Float[np.ndarray, " examples"]: ...


class Pairwise(Shepherd):
    """Any loss in one dimension, with a sheep for each example and rival. A vote for a third class is a step of 0."""

    is_exact = True

    def __init__(self, loss: LossLike, delta: float, rounds: int, classes: int):
        self.rounds, self.delta = rounds, delta
        steps = np.array([-1, 1] if classes == 2 else [-1, 0, 1]) / math.sqrt(rounds)
        # Weights span hundreds of orders of magnitude, whatever precision the user works in.
        with jax.enable_x64(True):
            game = DiscreteGame(loss=loss, delta=delta / rounds, rounds=rounds, steps=steps)
            solution = solve(game, Recursion(math.inf), times="all", region=0)
            self.value = float(solution.value)
            self._weights, self._losses = map(np.asarray, _tabulate(game, solution))

    def weights(self, margins: Margins, played: int) -> Weights:
        return self._weights[played][margins + self.rounds]

    def losses(self, margins: Margins) -> Float[np.ndarray, " examples"]:
        return self._losses[margins + self.rounds].mean(1)


@jax.jit
def _tabulate(game: DiscreteGame, solution: Solution) -> tuple[jax.Array, jax.Array]:
    """The weight of every margin in every round, NaN where no sheep can be, and the loss of every margin."""
    positions = jnp.arange(-game.rounds, game.rounds + 1.0) / math.sqrt(game.rounds)
    weights = jax.lax.map(lambda played: solution.weights(positions, played), jnp.arange(game.rounds))
    return weights, losses_at(solution._solved.problem, positions[:, None])


def _soft_zero_one(s: jax.Array, params: tuple[jax.Array, jax.Array]) -> jax.Array:
    margin, variance = params
    return jnp.where(
        variance > 0, ndtr((margin - s) / jnp.sqrt(jnp.where(variance > 0, variance, 1))), (s <= margin).astype(s.dtype)
    )


# A table takes 16 bytes times the square of the rounds.
@functools.lru_cache(maxsize=1)
def majority(delta: float, rounds: int, margin: float, variance: float) -> Pairwise:
    """Two classes, where the loss is the chance of ending at or below the `margin` after noise of this `variance`."""
    with jax.enable_x64(True):
        return Pairwise(Custom(_soft_zero_one, (margin, variance)), delta, rounds, classes=2)


def _nodes() -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule for a mean over a standard normal, which converges geometrically."""
    nodes = np.linspace(-8, 8, 33)
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def plurality_potential(
    leads: Float[np.ndarray, "*examples rivals"], variance: float
) -> Float[np.ndarray, "*examples"]:
    """The chance that a rival catches up, from `leads` that include the drift to come, with this much time to go.

    Under `norms.Polytope(directions)` the drift always points at the true class. The K tallies then differ as if each
    had its own noise, of `variance`/K, so given the true class's noise the rivals are independent.
    """
    nodes, weights = _nodes()
    deviation = math.sqrt(variance / (leads.shape[-1] + 1))
    return -np.expm1(special.log_ndtr(leads[..., None] / deviation + nodes).sum(-2)) @ weights


class Plurality(Shepherd):
    """Three classes or more, by the continuous potential of the plurality game with a `margin` and added `variance`."""

    is_exact = False

    def __init__(self, delta: float, rounds: int, margin: float, variance: float, classes: int):
        self.rounds, self.delta, self._margin, self._variance, self._classes = rounds, delta, margin, variance, classes
        self.value = float(plurality_potential(np.full(classes - 1, delta - margin), 1 + variance))

    def weights(self, margins: Margins, played: int) -> Weights:
        """Minus the derivative of `plurality_potential` in each lead, halfway through the round."""
        nodes, weights = _nodes()
        to_go = 1 - (played + 0.5) / self.rounds
        deviation = math.sqrt((to_go + self._variance) / self._classes)
        leads = np.arange(margins.min(), margins.max() + 1) / math.sqrt(self.rounds) + self.delta * to_go - self._margin
        scores = leads[:, None] / deviation + nodes
        log_ahead = special.log_ndtr(scores)
        hazards = np.exp(-(scores**2) / 2 - log_ahead) / (deviation * math.sqrt(2 * math.pi))
        rivals = (margins - margins.min()).T
        all_ahead = weights * np.exp(sum(log_ahead[rival] for rival in rivals))
        return np.stack([np.einsum("en,en->e", all_ahead, hazards[rival]) for rival in rivals], 1)

    def losses(self, margins: Margins) -> Float[np.ndarray, " examples"]:
        leads = margins / math.sqrt(self.rounds) - self._margin
        return plurality_potential(leads, self._variance) if self._variance else (leads <= 0).any(1).astype(float)


def delta_for_value(value: float, margin: float, variance: float, classes: int) -> float:
    """The drift at which the continuous plurality game has this value."""

    def excess(lead: float) -> float:
        return float(plurality_potential(np.full(classes - 1, lead), 1)) - value

    return margin + math.sqrt(1 + variance) * optimize.brentq(excess, -10, 10)
