"""What a finished sweep tells its user: why games failed, and which gradients mean nothing."""

import itertools
import warnings

import numpy as np

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.checks import GameError, Status
from jaxdrift._sweep.evaluation import gradient_name
from jaxdrift._sweep.groups import Group
from jaxdrift._sweep.ledger import Ledger
from jaxdrift.games._noise import LatticeSteps
from jaxdrift.solvers._solve import value


def explain_failures(
    groups: list[Group], solvers: list[Solver | None], faults: dict[Status, str], ledger: Ledger
) -> list[str]:
    """A line for each kind of failure, with the error that its first game raises on its own."""
    causes = {
        Status.BAD_LOSS: "the gradient is not finite, or the loss has a jump that it does not declare",
        Status.TOLERANCE_NOT_MET: "no affordable grid meets the tolerance, or it is below the value's rounding error",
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


def warn_of_still_jumps(groups: list[Group], gradients: tuple[str, ...], ledger: Ledger) -> None:
    for group, path in itertools.product(groups, gradients):
        if (
            group.fault
            or path.split(".")[0] not in ("loss", "start")
            or not isinstance(group.problem.noise, LatticeSteps)
        ):
            continue
        facts, slopes = group.problem.loss.facts, ledger.numbers[gradient_name(path)][group.members()]
        if (facts.is_staircase or facts.may_hide_breaks) and (slopes == 0).any() and not np.nan_to_num(slopes).any():
            warnings.warn(
                f"the gradient in {path!r} is 0, since a small move of a jump passes no point of the lattice; "
                "ask the limit, with rounds=inf",
                stacklevel=4,
            )
            return
