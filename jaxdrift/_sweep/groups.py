"""Splitting a sweep into groups of games that share a structure, and so a compilation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxdrift._core.plan import Batch
from jaxdrift._core.problem import Problem, lower
from jaxdrift._core.solver import Solver, is_for
from jaxdrift._numerics.arrays import Scalar, Shape, float_type
from jaxdrift._numerics.checks import GameError, as_count
from jaxdrift._numerics.modules import arguments, changed
from jaxdrift._sweep.axes import SIZES, TERMS, Axis
from jaxdrift._sweep.blocks import Columns, Places, blocking_to_measure, run_blocks
from jaxdrift.games import _paths as paths
from jaxdrift.games._coefficients import as_coefficient, without_drift
from jaxdrift.games._common import AbstractGame, as_game, rounds_of
from jaxdrift.games._continuous import Game
from jaxdrift.games._paths import Recipe
from jaxdrift.solvers import Recursion
from jaxdrift.solvers._auto import choose_solver


@dataclasses.dataclass(frozen=True)
class _Measure:
    recipe: Recipe
    function: Callable[..., Scalar]

    def __call__(self, template: AbstractGame, values: list[Array], last_round: Scalar | None) -> Scalar:
        return self.function(lower(self.recipe.finish(self.recipe.fill(template, values), last_round)))


@dataclasses.dataclass(frozen=True)
class Group:
    """`choices` are the entries that the group has of each axis that is not a parameter: one, or several `rounds`.

    Where these choices make no game, `fault` says why, and the `template` is the sweep's own game.
    `code` is the sweep's digest of the user's own functions.
    """

    axes: tuple[Axis, ...]
    choices: dict[str, list[int]]
    recipe: Recipe
    solvers: Sequence[Solver]
    gradients: tuple[str, ...]
    template: AbstractGame
    fault: GameError | None = None
    code: str | None = None

    @property
    def _entries(self) -> list[Sequence[int]]:
        return [self.choices.get(axis.path, range(len(axis.labels))) for axis in self.axes]

    @property
    def size(self) -> int:
        return math.prod(map(len, self._entries))

    def members(self) -> Places:
        """The games' places in the flattened sweep."""
        places = np.zeros(1, int)
        for axis, entries in zip(self.axes, self._entries, strict=True):
            places = (places[:, None] * len(axis.labels) + np.array(entries)).ravel()
        return places

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        return {path: paths.read(self.template, path).shape for path in self.recipe.paths}

    def columns(self, places: Places) -> Columns:
        entries = np.unravel_index(places, [len(axis.labels) for axis in self.axes]) if self.axes else ()
        values, last_rounds = [], None
        for axis, entry in zip(self.axes, entries, strict=True):
            if axis.is_parameter:
                values.append(np.asarray(axis.values)[entry].astype(float_type()).reshape(-1, *self._shapes[axis.path]))
            elif len(self.choices[axis.path]) > 1:
                last_rounds = np.array([axis.values[index] for index in entry], float_type())
        return values, last_rounds

    @functools.cached_property
    def stand_in(self) -> AbstractGame:
        """A game with the structure that the solver will see."""
        return self.recipe.finish(changed(self.template, delta=without_drift(self.template.delta)))

    @functools.cached_property
    def problem(self) -> Problem:
        return lower(self.stand_in, check=False)

    @functools.cached_property
    def batch(self) -> Batch:
        varied = {path.split(".")[0] for path in (*self.recipe.paths, *self.gradients)}
        return Batch(self.size, functools.cache(self._measure), varies_noise=bool(varied & {"steps", "diffusion"}))

    def _measure(self, function: Callable[..., Scalar]) -> np.ndarray:
        blocks = run_blocks(_Measure(self.recipe, function), self, self.members(), blocking_to_measure(self.size))
        return np.concatenate([results for _, results in blocks])

    @property
    def given_solvers(self) -> list[Solver]:
        """Those of the sweep's solvers that are for this kind of game."""
        return [solver for solver in self.solvers if is_for(solver, self.stand_in)]

    @functools.cached_property
    def solver(self) -> Solver:
        """The first of the sweep's solvers that applies, or the default if none is for this kind of game."""
        able = [solver for solver in self.given_solvers if solver.refusal(self.stand_in) is None]
        return choose_solver(self.problem, next(iter(able + self.given_solvers), None), self.batch)

    def game_at(self, place: int) -> AbstractGame:
        values, last_rounds = self.columns(np.array([place]))
        recipe = self.recipe if last_rounds is None else Recipe(self.recipe.paths, int(last_rounds[0]))
        return recipe.finish(as_game(recipe.fill(self.template, [column[0] for column in values])))


def make_groups(
    game: AbstractGame, axes: Sequence[Axis], solvers: Sequence[Solver], gradients: tuple[str, ...]
) -> list[Group]:
    parameters = [axis for axis in axes if axis.is_parameter]
    for first, second in itertools.permutations(parameters, 2):
        if second.path.startswith(f"{first.path}."):
            raise ValueError(f"axis {second.path!r} is a part of axis {first.path!r}; sweep only one of them")
    for path in {axis.path for axis in parameters} & set(TERMS):
        if not hasattr(getattr(game, path), "shape"):
            zero = np.zeros(game.start.shape if path == "drift" else (), float_type())
            game = changed(game, **{path: np.ones_like(zero) if path == "horizon" else zero})
    if "horizon" in gradients and isinstance(game, Game) and game.horizon is None:
        game = changed(game, horizon=np.ones((), float_type()))
    structural = [axis for axis in axes if not axis.is_parameter and axis.path != "rounds"]
    rounds = next((axis for axis in axes if axis.path == "rounds"), None)
    groups = []
    for entries in itertools.product(*(range(len(axis.labels)) for axis in structural)):
        chosen = list(zip(structural, entries, strict=True))
        recipe = Recipe(tuple(axis.path for axis in parameters), None)
        group = Group(tuple(axes), {axis.path: [entry] for axis, entry in chosen}, recipe, solvers, gradients, game)
        try:
            template = _template(game, {axis.path: axis.values[entry] for axis, entry in chosen})
        except GameError as fault:
            groups.append(dataclasses.replace(group, fault=fault))
            continue
        for axis in parameters:
            _check_shape(template, axis)
        group = dataclasses.replace(group, template=template)
        groups += [group] if rounds is None else _by_rounds(group, list(rounds.values))
    return groups


def _by_rounds(group: Group, values: Sequence[float]) -> Iterator[Group]:
    """A group for each number of rounds, except that all the short games form one where their solver allows it."""

    def having(entries: list[int], rounds: int | None = None, fault: GameError | None = None) -> Group:
        recipe = Recipe(group.recipe.paths, rounds)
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


def _check_shape(template: AbstractGame, axis: Axis) -> None:
    wanted, given = paths.read(template, axis.path).shape, np.shape(axis.values)[1:]
    if [size for size in wanted if size > 1] != [size for size in given if size > 1]:
        raise ValueError(f"axis {axis.path!r} needs values of shape {wanted}, not {given}")
