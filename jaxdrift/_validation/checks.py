"""Conditions that raise where their verdict is known, and become a status where it is traced."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxdrift._validation.arrays import EitherArray, known, peek, show
from jaxdrift._validation.status import GameError, Status


class Check(NamedTuple):
    """A condition. The message is built only on failure, when the values that it quotes are known."""

    passed: Bool[ArrayLike, ""]
    message: Callable[[], str]
    status: Status = Status.BAD_INPUT


def require(name: str, array: ArrayLike, condition: Callable[..., EitherArray], wanted: str) -> Check:
    """Check that `condition` holds for every entry of the argument `name`."""
    return Check(condition(peek(array)).all(), lambda: f"{name} must be {wanted}, but is {show(array)}")


def finite(**arrays: ArrayLike) -> Iterator[Check]:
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
