"""The plan for a symmetric game."""

from jaxdrift._core.potential import Request
from jaxdrift._core.rounding import warn_of_rounds
from jaxdrift._native.backends import Backend, choose_target
from jaxdrift.games._symmetric import Experts, Multiclass, SymmetricGame
from jaxdrift.losses._scores import BestScore, NotLeading
from jaxdrift.solvers._symmetric.classes import ClassesPlan
from jaxdrift.solvers._symmetric.experts import ExpertsPlan
from jaxdrift.solvers._symmetric.limit import ClassesLimit, ExpertsLimit, LimitPlan
from jaxdrift.solvers._symmetric.rounds import SortedPlan

# By the number of scores: the finest grid's cells to a deviation.
_FOR_EXPERTS = {2: 24, 3: 20, 4: 14, 5: 10, 6: 6.5, 7: 5, 8: 4}
_FOR_CLASSES = {2: 48, 3: 24, 4: 12, 5: 8, 6: 5.5}
_COARSEST = 3.2
_NO_KERNEL = "it is one of many classes or experts"
# A game that stops at a rate is all but over after this many of its mean lifetimes.
_LIFETIMES = 10.0


def has_formula(game: SymmetricGame) -> bool:
    return isinstance(game, Multiclass) and game._is_limit and game.norm.is_edge and type(game.loss) is NotLeading


def plan_rounds(game: SymmetricGame, request: Request, memory_limit: float, backend: Backend) -> SortedPlan:
    choose_target(backend, _NO_KERNEL)
    assert game.rounds is not None
    common = game.rounds, game.dimension, request, memory_limit
    plan = ExpertsPlan(*common, type(game.loss) is BestScore) if isinstance(game, Experts) else ClassesPlan(*common)
    plan.check_size(game)  # type: ignore[arg-type]
    warn_of_rounds(game.rounds)
    return plan


def plan_limit(
    game: SymmetricGame, request: Request, points: int | None, memory_limit: float, backend: Backend
) -> LimitPlan:
    """`points` are the finest grid's along the lags."""
    choose_target(backend, _NO_KERNEL)
    reach = _reach(game) + request.region / 2
    default = (_FOR_EXPERTS if isinstance(game, Experts) else _FOR_CLASSES).get(game.dimension, _COARSEST)
    resolution = default if points is None else max((points - 1) / reach, _COARSEST)
    kind = ExpertsLimit if isinstance(game, Experts) else ClassesLimit
    lifetimes = 0.0 if game._rate is None else _LIFETIMES
    plan: LimitPlan = kind(request, game.dimension, resolution, reach, lifetimes, memory_limit)
    plan.check_size(game)
    return plan


def _reach(game: SymmetricGame) -> float:
    """How many deviations the lags run to."""
    for_drift = 0.5 if isinstance(game, Multiclass) else 0.0
    if type(game.loss) not in (BestScore, NotLeading):
        return 5.0 + for_drift
    # With these losses a far boundary matters only to a sheep that gets there and comes back.
    if game._rate is None:
        return 3.3 + for_drift
    # A random horizon has a longer tail. Many experts have a coarse grid, whose error is greater than the boundary's.
    return 4.6 if game.dimension <= 5 else 4.0
