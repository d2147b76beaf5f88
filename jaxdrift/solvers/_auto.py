"""The one place that chooses a solver."""

import warnings
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxdrift._core.function_plan import PointFunction
from jaxdrift._core.plan import Batch, Plan
from jaxdrift._core.potential import Request
from jaxdrift._core.solver import Scheme, Solver
from jaxdrift._numerics.arrays import Scalar, known
from jaxdrift._numerics.modules import unchecked
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._noise import diffusions_of
from jaxdrift.solvers._either import EitherPlan
from jaxdrift.solvers._formulas import ClosedForm
from jaxdrift.solvers._grid.high_order import HighOrder
from jaxdrift.solvers._lattice.recursion import Recursion
from jaxdrift.solvers._radial.plan import is_isotropic
from jaxdrift.solvers._radial.solver import Radial


class Auto(Scheme):
    """The default. It takes the first of these that applies:

    1. `Recursion`, for a game with rounds.
    2. `ClosedForm`, where the game's types show that there is a formula.
    3. `Radial`, for a `Ball` or `Radial` loss with the 2-norm and one diffusion in d ≥ 2. In d = 2 and 3 the noise must
       also be isotropic, with no drift and no function of the position.
    4. `HighOrder`.

    All but isotropy is structure. Where the noise is traced the program itself looks at it, so eager and traced calls
    agree. Under `vmap` it then pays for both the ray and the grid.
    """

    solves: ClassVar = AbstractGame
    _ray: Radial = eqx.field(static=True)

    def __init__(self) -> None:
        self._ray = Radial()

    @property
    def _grid(self) -> HighOrder:
        return HighOrder(memory_limit=self._ray.memory_limit)

    def _choice(self, game: AbstractGame, batch: Batch) -> Solver:
        """Itself, if only the running program can choose."""
        if not game._is_limit:
            return Recursion()
        if ClosedForm().refusal(game) is None:
            return ClosedForm()
        if not isinstance(game, Game) or game.dimension == 1 or self._ray.refusal(game) is not None:
            return self._grid
        if game.dimension > 3:
            return self._ray
        if game.drift is not None or any("s" in each.traits.reads for each in game._functions.values()):
            return self._grid
        isotropic = _all_isotropic(game, batch)
        return self if isotropic is None else self._ray if isotropic else self._grid

    def error(self, game: AbstractGame) -> PointFunction | None:
        """That of the solver that it takes, or of the full grid where the noise is traced."""
        choice = self._choice(game, Batch.of(game))
        return (self._grid if choice is self else choice).error(game)

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        if (choice := self._choice(game, batch)) is not self:
            return choice._plan(game, request, batch)
        assert isinstance(game, Game)
        return EitherPlan(self._ray._fit(game, request, batch), self._grid._fit(game, request, batch))


def _all_isotropic(game: Game, batch: Batch) -> bool | None:
    """None if that is not known yet."""
    if batch.varies_noise and not isinstance(game._noise, jax.core.Tracer):
        return None if (each := batch.measure(_isotropy)) is None else bool(each.all())
    if (noise := known(game._noise)) is None:
        return None
    with np.errstate(all="ignore"):
        matrix = noise if game.steps is None else diffusions_of(noise, None)
        return bool(is_isotropic(matrix.reshape(game.dimension, game.dimension)))


def _isotropy(game: Game) -> Scalar:
    return jnp.asarray(is_isotropic(game._diffusions[0]), float)


def choose_solver(game: AbstractGame, solver: Solver | None, batch: Batch | None = None) -> Solver:
    """Convert the argument `solver`, for this game or for a batch with its structure."""
    solver, batch = Auto() if solver is None else solver, batch or Batch.of(game)
    check_solver(solver)
    solver._check_kind(game)
    if isinstance(solver, Radial) and game.dimension in (2, 3) and not game._terms and solver.refusal(game) is None:
        # A released `Radial` took any noise in these dimensions, so programs that rely on that get `Auto`'s choice.
        if isinstance(solver := unchecked(Auto, _ray=solver)._choice(game, batch), HighOrder):
            warnings.warn("this noise is not isotropic; pass Auto() and not Radial()", DeprecationWarning, stacklevel=3)
        return solver
    return solver._choice(game, batch) if isinstance(solver, Auto) else solver


def check_solver(solver: Solver) -> None:
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an instance of a solvers.Solver, such as HighOrder(), not {solver!r}")
