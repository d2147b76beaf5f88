"""The solver that evaluates formulas."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxdrift._closed_form.formulas import QUADRATURE_NODES, formula_for, uses_quadrature
from jaxdrift._games.common import AbstractGame
from jaxdrift._games.continuous import Game
from jaxdrift._games.symmetric import SymmetricGame
from jaxdrift._schemes.field import Field
from jaxdrift._schemes.function_plan import FunctionField, FunctionPlan, PointFunction
from jaxdrift._schemes.plan import Batch, Plan, Request
from jaxdrift._schemes.rounding import position_rounding
from jaxdrift._schemes.running import solve_by
from jaxdrift._schemes.solver import Solver
from jaxdrift._symmetric.planning import has_formula
from jaxdrift._symmetric.plurality import PluralityPlan
from jaxdrift._validation.arrays import Scalar, float_type
from jaxdrift._validation.checks import Check
from jaxdrift._validation.status import GameError


class ClosedForm(Solver):
    """Formulas and quadrature, accurate to rounding.

    They cover `Exponential` and `HalfSpace` in any dimension. In one dimension they also cover every loss whose type
    shows it to be monotone, or symmetric and rising with |s| if δ is constant. The diffusion must be one
    matrix. They cover the limit of `games.multiclass` with its default loss and norm. Any other game is refused.
    """

    _is_exact: ClassVar = True

    def refusal(self, game: AbstractGame) -> str | None:
        if isinstance(game, SymmetricGame):
            return (
                None
                if has_formula(game)
                else "ClosedForm has a formula only for many classes with the default loss and norm"
            )
        if game._terms:
            return f"ClosedForm cannot take {game._terms[0]}; use solvers.HighOrder(), or leave the solver out"
        if isinstance(game, Game) and formula_for(game) is not None:
            return None
        return (
            f"ClosedForm has no formula for the loss {type(game.loss).__name__} in d={game.dimension} with this "
            "norm, delta and diffusion; use solvers.HighOrder(), or leave the solver out"
        )

    def potential(self, game: AbstractGame) -> PointFunction:
        if (refusal := self.refusal(game)) is not None:
            raise GameError(refusal)
        if isinstance(game, SymmetricGame):
            return solve_by(game, PluralityPlan(Request("all")), throw=True).potential
        return jax.tree_util.Partial(_potential, game)

    def cost(self, game: AbstractGame) -> float:
        """A node of the quadrature takes about 150 operations."""
        return 150 * QUADRATURE_NODES

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        return PluralityPlan(request) if isinstance(game, SymmetricGame) else FormulaPlan(self, request)

    def _is_for(self, game: AbstractGame) -> bool:
        return game._is_limit


def _potential(game: Game, s: ArrayLike, t: ArrayLike) -> Scalar:
    formula = formula_for(game)
    assert formula is not None
    return formula(game, jnp.asarray(s, float_type()).reshape(-1), 1 - jnp.asarray(t, float_type()))


class FormulaField(FunctionField):
    @property
    def is_elementwise(self) -> bool:
        return not uses_quadrature(self.game)


@dataclasses.dataclass(frozen=True)
class FormulaPlan(FunctionPlan):
    def run(self, game: AbstractGame, survey: None) -> Field:
        return FormulaField(**vars(super().run(game, survey)))

    def checks(self, game: AbstractGame, survey: None) -> Iterator[Check]:
        assert isinstance(game, Game)
        if uses_quadrature(game):
            nearby = game._loss._sample(game._origin[None] + np.array([[-3.0], [0], [3]]) * game._spread)
            if (rounding := position_rounding(game, (nearby.min(), nearby.max()))) is not None:
                yield rounding.check()
