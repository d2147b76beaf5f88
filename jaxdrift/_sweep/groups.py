"""Splitting a sweep into groups of games that share a structure, and so a compilation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxdrift._core.plan import Batch
from jaxdrift._core.problem import Problem, lower
from jaxdrift._core.solver import Solver, is_for
from jaxdrift._numerics.arrays import Scalar, Shape, float_type
from jaxdrift._numerics.checks import GameError, as_count
from jaxdrift._numerics.modules import arguments, changed
from jaxdrift._sweep.axes import SIZES, TERMS
from jaxdrift._sweep.blocks import Block, Blocking, Columns, Job, Places, blocking_to_measure, run_blocks
from jaxdrift._sweep.record import Description
from jaxdrift.games import _paths as paths
from jaxdrift.games._coefficients import as_coefficient, without_drift
from jaxdrift.games._common import AbstractGame, as_game, rounds_of
from jaxdrift.games._continuous import Game
from jaxdrift.solvers import Recursion
from jaxdrift.solvers._auto import choose_solver


@dataclasses.dataclass(frozen=True)
class _Measure:
    recipe: paths.Recipe
    function: Callable[..., Scalar]

    def __call__(self, template: AbstractGame, values: list[Array], last_round: Scalar | None) -> Scalar:
        return self.function(lower(self.recipe.finish(self.recipe.fill(template, values), last_round)))


@dataclasses.dataclass(frozen=True)
class Group:
    """`choices` are the entries that the group has of each axis that is not a parameter: one, or several `rounds`.

    Where these choices make no game, `fault` says why, and the `template` is the sweep's own game.
    """

    description: Description
    choices: dict[str, list[int]]
    recipe: paths.Recipe
    template: AbstractGame
    fault: GameError | None = None

    def members(self) -> Places:
        return self.description.places(self.choices)

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        return {path: paths.read(self.template, path).shape for path in self.recipe.paths}

    def columns(self, places: Places) -> Columns:
        axes, values, last_rounds = self.description.axes.values(), [], None
        for axis, entries in zip(axes, np.unravel_index(places, self.description.shape) if axes else (), strict=True):
            if axis.is_parameter:
                column = np.asarray(axis.values)[entries].astype(float_type())
                values.append(column.reshape(-1, *self._shapes[axis.path]))
            elif len(self.choices[axis.path]) > 1:
                last_rounds = np.array([axis.values[entry] for entry in entries], float_type())
        return values, last_rounds

    def run(self, job: Job, places: Places, blocking: Blocking) -> Iterator[Block]:
        return run_blocks(job, self.template, self.columns, places, blocking, self.description.code)

    @functools.cached_property
    def stand_in(self) -> AbstractGame:
        """A game with the structure that the solver will see."""
        return self.recipe.finish(changed(self.template, delta=without_drift(self.template.delta)))

    @functools.cached_property
    def problem(self) -> Problem:
        return lower(self.stand_in, check=False)

    @functools.cached_property
    def batch(self) -> Batch:
        varied = {path.split(".")[0] for path in (*self.recipe.paths, *self.description.gradients)}
        return Batch(len(self.members()), functools.cache(self._measure), bool(varied & {"steps", "diffusion"}))

    def _measure(self, function: Callable[..., Scalar]) -> np.ndarray:
        blocks = self.run(_Measure(self.recipe, function), self.members(), blocking_to_measure(self.batch.size))
        return np.concatenate([results for _, results in blocks])

    @property
    def given_solvers(self) -> list[Solver]:
        """Those of the sweep's solvers that are for this kind of game."""
        return [solver for solver in self.description.solvers if is_for(solver, self.stand_in)]

    @functools.cached_property
    def solver(self) -> Solver:
        """The first of the sweep's solvers that applies, or the default if none is for this kind of game."""
        given = self.given_solvers
        if len(given) > 1:
            given = [solver for solver in given if solver.refusal(self.stand_in) is None] or given
        return choose_solver(self.problem, next(iter(given), None), self.batch)

    @functools.cached_property
    def is_solvable(self) -> bool:
        """Whether it is a game that has a solver. If not, it meets the cause again when it is solved, as its status."""
        try:
            return self.fault is None and self.solver is not None
        except GameError:
            return False

    def game_at(self, place: int) -> AbstractGame:
        values, last_rounds = self.columns(np.array([place]))
        recipe = self.recipe if last_rounds is None else paths.Recipe(self.recipe.paths, int(last_rounds[0]))
        return recipe.finish(as_game(recipe.fill(self.template, [column[0] for column in values])))


def make_groups(description: Description) -> list[Group]:
    """A group for each combination of the axes that are not parameters."""
    game, axes, given = description.game, description.axes, description.solvers
    parameters = tuple(path for path in axes if axes[path].is_parameter)
    for first, second in itertools.permutations(parameters, 2):
        if second.startswith(f"{first}."):
            raise ValueError(f"axis {second!r} is a part of axis {first!r}; sweep only one of them")
    # A term that is swept as a number must be one in the template. So must a horizon that is differentiated.
    if "horizon" in (*parameters, *description.gradients) and isinstance(game, Game) and game.horizon is None:
        game = changed(game, horizon=np.ones((), float_type()))
    for path in set(parameters) & set(TERMS):
        if not hasattr(getattr(game, path), "shape"):
            game = changed(game, **{path: np.zeros(game.start.shape if path == "drift" else (), float_type())})

    structural = [path for path in axes if path not in (*parameters, "rounds")]
    groups, recipe = [], paths.Recipe(parameters, None)
    for entries in np.ndindex(*(len(axes[path].labels) for path in structural)):
        choices = {path: [entry] for path, entry in zip(structural, entries, strict=True)}
        try:
            template = _template(game, {path: axes[path].values[entry] for path, (entry,) in choices.items()})
        except GameError as fault:
            groups.append(Group(description, choices, recipe, game, fault))
            continue
        for path in parameters:
            wanted, found = paths.read(template, path).shape, np.shape(axes[path].values)[1:]
            if [size for size in wanted if size > 1] != [size for size in found if size > 1]:
                raise ValueError(f"axis {path!r} needs values of shape {wanted}, not {found}")
        group = Group(description, choices, recipe, template)
        groups += _by_rounds(group, axes["rounds"].values) if "rounds" in axes else [group]

    solvable = [group for group in groups if group.is_solvable]
    if given and solvable and not any(group.given_solvers for group in solvable):
        raise ValueError(f"solver {given[0]!r} is for a {given[0].solves.__name__}, and this sweep has none")
    return groups


def _by_rounds(group: Group, values: Iterable[float]) -> Iterator[Group]:
    """A group for each number of rounds, except that all the short games form one where their solver allows it."""

    def having(entries: list[int], rounds: int | None = None, fault: GameError | None = None) -> Group:
        recipe = paths.Recipe(group.recipe.paths, rounds)
        return dataclasses.replace(group, choices=group.choices | {"rounds": entries}, recipe=recipe, fault=fault)

    finite = {}
    for entry, value in enumerate(values):
        if rounds_of(group.template) is None and value == math.inf:
            yield having([entry])
            continue
        try:
            finite[entry] = as_count(value, "rounds")
        except GameError as fault:
            yield having([entry], fault=fault)
    by_length = sorted(finite, key=finite.__getitem__)
    while by_length:
        longest = having(by_length[-1:], finite[by_length[-1]])
        if len(by_length) > 1 and _serves_fewer_rounds(longest):
            yield having(sorted(by_length), finite[by_length[-1]])
            return
        yield longest
        by_length.pop()


def _serves_fewer_rounds(group: Group) -> bool:
    if isinstance(group.template, Game) and type(group.template).discretize is not Game.discretize:
        return False
    try:
        solver, problem = group.solver, group.problem
        return type(solver) is Recursion and not problem.is_symmetric and solver._serves_fewer_rounds(problem)
    except GameError:
        return False  # The group meets this fault again when it is solved, and it then becomes its status.


def _template(game: AbstractGame, changes: dict[str, Any]) -> AbstractGame:
    if not changes:
        return game
    # A subclass may not take the terms that it does not have.
    fields = {name: value for name, value in arguments(game).items() if value is not None or name not in TERMS}
    if isinstance(game, Game) and changes.keys() & {"steps", "diffusion"}:
        fields |= {"steps": None, "diffusion": None}
    # The origin suits any dimension. The drift is put back unchecked, since an axis may yet replace it.
    neutral = {"start": game.start if np.any(np.asarray(game.start)) else None, "delta": 0.0}
    fields |= {SIZES.get(path, path): value for path, value in changes.items()}
    fields |= {name: value for name, value in neutral.items() if name in fields}
    delta, template = changes.get("delta", game.delta), type(game)(**fields)
    return changed(template, delta=as_coefficient("delta", delta, template.dimension) if callable(delta) else delta)
