"""The `sweep` function."""

import contextlib
import dataclasses
import itertools
import math
import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import all_known, epsilon
from jaxdrift._numerics.checks import GameError, Status, as_size
from jaxdrift._numerics.progress import progress_bar
from jaxdrift._studies.tuning import below_rounding, needs_reference
from jaxdrift._sweep import hosts
from jaxdrift._sweep.axes import read_axes
from jaxdrift._sweep.blocks import Places
from jaxdrift._sweep.evaluation import Results, gradient_name, solve_group
from jaxdrift._sweep.extension import saved_description, shared_places, union
from jaxdrift._sweep.files import load, refuse_to_replace, result_path, save
from jaxdrift._sweep.groups import Group, make_groups
from jaxdrift._sweep.ledger import Journal, Ledger
from jaxdrift._sweep.output import rehearse_saving, reuse_finished
from jaxdrift._sweep.record import UNKNOWN_CODE, Description, code_digest, own_programs
from jaxdrift.games import _paths as paths
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._conversion import as_game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.solvers._auto import check_solver
from jaxdrift.solvers._solve import value

if TYPE_CHECKING:
    import xarray as xr


def sweep(
    game: AbstractGame,
    axes: Mapping[str, Any],
    *,
    solver: Solver | Sequence[Solver] | None = None,
    atol: float | None = None,
    gradients: str | Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    extend: bool = False,
    progress: bool | None = None,
) -> "xr.Dataset":
    """Solve the game at every combination of the axes' values, on all cores, devices and hosts.

    Args:
        game: The game that the axes change.
        axes: Values for dotted paths, such as `"delta"` or `"loss.half_width"`. `"loss"`, `"norm"`, `"steps"` and
            `"diffusion"` also take a mapping from labels to values of any types, and `"delta"`, `"running_cost"`,
            `"stopping"` and `"drift"` take all that those arguments do.
            One of `games` takes `"classes"` or `"experts"`.
            On a `Game`, `"rounds"` discretizes last, so δ and gradients stay unscaled, and `inf` is the continuous
            game.
        solver: A solver, or several. Each game takes the first that applies, or its default if none is for its kind.
        atol: The error to meet. Each game that misses it is solved again on finer grids.
        gradients: Paths to differentiate the value in.
        output: A `.nc` or `.csv` file to save to. Blocks are saved as they finish, so the same call resumes.
        overwrite: Whether to replace an output that holds something else.
        extend: Whether to keep the games of an output that holds this sweep on other values of the same axes, solve
            only the new ones, and save the union. An output that holds anything else is then never replaced.
        progress: Whether to show a bar; by default, once the sweep has run for two seconds.

    Returns:
        A dataset with `value`, `status`, `error_estimate` where a solver has one, and `d_<path>` for each gradient.
        A wrong path raises. A bad value gets a failing status and NaN, and `attrs["failures"]` gives the causes.
    """
    description = _describe(game, axes, solver, atol, gradients)
    path, earlier = None if output is None else result_path(output), None
    if extend and path is None:
        raise ValueError("extend needs an output (--output), which holds the sweep to extend")
    if extend and path is not None and path.is_file():
        earlier = saved_description(load(path), description, path)
        description = union(earlier, description, path)
    with contextlib.ExitStack() as locks:
        return _sweep(description, earlier, path, overwrite, progress, locks)


def _prepared(description: Description) -> tuple[Description, list[Group], list[Solver | None], Ledger]:
    groups = make_groups(description.game, description.axes, description.solvers, description.gradients)
    solvers = _assign_solvers(groups, description.solvers)
    if (description := _with_code(description, groups, solvers)).code is not None:
        groups = [dataclasses.replace(group, code=description.code) for group in groups]
    games = math.prod(len(axis.labels) for axis in description.axes)
    return description, groups, solvers, Ledger(games, _variable_shapes(groups, solvers, description))


def _keep_earlier(earlier: Description, description: Description, ledger: Ledger, path: Path) -> "xr.Dataset | None":
    """Enter the games of the sweep that is extended. Returns it if nothing is to be added."""
    earlier, _, _, theirs = _prepared(earlier)
    saved = reuse_finished(earlier, theirs, path, overwrite=False, remedy="choose another output")
    before, now = shared_places(earlier, description)
    ledger.enter(now, theirs.entries(before))
    return saved if len(now) == len(ledger.status) else None


def _sweep(
    description: Description,
    earlier: Description | None,
    path: Path | None,
    overwrite: bool,
    progress: bool | None,
    locks: contextlib.ExitStack,
) -> "xr.Dataset":
    description, groups, solvers, ledger = _prepared(description)
    owners = hosts.deal(groups, len(ledger.status))
    finished, journal, is_first = None, None, jax.process_index() == 0
    with hosts.together():
        if path is not None:
            if earlier is None:
                finished = reuse_finished(description, ledger, path, overwrite)
            else:
                finished = _keep_earlier(earlier, description, ledger, path)
            journal = Journal(path, description.fingerprint, description.has, ledger, overwrite=overwrite)
            if finished is None:
                rehearse_saving(description, ledger, path)
                journal.begin()
                if is_first:
                    locks.enter_context(journal.locked())
                    refuse_to_replace(path, overwrite or earlier is not None)

    here = owners == jax.process_index()
    with (
        hosts.together() as check_others,
        progress_bar("Solving", int(here.sum()), progress if is_first else False) as show,
    ):

        def advance(count: int) -> None:
            check_others()
            show(count)

        advance(int(here.sum()) - len(ledger.unsolved(np.flatnonzero(here))))
        faults = _solve_all(groups, here, description, ledger, journal, advance)
    hosts.share(ledger, owners)
    _warn_of_still_jumps(groups, description.gradients, ledger)

    with hosts.together():
        if finished is not None and np.array_equal(finished["status"].values.ravel(), ledger.status):
            dataset = finished
        else:
            dataset = description.dataset(ledger, _explain(groups, solvers, faults, ledger))
            if path is not None and is_first:
                save(dataset, path, overwrite=overwrite or finished is not None or earlier is not None)
        if journal is not None and is_first:
            journal.remove()
    return dataset


def _warn_of_still_jumps(groups: list[Group], gradients: tuple[str, ...], ledger: Ledger) -> None:
    for group, path in itertools.product(groups, gradients):
        if group.fault or path.split(".")[0] not in ("loss", "start") or not isinstance(group.stand_in, DiscreteGame):
            continue
        loss, slopes = group.template._loss, ledger.numbers[gradient_name(path)][group.members()]
        if (loss._is_staircase or loss._may_hide_breaks) and (slopes == 0).any() and not np.nan_to_num(slopes).any():
            warnings.warn(
                f"the gradient in {path!r} is 0, since a small move of a jump passes no point of the lattice; "
                "ask the limit, with rounds=inf",
                stacklevel=4,
            )
            return


def _with_code(description: Description, groups: list[Group], solvers: list[Solver | None]) -> Description:
    if not (programs := list(own_programs(groups, solvers, with_gradients=bool(description.gradients)))):
        return description
    return dataclasses.replace(description, code=code_digest(programs) or UNKNOWN_CODE + uuid.uuid4().hex)


def _describe(
    game: AbstractGame,
    axes: Mapping[str, Any],
    solver: Solver | Sequence[Solver] | None,
    atol: float | None,
    gradients: str | Sequence[str],
) -> Description:
    if all_known(game := as_game(game)) is None:
        raise ValueError("sweep runs eagerly; under jit, use jax.vmap(jaxdrift.value)")
    solvers = () if solver is None else tuple(solver) if isinstance(solver, Sequence) else (solver,)
    for each in solvers:
        check_solver(each)
    if atol is not None and (atol := as_size(atol, "atol")) < epsilon():
        raise below_rounding(atol)
    wanted = (gradients,) if isinstance(gradients, str) else tuple(dict.fromkeys(gradients))
    return Description(game, tuple(read_axes(game, axes)), solvers, atol, wanted)


def _assign_solvers(groups: list[Group], given: tuple[Solver, ...]) -> list[Solver | None]:
    solvers: list[Solver | None] = []
    for group in groups:
        try:
            solvers.append(None if group.fault else group.solver)
        except GameError:
            solvers.append(None)
    solved = [group for group, solver in zip(groups, solvers, strict=True) if solver is not None]
    if given and solved and not any(group.given_solvers for group in solved):
        raise ValueError(f"solver {given[0]!r} is for a {given[0].solves.__name__}, and this sweep has none")
    return solvers


def _variable_shapes(
    groups: list[Group], solvers: list[Solver | None], description: Description
) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"value": ()}
    if any(solver._estimates_error or (description.atol and needs_reference(solver)) for solver in solvers if solver):
        shapes["error_estimate"] = ()
    for path in description.gradients:
        found = {paths.read(group.template, path).shape for group in groups if not group.fault}
        if len(found) > 1:
            raise ValueError(f"gradient {path!r} has different shapes in different games, {found}; split the sweep")
        shapes[gradient_name(path)] = next(iter(found), ())
    return shapes


def _solve_all(
    groups: list[Group],
    here: Bool[np.ndarray, " games"],
    description: Description,
    ledger: Ledger,
    journal: Journal | None,
    advance: Callable[[int], None],
) -> dict[Status, str]:
    """Fill this process's part of the ledger. Returns the causes that failed many games at once."""
    faults: dict[Status, str] = {}

    def blocks(group: Group) -> Iterator[tuple[Places, Results]]:
        members = group.members()
        if not len(places := ledger.unsolved(members[here[members]])):
            return
        try:
            if group.fault:
                raise group.fault
            yield from solve_group(group, places, description.gradients, description.atol)
        except GameError as fault:
            # These are not journalled: a resumed sweep meets the same fault, and so can name it.
            status, rest = fault.status, ledger.unsolved(places)
            faults.setdefault(status, str(fault))
            ledger.enter(rest, {"status": np.full(len(rest), status)})
            advance(len(rest))

    def begun(group: Group) -> Iterator[tuple[Places, Results]]:
        return itertools.chain(list(itertools.islice(rest := blocks(group), 1)), rest)

    try:
        # One group compiles while the next is traced.
        for current, _ in itertools.pairwise(itertools.chain(map(begun, groups), [iter(())])):
            for places, results in filter(lambda block: len(block[0]), current):
                ledger.enter(places, results)
                advance(len(places))
                if journal is not None:
                    journal.note(places)
    finally:
        if journal is not None:
            journal.save()
    return faults


def _explain(groups: list[Group], solvers: list[Solver | None], faults: dict[Status, str], ledger: Ledger) -> list[str]:
    """A line for each kind of failure, with the error that its first game raises on its own."""
    causes = {
        Status.BAD_LOSS: "the gradient is not finite, or the loss has a jump that it does not declare",
        Status.TOLERANCE_NOT_MET: "the tolerance is below the rounding error of the value",
    } | faults
    lines = []
    for status in map(Status, np.unique(ledger.status[ledger.status != Status.OK])):
        for group, solver in zip(groups, solvers, strict=True):
            members = group.members()
            if status not in faults and solver and len(failed := members[ledger.status[members] == status]):
                try:
                    value(group.game_at(failed[0]), solver)
                except GameError as error:
                    causes[status] = str(error)
                break
        lines.append(
            f"{status.name} in {(ledger.status == status).sum():,} game(s): {causes.get(status, 'see Status')}"
        )
    return lines
