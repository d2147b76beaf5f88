"""The base class of solvers, and that of the built-in ones."""

import abc
import dataclasses
import math
from typing import ClassVar, Self, TypeGuard

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxdrift._core.everywhere import CLEAR, CLEAR_OF_FORMULA, finite_request, has_known_tails
from jaxdrift._core.own_solver import OwnPlan, PointFunction, traced_solver
from jaxdrift._core.plan import Batch, Cost, Plan, planned
from jaxdrift._core.problem import Problem, Request, lower
from jaxdrift._core.running import solve_by
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.checks import GameError, as_float
from jaxdrift._numerics.modules import as_constructed, changed, restore_fields
from jaxdrift.games._common import AbstractGame, as_game, rounds_of
from jaxdrift.games._continuous import Game
from jaxdrift.games._symmetric import SymmetricGame


class Solver(eqx.Module):
    """The base class of solvers. Declare settings as fields, and write `potential`. Then `value`, `solve`, the weights,
    gradients, `sweep`, `design` and the plots all work. The other methods are optional.

    Settings are static: numbers, text, or tuples of them. The methods are compiled, so the game's arrays are traced.

    Attributes:
        solves: The kind of game, which is `Game` unless a subclass sets `solves = DiscreteGame`.
        terms: Which of "running_cost", "stopping" and "drift" it takes, and "delta", "diffusion" or "loss" if it
            takes a function of (s, t) for those. It is given no game with any other.
    """

    solves: ClassVar[type[AbstractGame]] = Game
    terms: ClassVar[tuple[str, ...]] = ()
    # For refinement: whether the only error is rounding, the fastest that any other can fall, and what else to try.
    _is_exact: ClassVar[bool] = False
    _best_order: ClassVar[float] = 6.0
    _remedy: ClassVar[str] = "use another solver"

    __repr__ = as_constructed

    @abc.abstractmethod
    def potential(self, game: AbstractGame) -> PointFunction:
        """φ as a function `(s, t)` of one point, with s as a loss takes it. t is τ, or the number of rounds played.

        Write it with `jax.numpy`. It is not asked at the deadline, where φ is the loss. A game with a `horizon` comes
        rescaled, so that τ runs from 0 to 1.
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


class Scheme(Solver):
    """A built-in solver. It works on the lowered problem, and keeps only the times and the region that are asked for.

    Attributes:
        _takes_scores: Whether it also solves games of many classes or experts: their limit if it `solves` a `Game`.
        _is_formula: Whether it answers at any distance.
        _estimates: Whether its potentials estimate their error.
    """

    _takes_scores: ClassVar[bool] = False
    _is_formula: ClassVar[bool] = False
    _estimates: ClassVar[bool] = False

    __setstate__ = restore_fields

    @property
    def _is_checked(self) -> bool:
        """Whether it chooses its own accuracy, and so must vouch for it."""
        return self._estimates and getattr(self, "points", None) is None

    def _refusal(self, problem: Problem) -> str | None:
        return None

    @abc.abstractmethod
    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan: ...

    def refusal(self, game: AbstractGame) -> str | None:
        """Why it cannot solve games with the structure of this one, or None if it can."""
        return self._refusal(lower(as_game(game), check=False))

    def potential(self, game: AbstractGame) -> PointFunction:
        """φ at any time: within three deviations of the start, or anywhere for a formula."""
        return self._solution(game).potential

    def error(self, game: AbstractGame) -> PointFunction | None:
        """The estimate of the error of `potential`, if the solver has one."""
        if not self._estimates:
            return None
        solution = self._solution(game)

        def error(s: ArrayLike, t: ArrayLike) -> Scalar:
            time = solution._solved.problem.in_unit_time(as_float(t, "t"))
            estimate = solution._solved.error(as_float(s, "s").reshape(-1), time)
            assert estimate is not None
            return jnp.where(jnp.isnan(solution.potential(s, t)), jnp.nan, estimate)

        return None if solution.error_estimate is None else error

    def cost(self, game: AbstractGame) -> float:
        """The cell updates of a solve."""
        return planned(self, lower(as_game(game), check=False), Request()).cost.updates

    def _solution(self, game: AbstractGame) -> Solution:
        check_game(self, game)
        problem = lower(as_game(game), "all", throw=True)
        request = Request(math.inf if self._is_formula else 3.0, checked=self._is_checked)
        return solve_by(problem, planned(self, problem, request), throw=True, scheme=self)


def is_for(solver: Solver, game: AbstractGame) -> bool:
    """Whether the solver is for games of this kind."""
    if isinstance(game, solver.solves):
        return True
    return getattr(solver, "_takes_scores", False) and (rounds_of(game) is None) == (solver.solves is Game)


def check_game(solver: Solver, game: AbstractGame) -> None:
    if not is_for(solver, game):
        remedy = "use solvers.Recursion()" if rounds_of(game) else "call game.discretize(rounds)"
        remedy = "leave the solver out" if isinstance(game, SymmetricGame) else remedy
        raise ValueError(
            f"solver {type(solver).__name__} is for a {solver.solves.__name__}, not a {type(game).__name__}; {remedy}"
        )
    if isinstance(game, Game) and is_built_in(solver):
        game._refuse_own_hamiltonian(type(solver).__name__)


def _overrides(solver: Solver, *methods: str) -> bool:
    """Whether the user wrote any of these methods."""
    return any(not getattr(type(solver), method).__module__.startswith("jaxdrift.") for method in methods)


def is_built_in(solver: Solver) -> TypeGuard[Scheme]:
    return isinstance(solver, Scheme) and not _overrides(solver, "potential", "error")


def estimates_error(solver: Solver) -> bool:
    return getattr(solver, "_estimates", False) or _overrides(solver, "error")


def with_solver(problem: Problem, game: AbstractGame, solver: Solver) -> Problem:
    """The game's problem, with the solver in it if that is the user's own."""
    return problem if is_built_in(solver) else changed(problem, own_solver=traced_solver(solver, game._in_unit_time()))


def plan_for(
    solver: Solver, game: AbstractGame, problem: Problem, request: Request, batch: Batch | None = None
) -> Plan:
    """The solver's plan for a game and its problem, or for a `batch` with their structure."""
    check_game(solver, game)
    refusal = solver.refusal(game) if _overrides(solver, "refusal") else None
    if refusal is not None:
        raise GameError(refusal)
    batch, is_formula = batch or Batch.of(problem), not is_built_in(solver) or solver._is_formula
    if request.region == math.inf and (has_known_tails(problem) or not (is_formula or problem.is_limit_of_regret)):
        request = finite_request(problem, request, batch, CLEAR_OF_FORMULA if is_formula else CLEAR)
    if not is_built_in(solver):
        _check_terms(solver, problem)
        return OwnPlan(request, Cost(solver.cost(game), 8 * epsilon()))
    if solver._is_checked:
        request = dataclasses.replace(request, checked=True, estimate=True)
    return planned(solver, problem, request, batch)


def _check_terms(solver: Solver, problem: Problem) -> None:
    """A user's solver would ignore a term that it was not written for."""
    for term in problem.terms:
        name = term.removeprefix("a ").split()[0]
        if name not in solver.terms:
            raise GameError(
                f"{type(solver).__name__} cannot take {term}; if it does, declare terms = ({name!r},) in its class"
            )
