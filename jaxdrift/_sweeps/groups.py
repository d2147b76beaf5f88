"""Splitting a sweep into groups of games that share a structure, and so a compilation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxdrift._games import paths
from jaxdrift._games.common import AbstractGame
from jaxdrift._games.continuous import Game
from jaxdrift._games.paths import Recipe
from jaxdrift._grids.formulas import formula_for
from jaxdrift._numerics.arrays import as_count, float_type
from jaxdrift._numerics.printing import arguments
from jaxdrift._solving.arguments import as_game, choose_solver
from jaxdrift._sweeps.axes import Axis
from jaxdrift.solvers import ClosedForm
from jaxdrift.solvers._base import Solver


@dataclasses.dataclass(frozen=True)
class Group:
    """`template` is None where these choices make no game, and `fault` then says why."""

    axes: tuple[Axis, ...]
    choices: dict[int, int]
    recipe: Recipe
    template: Any = None
    fault: ValueError | None = None

    @property
    def size(self) -> int:
        return math.prod(len(axis.labels) for axis in self.axes if axis.is_parameter)

    def members(self) -> Int[np.ndarray, " size"]:
        """The games' places in the flattened sweep."""
        places = np.zeros(1, int)
        for position, axis in enumerate(self.axes):
            entries = np.arange(len(axis.labels)) if axis.is_parameter else np.array([self.choices[position]])
            places = (places[:, None] * len(axis.labels) + entries).ravel()
        return places

    def columns(self, places: Int[np.ndarray, " count"]) -> list[Float[np.ndarray, "count ..."]]:
        """The value of each of the recipe's paths, for the games at these places."""
        entries = np.unravel_index(places, [len(axis.labels) for axis in self.axes]) if self.axes else ()
        return [
            np.asarray(axis.values)[entry].astype(float_type()).reshape(-1, *paths.read(self.template, axis.path).shape)
            for axis, entry in zip(self.axes, entries, strict=True)
            if axis.is_parameter
        ]

    @functools.cached_property
    def stand_in(self) -> Any:
        """A game with the structure that the solver will see."""
        return self.recipe.finish(paths.write(self.template, "delta", np.zeros((), float_type())))

    def game_at(self, place: int) -> Any:
        values = [column[0] for column in self.columns(np.array([place]))]
        return self.recipe.finish(as_game(self.recipe.fill(self.template, values)))


def make_groups(game: AbstractGame, axes: Sequence[Axis]) -> list[Group]:
    parameters = [axis for axis in axes if axis.is_parameter]
    for first, second in itertools.permutations(parameters, 2):
        if second.path.startswith(f"{first.path}."):
            raise ValueError(f"axis {second.path!r} is a part of axis {first.path!r}; sweep only one of them")
    structural = {position: axis for position, axis in enumerate(axes) if not axis.is_parameter}
    groups = []
    for entries in itertools.product(*(range(len(axis.labels)) for axis in structural.values())):
        changes = {axis.path: axis.values[entry] for axis, entry in zip(structural.values(), entries, strict=True)}
        recipe = Recipe(tuple(axis.path for axis in parameters), None)
        group = Group(tuple(axes), dict(zip(structural, entries, strict=True)), recipe)
        try:
            template, rounds = _template(game, changes)
        except ValueError as fault:
            groups.append(dataclasses.replace(group, fault=fault))
            continue
        for axis in parameters:
            _check_shape(template, axis)
        groups.append(dataclasses.replace(group, template=template, recipe=Recipe(recipe.paths, rounds)))
    return groups


def _template(game: AbstractGame, changes: dict[str, Any]) -> tuple[Any, int | None]:
    rounds = None
    if isinstance(game, Game):
        rounds = changes.pop("rounds", math.inf)
        rounds = None if rounds == math.inf else as_count(rounds, "rounds")
    if not changes:
        return game, rounds
    fields = arguments(game)
    if isinstance(game, Game) and changes.keys() & {"steps", "diffusion"}:
        fields |= {"steps": None, "diffusion": None}
    # The origin suits any dimension. The drift is put back unchecked, since an axis may yet replace it.
    fields |= {"start": game.start if np.any(game.start) else None, "delta": 0.0}
    return paths.write(type(game)(**fields | changes), "delta", game.delta), rounds


def _check_shape(template: Any, axis: Axis) -> None:
    wanted, given = paths.read(template, axis.path).shape, np.shape(axis.values)[1:]
    if [size for size in wanted if size > 1] != [size for size in given if size > 1]:
        raise ValueError(f"axis {axis.path!r} needs values of shape {wanted}, not {given}")


def solver_for(game: Any, solvers: Sequence[Solver]) -> Solver:
    """The first of the solvers that applies to the game, or its default if none is for its kind."""
    of_kind = [solver for solver in solvers if isinstance(game, solver._solves)]
    able = [solver for solver in of_kind if not isinstance(solver, ClosedForm) or formula_for(game)]
    return choose_solver(game, next(iter(able + of_kind), None))
