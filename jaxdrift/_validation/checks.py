"""Conditions that raise where their verdict is known, and become a status where it is traced."""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxdrift._validation.arrays import known, peek, show


class Status(enum.IntEnum):
    """Why a game has no value. `OK` is 0; the codes are stored in files and never change.

    - `BAD_INPUT`: a parameter is not finite or is out of range, or the solver does not apply.
    - `TOO_FEW_ROUNDS`: δ exceeds δ₀, so the recursion is not the value of any game.
    - `BAD_LOSS`: the loss is not finite where sheep can go, or grows too fast to have a mean.
    - `BAND_TOO_NARROW`: sheep leave the `band` of the lattice that `Recursion` keeps.
    - `GRID_TOO_COARSE`: the drift is too strong for the solver's `points`.
    - `NOT_CONVERGED`: an iteration ran out of steps.
    - `TOO_LARGE`: the game needs more than the solver's `memory_limit`.
    - `TOLERANCE_NOT_MET`: no affordable grid reaches the tolerance.
    - `ILLEGAL_MOVE`: a player broke the rules of the game.
    """

    OK = 0
    BAD_INPUT = 1
    TOO_FEW_ROUNDS = 2
    BAD_LOSS = 3
    BAND_TOO_NARROW = 4
    GRID_TOO_COARSE = 5
    NOT_CONVERGED = 6
    TOO_LARGE = 7
    TOLERANCE_NOT_MET = 8
    ILLEGAL_MOVE = 9


class GameError(ValueError):
    """A `ValueError` that carries the status which the same failure gets in a batch."""

    def __init__(self, message: str, status: Status = Status.BAD_INPUT):
        super().__init__(message)
        self.status = status


class Check(NamedTuple):
    """A condition. The message is built only on failure, when the values that it quotes are known."""

    passed: Any
    message: Callable[[], str]
    status: Status = Status.BAD_INPUT


def require(name: str, array: Any, condition: Callable[[Any], Any], wanted: str) -> Check:
    """Check that `condition` holds for every entry of the argument `name`."""
    return Check(condition(peek(array)).all(), lambda: f"{name} must be {wanted}, but is {show(array)}")


def finite(**arrays: Any) -> Iterator[Check]:
    """Check that each named argument is finite."""
    for name, array in arrays.items():
        yield require(name, array, lambda x: abs(x) < np.inf, "finite")


def enforce(checks: Iterable[Check]) -> None:
    """Raise for the first check that is known to fail."""
    for check in checks:
        passed = known(check.passed)
        if passed is not None and not passed:
            raise GameError(check.message(), check.status)


def first_failure(checks: Iterable[Check]) -> Int[Array, ""]:
    """The status of the first check that fails."""
    status = jnp.zeros((), jnp.int32)
    for code, run in itertools.groupby(reversed(list(checks)), lambda check: check.status):
        passed = functools.reduce(operator.and_, (check.passed for check in run))
        status = jnp.where(passed, status, np.int32(code))
    return status
