"""What a built-in solver is given: a `Problem`, which `lower` makes from a game once for each public call, and the
`Request` that its solution must answer."""

import dataclasses
import math
from typing import Any, ClassVar, Generic, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.times import KeptTimes, TimesLike
from jaxdrift._numerics.arrays import Count, EitherArray, Point, Scalar, float_type, peek
from jaxdrift._numerics.checks import enforce, first_failure
from jaxdrift._numerics.functions import Function
from jaxdrift.games._coefficients import as_term
from jaxdrift.games._common import AbstractGame, rounds_of
from jaxdrift.games._noise import Diffusions, LatticeSteps, Scores
from jaxdrift.games._terms import Constant, FunctionTerm, Scheduled, Term
from jaxdrift.losses._base import takes_time
from jaxdrift.losses._lowering import as_payoff
from jaxdrift.losses._payoff import Facts, Payoff, StructuredLoss
from jaxdrift.norms._base import Gauge

Noise = TypeVar("Noise", Diffusions, LatticeSteps, Scores)


class Problem(eqx.Module, Generic[Noise]):
    """A game with its cases worked out, and with the user's code traced. Equal structures share a compilation.

    Attributes:
        loss: What is paid at the deadline.
        early_loss: What is paid before it, if the loss depends on the time and the game may stop.
        horizon: The user's time at the deadline, if a continuous game has one. Here its time still runs from 0 to 1.
        start: As the user gave it, which on a line is a scalar.
        rate: The rate, or the chance in a round, at which the game ends early.
        rounds: None in the limit, where time runs from 0 to 1.
        last_round: The number of rounds that are played, if that is traced. `rounds` is then the most.
        status: That of the checks on the game's input.
        kept: The times at which the solution is wanted.
        own_solver: The user's solver, traced for this game.
    """

    loss: Payoff
    early_loss: FunctionTerm | None
    horizon: Scalar | None
    norm: Gauge
    noise: Noise
    start: Float[Array, "*d"]
    delta: Term
    running_cost: Term | None
    drift: Term | None
    rate: Scalar | None
    adversary_stops: bool = eqx.field(static=True)
    dimension: int = eqx.field(static=True)
    rounds: int | None = eqx.field(static=True)
    last_round: Scalar | None
    status: Int[EitherArray, ""]
    kept: KeptTimes
    own_solver: Function | None = None

    @property
    def origin(self) -> Point:
        """The start, as a vector."""
        return jnp.reshape(self.start, -1)

    @property
    def deadline(self) -> Count:
        return (self.rounds or 1) if self.last_round is None else self.last_round.astype(int)

    @property
    def is_symmetric(self) -> bool:
        """Whether it is a game of many classes or experts."""
        return isinstance(self.noise, Scores)

    @property
    def is_limit_of_regret(self) -> bool:
        """Whether it is the limit of experts, with the best score for its loss."""
        is_of_experts = isinstance(self.noise, Scores) and self.noise.are_experts
        return is_of_experts and self.rounds is None and self.loss.facts.is_default

    @property
    def may_stop(self) -> bool:
        return self.adversary_stops or self.rate is not None

    @property
    def functions(self) -> dict[str, FunctionTerm]:
        """The coefficients that are functions, by the names of their arguments."""
        diffusion = self.noise.given if isinstance(self.noise, Diffusions) else None
        terms = {"delta": self.delta, "diffusion": diffusion, "drift": self.drift, "running_cost": self.running_cost}
        terms["loss"] = self.early_loss
        return {name: term for name, term in terms.items() if isinstance(term, FunctionTerm)}

    def varies_in(self, argument: Literal["s", "t"]) -> bool:
        return any(argument in function.reads for function in self.functions.values())

    def may_jump_in(self, argument: Literal["s", "t"]) -> bool:
        return any(argument in function.jumps for function in self.functions.values())

    @property
    def may_break_in_time(self) -> bool:
        """Whether a function may have a jump or a kink in time."""
        return any("t" in function.kinks for function in self.functions.values())

    @property
    def terms(self) -> list[str]:
        """What the game has beyond a loss, δ and noise, as a refusal names it."""
        has = {
            "running_cost": self.running_cost is not None,
            "stopping": self.may_stop,
            "drift": self.drift is not None,
        }
        given = [name for name in has if has[name]]
        functions = [name for name in self.functions if name not in given]
        return given + [
            "a loss of the time" if name == "loss" else f"a {name} that is a function" for name in functions
        ]

    @property
    def motion_varies(self) -> bool:
        """Whether the sheep's motion needs coefficients for each cell."""
        return self.drift is not None or bool(self.functions.keys() - {"running_cost", "loss"})

    @property
    def scheduled_delta(self) -> Constant | Scheduled:
        """δ, or for a function its mean at the start."""
        return self.delta.near(self.origin, self.deadline)

    @property
    def constant_cost(self) -> Scalar | float:
        return self.running_cost.value if isinstance(self.running_cost, Constant) else 0.0

    @property
    def payments(self) -> Payoff:
        """All that a sheep may pay at a point, by which a solver tells how far out the paths that matter go."""
        if not self.functions.keys() & {"running_cost", "loss"}:
            return self.loss
        deadline = jnp.asarray(self.deadline, float)
        factors = {"running_cost": deadline, "loss": jnp.ones(())}
        on_the_way = [(factors[name], term) for name, term in self.functions.items() if name in factors]
        return Payoff.of(_WithCost, loss=self.loss, on_the_way=on_the_way, origin=self.origin, deadline=deadline)

    @property
    def stays_in_range(self) -> bool:
        """Whether the potential is a mean of the final loss."""
        return self.running_cost is None and self.early_loss is None

    def in_unit_time(self, time: Float[Array, "*times"]) -> Float[Array, "*times"]:
        return time if self.horizon is None else jnp.where(time == 0, 0, time / self.horizon)

    def in_own_time(self, time: Any) -> Any:
        """On the user's scale."""
        return time if self.horizon is None else time * peek(self.horizon)

    def near_start(self, loss: Payoff) -> tuple[Payoff, Point | None]:
        """The loss as a function of s − origin, and that origin. It is the start if the loss can be moved there, so
        that moving a game changes nothing. Otherwise it is None, and positions round as the start does."""
        origin = jax.lax.stop_gradient(self.origin)
        moved = loss.seen_from(origin)
        return (loss, None) if moved is None else (moved, origin)


LimitProblem = Problem[Diffusions]
LatticeProblem = Problem[LatticeSteps]
ScoresProblem = Problem[Scores]


class _WithCost(StructuredLoss):
    """How far the loss is from that at the `origin`, plus the most that the terms paid `on_the_way` could come to by
    the `deadline`. Each comes with its factor."""

    loss: Payoff
    on_the_way: list[tuple[Scalar, FunctionTerm]]
    origin: Point
    deadline: Scalar
    _facts: ClassVar[Facts] = Facts(may_hide_breaks=True)

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        most = abs(self.loss.at(point, slack) - self.loss.at(self.origin, slack))
        for factor, term in self.on_the_way:
            times = self.deadline * (np.arange(0.5, 8) / 8 if "t" in term.reads else np.array([0.5]))
            sizes = abs(jax.vmap(term, (None, 0))(point, times))
            most += factor * jnp.where(jnp.isnan(sizes), 0, sizes).max()
        return most


def _at_time(loss: Payoff, point: Point, time: Scalar) -> Scalar:
    return loss.at_time(time).at(point)


def lower(game: AbstractGame, times: TimesLike = None, *, throw: bool = False, check: bool = True) -> Problem:
    """The problem of a converted game. With `throw`, input that is known to be bad raises."""
    checks = list(game._checks()) if check else []
    if throw:
        enforce(checks)
    horizon, last_round = getattr(game, "horizon", None), getattr(game, "last_round", None)
    game, rounds = game._in_unit_time(), rounds_of(game)
    drift = getattr(game, "drift", None)
    loss = as_payoff(game.loss, game.dimension, (rounds or 1) if last_round is None else last_round)
    is_paid_early = game.stopping is not None and takes_time(game.loss)
    return Problem(
        loss=loss,
        early_loss=FunctionTerm.of(_at_time, loss, dimension=game.dimension) if is_paid_early else None,
        horizon=horizon,
        norm=game.norm._lowered(game.dimension),
        noise=game._noise,  # type: ignore[type-var]
        start=np.zeros(game.dimension, float_type()) if isinstance(game.start, tuple) else game.start,  # type: ignore[arg-type]
        delta=as_term(np.zeros((), float_type()) if game.delta is None else game.delta),  # type: ignore[arg-type]
        running_cost=None if game.running_cost is None else as_term(game.running_cost),
        drift=None if drift is None else as_term(drift),
        rate=game._rate,
        adversary_stops=isinstance(game.stopping, str),
        dimension=game.dimension,
        rounds=rounds,
        last_round=last_round,
        status=first_failure(checks),
        kept=KeptTimes.of(times, rounds, horizon),
    )


@dataclasses.dataclass(frozen=True)
class Request:
    """What a solution must answer, at the problem's kept times.

    Attributes:
        estimate: Whether anybody will ask for the error. If not, the grids that serve only that are left out.
        checked: Whether an answer must be shown to be accurate. It need not be if the user named a grid.
        last_bend: For `region=inf`, how many deviations out the loss may bend. The `region` then reaches beyond that.
    """

    region: float = 0.0
    estimate: bool = True
    checked: bool = False
    last_bend: float | None = None

    @property
    def shown_region(self) -> float:
        """What `on_grid` and the plots span."""
        return self.region if self.region < math.inf else 6.0
