"""The `sweep` function, and what it tells its user: why games failed, and which gradients mean nothing."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.checks import GameError, Status
from jaxdrift._numerics.progress import progress_bar
from jaxdrift._sweep import hosts
from jaxdrift._sweep.blocks import Block
from jaxdrift._sweep.evaluation import gradient_name, solve_group
from jaxdrift._sweep.files import checked_path, load
from jaxdrift._sweep.groups import Group
from jaxdrift._sweep.ledger import Ledger, Output, checksum
from jaxdrift._sweep.record import describe, extended
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._noise import LatticeSteps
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
    description = describe(game, axes, solver, atol, gradients)
    path, earlier = None if output is None else checked_path(output, "sweep"), None
    if extend and path is None:
        raise ValueError("extend needs an output (--output), which holds the sweep to extend")
    if extend and path is not None and path.is_file():
        earlier, description = extended(load(path), description, path)
    ledger, store, is_first = Ledger(description), None, jax.process_index() == 0
    owners = hosts.deal(ledger)

    with contextlib.ExitStack() as on_exit:
        with hosts.together():
            if path is not None:
                store = Output(path, ledger, earlier, overwrite)
                on_exit.callback(store.lock.release)
                if store.finished is None:
                    store.begin()

        with hosts.together() as check_others:
            _solve_all(ledger, owners == jax.process_index(), store, progress if is_first else False, check_others)
        hosts.share(ledger, owners)
        _warn_of_still_jumps(ledger)

        with hosts.together():
            dataset = None if store is None else store.unchanged()
            if dataset is None:
                dataset = ledger.dataset()
                if failures := "\n".join(_failures(ledger)):
                    dataset.attrs["failures"] = failures
                dataset.attrs["checksum"] = checksum(dataset)
            if store is not None and is_first:
                store.finish(dataset)
    return dataset


def _solve_all(
    ledger: Ledger,
    here: Bool[np.ndarray, " games"],
    store: Output | None,
    progress: bool | None,
    check_others: Callable[[], None],
) -> None:
    """Fill in the ledger for the games that are `here`, in this process."""

    def blocks(group: Group) -> Iterator[Block]:
        members = group.members()
        if not len(places := ledger.unsolved(members[here[members]])):
            return
        try:
            if group.fault:
                raise group.fault
            yield from solve_group(group, places)
        except GameError as fault:
            # These are not journalled: a resumed sweep meets the same fault, and so can name it.
            rest = ledger.unsolved(places)
            ledger.faults.setdefault(fault.status, str(fault))
            ledger.enter(rest, {"status": np.full(len(rest), fault.status)})
            advance(len(rest))

    def enter(solved: Iterable[Block]) -> None:
        for places, results in solved:
            check_others()
            if len(places):
                ledger.enter(places, results)
                advance(len(places))
                if store is not None:
                    store.note(places)

    games = np.flatnonzero(here)
    with progress_bar("Solving", len(games), progress) as advance:
        advance(len(games) - len(ledger.unsolved(games)))
        try:
            waiting: Iterable[Block] = ()
            for group in ledger.groups:
                # Taking a group's first block, which is empty, traces it while the group before it compiles.
                following = blocks(group)
                next(following, None)
                enter(waiting)
                waiting = following
            enter(waiting)
        finally:
            if store is not None:
                store.flush()


def _failures(ledger: Ledger) -> Iterator[str]:
    """A line for each kind of failure, with the error that its first game raises on its own."""
    causes = {
        Status.BAD_LOSS: "the gradient is not finite, or the loss has a jump that it does not declare",
        Status.TOLERANCE_NOT_MET: "no affordable grid meets the tolerance, or it is below the value's rounding error",
    } | ledger.faults
    for status in map(Status, np.unique(ledger.status[ledger.status != Status.OK])):
        for group in ledger.groups:
            members = group.members()
            failed = members[ledger.status[members] == status]
            if status not in ledger.faults and group.is_solvable and len(failed):
                try:
                    value(group.game_at(failed[0]), group.solver)
                except GameError as error:
                    causes[status] = str(error)
                break
        yield f"{status.name} in {(ledger.status == status).sum():,} game(s): {causes.get(status, 'see Status')}"


def _warn_of_still_jumps(ledger: Ledger) -> None:
    moving = [path for path in ledger.description.gradients if path.split(".")[0] in ("loss", "start")]
    for group, path in itertools.product(ledger.groups, moving):
        if group.fault or not isinstance(group.problem.noise, LatticeSteps):
            continue
        facts, slopes = group.problem.loss.facts, ledger.numbers[gradient_name(path)][group.members()]
        if (facts.is_staircase or facts.may_hide_breaks) and (slopes == 0).any() and not np.nan_to_num(slopes).any():
            warnings.warn(
                f"the gradient in {path!r} is 0, since a small move of a jump passes no point of the lattice; "
                "ask the limit, with rounds=inf",
                stacklevel=3,
            )
            return
