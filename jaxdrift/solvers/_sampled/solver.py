"""The solver that simulates: its settings, its plan, and the queries on its network."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._core.plan import Batch, Cost, Plan
from jaxdrift._core.potential import LimitPotential
from jaxdrift._core.problem import Problem, Request
from jaxdrift._core.solver import Scheme
from jaxdrift._native.backends import default_devices
from jaxdrift._numerics.arrays import Flag, Point, Scalar, epsilon, is_traced, real, show
from jaxdrift._numerics.checks import Check, GameError, Status, as_count
from jaxdrift._numerics.failures import without_derivative
from jaxdrift._numerics.linear import dot
from jaxdrift.games._common import AbstractGame
from jaxdrift.solvers._sampled.control import Control, Devices, as_float32
from jaxdrift.solvers._sampled.evaluation import (
    BATCH,
    STEPS,
    Evaluation,
    evaluate,
    hidden_jumps,
    moving_jumps,
    sensitivity,
)
from jaxdrift.solvers._sampled.network import FIT_PATHS, FIT_STEPS, Fit, fit_potential

MOST_DIMENSIONS = 100
# Those of `Problem.terms` that `Control` simulates. Any other is refused.
_TERMS = ("running_cost", "stopping", "drift", "a delta that is a function")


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
        for term in problem.terms:
            if term not in _TERMS:
                return f"Sampled cannot take {term}; in d = 1 to 3, leave the solver out"
        if problem.noise.picks_variance:
            return "Sampled cannot take a choice of variance; give one diffusion, or d + 1 steps"
        if problem.adversary_stops:
            return "Sampled cannot take stopping='adversary'; give a rate"
        dimension = problem.dimension - problem.is_symmetric
        if dimension > MOST_DIMENSIONS:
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
        devices = default_devices()[: 1 if is_placed or batch.size > 1 else FIT_PATHS]
        # The numbers of paths are multiples of a power of 2.
        devices = devices[: 2 ** int(math.log2(len(devices)))]
        batches = math.ceil(self.paths / BATCH)
        evaluations = 3 * FIT_STEPS * FIT_PATHS * self.iterations + 2 * STEPS * BATCH * batches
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

    def run(self, problem: Problem, measured: None) -> tuple["NetworkPotential", Iterable[Check]]:
        keys = jax.random.split(jax.random.key(self.seed))
        # A GPU's products would otherwise keep only three digits.
        with jax.default_matmul_precision("highest"):
            control = Control.of(jax.lax.stop_gradient(problem), self.devices)
            fit = fit_potential(control, keys[0], self.iterations)
            result = evaluate(control, fit, keys[1], self.batches)
            zero = sensitivity(problem, fit, keys[1], self.batches, self.devices)
        zero += without_derivative(moving_jumps(problem))
        solved = NetworkPotential(problem, self.request, control, fit, result, zero)
        return solved, solved.checks()


class NetworkPotential(LimitPotential):
    """Only the value has derivatives in the game, which are those of the zero `sensitivity`."""

    control: Control
    fit: Fit
    evaluation: Evaluation
    sensitivity: Scalar

    def value(self) -> Scalar:
        return self.evaluation.value + self.sensitivity

    def _place(self, point: Point) -> Float[Array, " axes"]:
        return dot(self.control.inverse, as_float32(point - self.control.problem.origin))

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        def fitted(place: Float[Array, " axes"], theta: Scalar) -> Scalar:
            return self.fit.level + self.fit.scale * real(self.fit.standardised(self.control, place[:, None], theta)[0])

        place = self._place(point)
        correction = self.evaluation.value - fitted(jnp.zeros_like(place), jnp.ones(()))
        return fitted(place, theta) + theta * correction + without_derivative(self.problem)

    def drift(self, point: Point, time: Scalar) -> Point:
        return self.problem.delta(point, time) * self.problem.norm.gradient(self.weights(point, time))

    def error(self, point: Point, time: Scalar) -> Scalar:
        """Away from the start there is only the network, whose error is within the residual."""
        is_start = (point == self.problem.origin).all() & (time == 0)
        return self.evaluation.error + jnp.where(is_start, 0, self.evaluation.residual)

    def tolerance(self, potential: Scalar) -> Scalar:
        """A tenth of the value, or a share of the payoffs' deviation, which is small for a loss that may grow."""
        share = 0.1 if self.problem.payments.facts.is_flat_far_away else 0.01
        return jnp.maximum(0.1 * abs(potential), share * self.fit.scale)

    def region_check(self, point: Point, time: Scalar) -> Check:
        is_visited = self.evaluation.visited.holds(self._place(point), time)
        return Check(
            is_visited | ((time >= 1) & jnp.isfinite(point).all()),
            lambda: (
                f"s = {show(point.squeeze())} is far from where the sheep went at t = {show(time)}, so Sampled knows "
                "nothing of it; solve a game that starts there"
            ),
        )

    def nodes(self, time: Scalar) -> Float[Array, "1 d"]:
        if self.request.region:
            raise ValueError("Sampled answers only where the sheep went, and not on a grid over a region")
        return self.problem.origin[None]

    def extent(self) -> Float[Array, "2 d"]:
        return jnp.tile(self.nodes(jnp.zeros(())), (2, 1))

    def checks(self) -> Iterator[Check]:
        yield Check(
            jnp.isfinite(self.evaluation.visited.centres).all() | ~jnp.isfinite(self.fit.level + self.fit.scale),
            "where the sheep go, delta is negative, or delta, the drift or the loss is not finite or too stiff",
        )
        is_constant = "s" not in self.problem.payments.traced(self.problem.dimension).reads
        yield Check(
            self.evaluation.is_varied | jnp.isnan(self.evaluation.value) | is_constant,
            "every sampled path met the same loss, so Sampled cannot tell where a better drift would lead; start "
            "nearer to where the loss changes, or give it a slope",
            Status.BAD_LOSS,
        )

    def differentiable_in_loss(self) -> Flag:
        return jnp.asarray(not hidden_jumps(self.control.problem)[1])
