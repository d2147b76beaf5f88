"""Converting and checking input. A check raises where its verdict is known, and is a status where it is traced."""

import enum
import importlib.util
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdrift._numerics.arrays import EitherArray, Numbers, Shape, eagerly, float_type, is_traced, known, peek, show


class Status(enum.IntEnum):
    """Why a game has no value. `OK` is 0; the codes are stored in files and never change.

    - `BAD_INPUT`: a parameter is not finite or is out of range, or the solver does not apply.
    - `TOO_FEW_ROUNDS`: δ exceeds δ₀, so the recursion is not the value of any game.
    - `BAD_LOSS`: the loss is not finite where sheep can go, or grows too fast to have a mean.
    - `BAND_TOO_NARROW`: sheep leave the `band` of the lattice that `Recursion` keeps.
    - `GRID_TOO_COARSE`: the drift is too strong for the solver's `points`.
    - `NOT_CONVERGED`: an iteration ran out of steps.
    - `TOO_LARGE`: the game needs more than the solver's `memory_limit`.
    - `TOLERANCE_NOT_MET`: the error may be over the tolerance. A traced solve tries one grid, and any other tries all
      that it can afford.
    - `ILLEGAL_MOVE`: a player broke the rules of the game.
    - `SPOILED_BY_ROUNDING`: the start is so far from the origin that the precision cannot hold the sheep's positions.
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
    SPOILED_BY_ROUNDING = 10


class GameError(ValueError):
    """The `ValueError` of a bad game, with the status that it gets in a batch. No other error becomes a status."""

    def __init__(self, message: str, status: Status = Status.BAD_INPUT):
        super().__init__(message)
        self.status = status


class Check(NamedTuple):
    """A condition, and the error for a game that fails it.

    A check on input has a function for its message, which is called only on failure. A check inside a compiled solve
    has a text instead, with a place such as "{:.3g}" for each of its `numbers`. If a finer grid would pass, the first
    of them is the points that it needs.
    """

    passed: Bool[ArrayLike, ""]
    message: Callable[[], str] | str
    status: Status = Status.BAD_INPUT
    numbers: tuple[ArrayLike, ...] = ()


class Verdict(eqx.Module):
    """The outcome of a compiled solve's checks. It has all that the error needs, so nothing is solved again.

    Attributes:
        failed: The place of the first check that failed, counted from 1, or 0 if all passed.
        numbers: Those of that check.
        errors: The message and the status of each check.
    """

    failed: Int[Array, ""]
    numbers: Float[Array, " most"]
    errors: tuple[tuple[Callable[[], str] | str, Status], ...] = eqx.field(static=True)

    @classmethod
    def of(cls, checks: Iterable[Check]) -> "Verdict":
        checks = list(checks)
        failed = jnp.zeros((), jnp.int32)
        numbers = jnp.zeros(max((len(check.numbers) for check in checks), default=0))
        for place, check in reversed(list(enumerate(checks, 1))):
            failed = jnp.where(check.passed, failed, np.int32(place))
            own = jnp.resize(jnp.array(check.numbers, float), numbers.shape) if check.numbers else 0.0
            numbers = jnp.where(check.passed, numbers, jax.lax.stop_gradient(own))
        return cls(failed, numbers, tuple((check.message, check.status) for check in checks))

    def checks(self) -> Iterator[Check]:
        for place, error in enumerate(self.errors, 1):
            yield Check(peek(self.failed) != place, *error, tuple(peek(self.numbers)))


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
            numbers = np.array(check.numbers, float).tolist()
            message = check.message() if callable(check.message) else check.message.format(*numbers)
            raise GameError(message, check.status)


def first_failure(checks: Iterable[Check]) -> Int[EitherArray, ""]:
    """The status of the first check that fails. It is in NumPy if all the verdicts are known."""
    status: EitherArray = np.zeros((), np.int32)
    for check in reversed(list(checks)):
        passed = known(check.passed)
        if passed is None:
            status = jnp.where(check.passed, status, np.int32(check.status))
        elif not passed:
            status = np.array(check.status, np.int32)
    return status


_MOST_COUNT = 2e9


def as_float(
    value: Numbers, name: str, *, ndim: tuple[int, ...] | None = None, shape: Callable[[Shape], Shape] | None = None
) -> Float[Array, "..."]:
    """Convert the argument `name` to the working precision. What is known stays known, even under `jit`."""
    traced = is_traced(value)
    array: EitherArray
    try:
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise GameError(f"{name} must be a number or a rectangular array of numbers, not {value!r}") from error
    if array.dtype.kind not in "fiub":
        raise GameError(f"{name} must hold real numbers, not {value!r}")
    if ndim is not None and array.ndim not in ndim:
        wanted = " or ".join(("a single number", "a list of numbers", "a matrix")[n] for n in ndim)
        hint = "; to solve many games use jax.vmap or jaxdrift.sweep" if array.ndim > max(ndim) else ""
        raise GameError(f"{name} must be {wanted}, but has shape {array.shape}{hint}")
    if shape is not None:
        array = array.reshape(shape(array.shape))
    return jnp.asarray(array, float_type()) if traced else eagerly(jax.device_put, array.astype(float_type()))


def as_rows(value: Numbers, name: str) -> Float[Array, "count d"]:
    """Convert the argument `name`, which has a vector in each row, or is a flat list for d = 1."""
    rows = as_float(value, name, ndim=(1, 2), shape=lambda shape: (*shape, 1)[:2])
    if rows.size == 0:
        raise GameError(f"{name} is empty")
    return rows


def as_count(value: Any, name: str, *, least: int = 1) -> int:
    """Convert the argument `name` to a static whole number."""
    if is_traced(value):
        raise GameError(f"{name} sets the size of arrays, so it cannot be traced; pass a Python int")
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not float(number).is_integer():
        raise GameError(f"{name} must be a whole number, not {value!r}")
    if number < least:
        raise GameError(f"{name} must be at least {least}, not {int(float(number))}")
    if float(number) > _MOST_COUNT:
        raise GameError(f"{name} = {float(number):.3g} is over the limit of {_MOST_COUNT:.0e}", Status.TOO_LARGE)
    return int(float(number))


def as_size(value: Any, name: str, *, zero: bool = False, infinite: bool = False) -> float:
    """Convert the argument `name` to a static positive number."""
    if is_traced(value):
        raise GameError(f"{name} is static, so it cannot be traced; pass a Python number")
    number = value.item() if getattr(value, "shape", None) == () else value
    size = float(number) if isinstance(number, numbers.Real) else np.nan
    if not (size > 0 or (zero and size == 0)) or (size == np.inf and not infinite):
        raise GameError(f"{name} must be a {'non-negative' if zero else 'positive'} number, not {value!r}")
    return size


def require_extra(extra: str, module: str) -> None:
    """Say which extra brings the module, if it is missing."""
    if importlib.util.find_spec(module) is None:
        remedy = f"in a clone, run pip install '.[{extra}]'"
        raise ModuleNotFoundError(f"this needs {module}, from the extra jaxdrift[{extra}]; {remedy}", name=module)
