"""The base class of solvers, and of those among ours that keep snapshots."""

import abc
import dataclasses
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxdrift._core.everywhere import CLEAR, CLEAR_OF_FORMULA, has_known_tails, plan_everywhere
from jaxdrift._core.function_plan import FunctionPlan, PointFunction
from jaxdrift._core.plan import Batch, Plan
from jaxdrift._core.potential import Request
from jaxdrift._core.running import solve_by
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.checks import GameError, as_float
from jaxdrift._numerics.digests import holds_own_code
from jaxdrift._numerics.modules import Printable
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._conversion import as_game
from jaxdrift.games._symmetric import SymmetricGame


class Solver(Printable):
    """The base class of solvers. Declare settings as fields, and write `potential`. Then `value`, `solve`, the weights,
    gradients, `sweep`, `design` and the plots all work. The other methods are optional.

    Settings are static: numbers, text, or tuples of them. The methods are compiled, so the game's arrays are traced.

    Attributes:
        solves: The kind of game, which is `Game` unless a subclass sets `solves = DiscreteGame`.
    """

    solves: ClassVar[type[AbstractGame]] = Game

    # For refinement: whether the only error is rounding, the fastest that any other can fall, and what else to try.
    _is_exact: ClassVar[bool] = False
    _best_order: ClassVar[float] = 6.0
    _remedy: ClassVar[str] = "use another solver"

    @abc.abstractmethod
    def potential(self, game: AbstractGame) -> PointFunction:
        """φ as a function `(s, t)` of one point, with s as a loss takes it. t is τ, or the number of rounds played.

        Write it with `jax.numpy`. It is not asked at the deadline, where φ is the loss.
        """

    def refusal(self, game: AbstractGame) -> str | None:
        """Why it cannot solve games with the structure of this one, or None if it can."""
        return None

    def error(self, game: AbstractGame) -> PointFunction | None:
        """A bound on the error of φ, as a function `(s, t)`. It gives a solution its `error_estimate`."""
        return None

    def refined(self, game: AbstractGame, factor: float) -> Self | None:
        """The same solver with about `factor` times the resolution. `tune` and `atol=` need it."""
        return None

    def cost(self, game: AbstractGame) -> float:
        """About how many arithmetic operations a solve takes. Sweeps size their blocks by it."""
        return 2**20

    def _is_for(self, game: AbstractGame) -> bool:
        """Whether it is for games of this kind."""
        return isinstance(game, self.solves)

    def _check_kind(self, game: AbstractGame) -> None:
        if not self._is_for(game):
            remedy = "call game.discretize(rounds)" if isinstance(game, Game) else "use solvers.Recursion()"
            remedy = "leave the solver out" if isinstance(game, SymmetricGame) else remedy
            raise ValueError(
                f"solver {type(self).__name__} is for a {self.solves.__name__}, not a {type(game).__name__}; {remedy}"
            )

    @property
    def _estimates_error(self) -> bool:
        return type(self).error is not Solver.error

    def _plan(self, game: AbstractGame, request: Request, batch: Batch | None = None) -> Plan:
        self._check_kind(game)
        if (refusal := self.refusal(game)) is not None:
            raise GameError(refusal)
        if isinstance(game, Game) and type(self).potential.__module__.startswith("jaxdrift."):
            game._refuse_own_hamiltonian(type(self).__name__)
        batch, is_scheme = batch or Batch.of(game), isinstance(self, Scheme)
        if request.region < math.inf or not (is_scheme or has_known_tails(game)):
            return self._fit(game, request, batch)

        def plan_for(region: float) -> Plan:
            return self._fit(game, dataclasses.replace(request, region=region), batch)

        return plan_everywhere(game, batch, CLEAR if is_scheme else CLEAR_OF_FORMULA, plan_for)

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        if any(isinstance(leaf, jax.Array) or hasattr(leaf, "__setitem__") for leaf in jax.tree.leaves(self)):
            raise ValueError(f"the settings of {type(self).__name__} are static, so give an array as a tuple")
        plan = FunctionPlan(self, request)
        return plan.with_code(game) if holds_own_code(self) else plan

    def _pinned(self, plan: Plan) -> Self:
        """The same solver, with the settings that it chose for this plan made explicit."""
        return self


class Scheme(Solver):
    """A solver with a plan of its own, which keeps only the times and the region that are asked for."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.__module__.startswith("jaxdrift.") and (overridden := vars(cls).keys() & {"potential", "error"}):
            raise TypeError(
                f"a solve would not call {cls.__name__}.{overridden.pop()}; subclass solvers.Solver instead, and call "
                f"{cls.__mro__[1].__name__}().potential(game) from there"
            )

    def potential(self, game: AbstractGame) -> PointFunction:
        """φ at any time, within three deviations of the start."""
        return solve_by(game := as_game(game), self._plan(game, Request("all", 3.0)), throw=True).potential

    def cost(self, game: AbstractGame) -> float:
        """The cell updates of a solve."""
        return self._plan(game := as_game(game), Request()).updates(game)

    @abc.abstractmethod
    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan: ...


class EstimatingScheme(Scheme):
    """One whose fields estimate their error."""

    _remedy: ClassVar = "declare any jumps in the loss"

    def error(self, game: AbstractGame) -> PointFunction:
        """The estimate of the error of `potential`."""
        solution = solve_by(game := as_game(game), self._plan(game, Request("all", 3.0)), throw=True)

        def error(s: ArrayLike, t: ArrayLike) -> Scalar:
            _, estimate = solution._potential_and_error(as_float(s, "s").reshape(-1), as_float(t, "t"))
            assert estimate is not None
            return jnp.where(jnp.isnan(solution.potential(s, t)), jnp.nan, estimate)

        return error
