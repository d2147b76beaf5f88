"""The solver that simulates."""

import dataclasses
import math
from collections.abc import Iterable
from typing import ClassVar, Self

import equinox as eqx
import jax

from jaxdrift._core.plan import Batch, Cost, Plan
from jaxdrift._core.problem import Problem, Request
from jaxdrift._core.solver import Scheme
from jaxdrift._native.backends import default_devices
from jaxdrift._numerics.arrays import epsilon, is_traced
from jaxdrift._numerics.checks import Check, GameError, as_count
from jaxdrift._numerics.failures import without_derivative
from jaxdrift.games._common import AbstractGame
from jaxdrift.solvers._sampled import fitting
from jaxdrift.solvers._sampled.control import Control
from jaxdrift.solvers._sampled.evaluation import STEPS, evaluate
from jaxdrift.solvers._sampled.paths import BATCH, Devices
from jaxdrift.solvers._sampled.potential import NetworkPotential
from jaxdrift.solvers._sampled.sensitivities import moving_jumps, sensitivity

MOST_DIMENSIONS = 100


class Sampled(Scheme):
    """A continuous game with one diffusion, in up to 100 dimensions, by simulation. It takes the limit of
    `games.multiclass` too.

    A network for φ is fitted along the paths that it steers, and the value is the mean payoff of fresh ones. The
    `error_estimate` covers the sampling, the time step and the imperfect fit. Queries are answered where the sheep
    went. The value has first derivatives, and queries have none in the game.

    Args:
        seed: One seed gives one answer.
        iterations: The steps of the fit.
        paths: How many fresh paths give the value, and its gradient.
    """

    seed: int = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    paths: int = eqx.field(static=True)

    _takes_scores: ClassVar = True
    _estimates: ClassVar = True
    _best_order: ClassVar = 1.0
    _remedy: ClassVar = "use a solver on a grid"

    def __init__(self, *, seed: int = 0, iterations: int = 2000, paths: int = 65536):
        self.seed, self.iterations = as_count(seed, "seed", least=0), as_count(iterations, "iterations")
        self.paths = as_count(paths, "paths", least=BATCH)

    def _refusal(self, problem: Problem) -> str | None:
        if problem.rounds is not None:
            return "Sampled takes a continuous game; for one with rounds use solvers.Recursion()"
        if problem.is_symmetric and problem.noise.are_experts:
            return "Sampled cannot take a game of experts, whose adversary picks the variance; leave the solver out"
        if "diffusion" in problem.functions:
            return "Sampled cannot take a diffusion that is a function; give one matrix"
        if problem.noise.picks_variance:
            return "Sampled cannot take a choice of variance; give one diffusion, or d + 1 steps"
        if problem.adversary_stops:
            return "Sampled cannot take stopping='adversary'; give a rate"
        if problem.early_loss is not None:
            return "Sampled cannot take stopping with a loss of the time; in d = 1 to 3, leave the solver out"
        if (dimension := problem.dimension - problem.is_symmetric) > MOST_DIMENSIONS:
            return f"Sampled solves up to d={MOST_DIMENSIONS}, not d={dimension}"
        return None

    def refined(self, game: AbstractGame, factor: float) -> Self:
        return dataclasses.replace(
            self, iterations=math.ceil(self.iterations * factor), paths=math.ceil(self.paths * factor**2)
        )

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        if request.region == math.inf or request.last_bend is not None:
            raise GameError("Sampled cannot take region=inf, since it answers only where the sheep went")
        # A sweep shards its games, and a game that is traced or placed on a device has been given its devices.
        leaves = jax.tree.leaves(problem)
        is_placed = any(is_traced(leaf) or getattr(leaf, "committed", False) for leaf in leaves)
        devices = default_devices()[: 1 if is_placed or batch.size > 1 else fitting.PATHS]
        # The numbers of paths are multiples of a power of 2.
        devices = devices[: 2 ** int(math.log2(len(devices)))]
        batches = math.ceil(self.paths / BATCH)
        evaluations = 3 * fitting.STEPS * fitting.PATHS * self.iterations + 2 * STEPS * BATCH * batches
        cost = Cost(float(evaluations) * (100 + problem.dimension), 8 * epsilon())
        return SampledPlan(request, cost, self.seed, self.iterations, batches, devices)


@dataclasses.dataclass(frozen=True)
class SampledPlan(Plan):
    request: Request
    cost: Cost
    seed: int
    iterations: int
    batches: int
    devices: Devices

    def run(self, problem: Problem, measured: None) -> tuple[NetworkPotential, Iterable[Check]]:
        keys = jax.random.split(jax.random.key(self.seed))
        # A GPU's products would otherwise keep only three digits.
        with jax.default_matmul_precision("highest"):
            control = Control.of(jax.lax.stop_gradient(problem))
            fit = fitting.fit_potential(control, keys[0], self.iterations, self.devices)
            result = evaluate(control, fit, keys[1], self.batches, self.devices)
            zero = sensitivity(problem, fit, keys[1], self.batches, self.devices)
        zero += without_derivative(moving_jumps(problem))
        solved = NetworkPotential(problem, self.request, control, fit, result, zero)
        return solved, solved.checks()
