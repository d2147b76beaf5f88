"""The solver that simulates."""

import dataclasses
import math
from typing import ClassVar, Self

import equinox as eqx
import jax

from jaxdrift._core.plan import Batch, Plan
from jaxdrift._core.potential import Request
from jaxdrift._core.solver import EstimatingScheme
from jaxdrift._native.backends import default_devices
from jaxdrift._numerics.checks import GameError, as_count
from jaxdrift._numerics.failures import without_derivative
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._symmetric import Multiclass
from jaxdrift.solvers._sampled import fitting
from jaxdrift.solvers._sampled.control import Control, ControlledGame
from jaxdrift.solvers._sampled.evaluation import STEPS, evaluate
from jaxdrift.solvers._sampled.paths import BATCH, Devices
from jaxdrift.solvers._sampled.potential import SampledField
from jaxdrift.solvers._sampled.sensitivities import moving_jumps, sensitivity

MOST_DIMENSIONS = 100


class Sampled(EstimatingScheme):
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

    _best_order: ClassVar = 1.0
    _remedy: ClassVar = "use a solver on a grid"

    def __init__(self, *, seed: int = 0, iterations: int = 2000, paths: int = 65536):
        self.seed, self.iterations = as_count(seed, "seed", least=0), as_count(iterations, "iterations")
        self.paths = as_count(paths, "paths", least=BATCH)

    def refusal(self, game: AbstractGame) -> str | None:
        if not game._is_limit:
            return "Sampled takes a continuous game; for one with rounds use solvers.Recursion()"
        if not isinstance(game, Game | Multiclass):
            return "Sampled cannot take a game of experts, whose adversary picks the variance; leave the solver out"
        if isinstance(game, Game) and "diffusion" in game._functions:
            return "Sampled cannot take a diffusion that is a function; give one matrix"
        if isinstance(game, Game) and game._picks_variance:
            return "Sampled cannot take a choice of variance; give one diffusion, or d + 1 steps"
        if game._adversary_stops:
            return "Sampled cannot take stopping='adversary'; give a rate"
        if (dimension := game.dimension - isinstance(game, Multiclass)) > MOST_DIMENSIONS:
            return f"Sampled solves up to d={MOST_DIMENSIONS}, not d={dimension}"
        return None

    def refined(self, game: AbstractGame, factor: float) -> Self:
        return dataclasses.replace(
            self, iterations=math.ceil(self.iterations * factor), paths=math.ceil(self.paths * factor**2)
        )

    def _is_for(self, game: AbstractGame) -> bool:
        return game._is_limit

    def _plan(self, game: AbstractGame, request: Request, batch: Batch | None = None) -> Plan:
        if request.region == math.inf:
            raise GameError("Sampled cannot take region=inf, since it answers only where the sheep went")
        return super()._plan(game, request, batch)

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        # A sweep shards its games, and a game that is traced or placed on a device has been given its devices.
        leaves = jax.tree.leaves(game)
        is_placed = any(isinstance(leaf, jax.core.Tracer) or getattr(leaf, "committed", False) for leaf in leaves)
        devices = default_devices()[: 1 if is_placed or batch.size > 1 else fitting.PATHS]
        # The numbers of paths are multiples of a power of 2.
        devices = devices[: 2 ** int(math.log2(len(devices)))]
        batches = math.ceil(self.paths / BATCH)
        return SampledPlan(request, self.seed, self.iterations, batches, devices)


@dataclasses.dataclass(frozen=True)
class SampledPlan(Plan[ControlledGame, None]):
    request: Request
    seed: int
    iterations: int
    batches: int
    devices: Devices

    def survey(self, game: ControlledGame) -> None:
        return None

    def updates(self, game: ControlledGame) -> float:
        evaluations = 3 * fitting.STEPS * fitting.PATHS * self.iterations + 2 * STEPS * BATCH * self.batches
        return float(evaluations) * (100 + game.dimension)

    def run(self, game: ControlledGame, survey: None) -> SampledField:
        keys = jax.random.split(jax.random.key(self.seed))
        # A GPU's products would otherwise keep only three digits.
        with jax.default_matmul_precision("highest"):
            control = Control.of(jax.lax.stop_gradient(game))
            fit = fitting.fit_potential(control, keys[0], self.iterations, self.devices)
            result = evaluate(control, fit, keys[1], self.batches, self.devices)
            zero = sensitivity(game, fit, keys[1], self.batches, self.devices)
        zero += without_derivative(moving_jumps(game))
        return SampledField(
            game=game,  # type: ignore[arg-type]
            request=self.request,
            points=1,
            control=control,
            fit=fit,
            evaluation=result,
            sensitivity=zero,
        )
