"""The `sweep` function."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.checks import GameError, Status
from jaxdrift._numerics.progress import progress_bar
from jaxdrift._sweep import hosts
from jaxdrift._sweep.blocks import Places
from jaxdrift._sweep.evaluation import Results, solve_group
from jaxdrift._sweep.extension import saved_description, shared_places, union
from jaxdrift._sweep.files import load, refuse_to_replace, result_path, save
from jaxdrift._sweep.groups import Group
from jaxdrift._sweep.ledger import Journal, Ledger
from jaxdrift._sweep.output import confirm, rehearse_saving, reuse_finished
from jaxdrift._sweep.preparing import describe, prepared
from jaxdrift._sweep.record import Description
from jaxdrift._sweep.reports import explain_failures, warn_of_still_jumps
from jaxdrift.games._common import AbstractGame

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
    description = describe(game, axes, solver, atol, gradients)
    path, earlier = None if output is None else result_path(output), None
    if extend and path is None:
        raise ValueError("extend needs an output (--output), which holds the sweep to extend")
    if extend and path is not None and path.is_file():
        earlier = saved_description(load(path), description, path)
        description = union(earlier, description, path)
    with contextlib.ExitStack() as locks:
        return _sweep(description, earlier, path, overwrite, progress, locks)


def _keep_earlier(earlier: Description, description: Description, ledger: Ledger, path: Path) -> "xr.Dataset | None":
    """Enter the games of the sweep that is extended. Returns it if nothing is to be added."""
    earlier, _, _, theirs = prepared(earlier)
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
    description, groups, solvers, ledger = prepared(description)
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
        faults = solve_all(groups, here, description, ledger, journal, advance)
    hosts.share(ledger, owners)
    warn_of_still_jumps(groups, description.gradients, ledger)

    with hosts.together():
        if finished is not None and path is not None:
            confirm(finished, ledger, path)
        if finished is not None and np.array_equal(finished["status"].values.ravel(), ledger.status):
            dataset = finished
        else:
            dataset = description.dataset(ledger, explain_failures(groups, solvers, faults, ledger))
            if path is not None and is_first:
                save(dataset, path, overwrite=overwrite or finished is not None or earlier is not None)
        if journal is not None and is_first:
            journal.remove()
    return dataset


def solve_all(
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
        """The group's blocks, once its program has begun to compile."""
        rest = blocks(group)
        next(rest, None)
        return rest

    def enter(group_blocks: Iterable[tuple[Places, Results]]) -> None:
        for places, results in group_blocks:
            if len(places):
                ledger.enter(places, results)
                advance(len(places))
                if journal is not None:
                    journal.note(places)

    try:
        waiting: Iterable[tuple[Places, Results]] = ()
        for group in groups:
            # This group is traced while the one before it compiles.
            following = begun(group)
            enter(waiting)
            waiting = following
        enter(waiting)
    finally:
        if journal is not None:
            journal.save()
    return faults
