"""The solver that evaluates formulas."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from jaxdrift._closed_form.formulas import formula_for, uses_quadrature
from jaxdrift._games.continuous import Game
from jaxdrift._schemes.continuous_field import ContinuousField
from jaxdrift._schemes.interface import Plan, Request, Solver
from jaxdrift._schemes.rounding import position_rounding
from jaxdrift._validation.arrays import Point, Scalar, epsilon
from jaxdrift._validation.checks import Check
from jaxdrift._validation.status import GameError


class ClosedForm(Solver):
    """Formulas and quadrature, accurate to rounding; the default for a `Game` that has them.

    They cover `Exponential` and `HalfSpace` in any dimension. In one dimension they also cover every loss whose type
    shows it to be monotone, or symmetric and rising with |s| if δ is constant. The diffusion must be one
    matrix. Any other game is refused.
    """

    _solves: ClassVar = Game

    def _applies(self, game: Any) -> bool:
        return super()._applies(game) and formula_for(game) is not None

    def _plan(self, game: Game, request: Request) -> "FormulaPlan":
        if formula_for(game) is None:
            raise GameError(
                f"ClosedForm has no formula for the loss {type(game.loss).__name__} in d={game.dimension} with this "
                "norm, delta and diffusion; use solvers.HighOrder(), or leave the solver out"
            )
        return FormulaPlan(request)


@dataclasses.dataclass(frozen=True)
class FormulaPlan(Plan):
    request: Request
    memory_limit: float = math.inf

    @property
    def cells(self) -> int:
        return 256

    @property
    def time_steps(self) -> int:
        """About what a quadrature node costs, counted in cell updates."""
        return 100

    @property
    def arrays(self) -> float:
        return 8

    @property
    def relative_rounding(self) -> float:
        return 8 * epsilon()

    def run(self, game: Game, survey: None) -> "FormulaField":
        return FormulaField(game, self.request, {1: 601, 2: 121, 3: 41}.get(game.dimension, 3))


class FormulaField(ContinuousField):
    def checks(self) -> Iterator[Check]:
        if uses_quadrature(game := jax.lax.stop_gradient(self.game)) and game._near_start(game._loss)[1] is None:
            nearby = game._loss._sample(game._origin[None] + np.array([[-3.0], [0], [3]]) * game._spread)
            yield position_rounding(game, (nearby.min(), nearby.max())).check()  # type: ignore[union-attr]

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        formula = formula_for(self.game)
        assert formula is not None
        return formula(self.game, point, theta)
