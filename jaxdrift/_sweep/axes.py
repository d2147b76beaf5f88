"""The axes of a sweep."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdrift._numerics.arrays import show
from jaxdrift._numerics.checks import as_float
from jaxdrift._numerics.modules import arguments
from jaxdrift._sweep.plain import OPTIONAL_TERMS, Describe, to_plain
from jaxdrift.games._coefficients import Schedule, as_scalar_term, as_stopping
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._paths import suggestion
from jaxdrift.losses._base import as_loss

MOST_GAMES = 10**8
# An axis of numbers replaces whatever the game has for one of these.
TERMS = ("delta", *OPTIONAL_TERMS)
# The axes that change the number of scores, and their arguments.
SIZES = {"classes": "classes", "experts": "count", "count": "count"}


@dataclasses.dataclass(frozen=True)
class Axis:
    """`values` is an array for a parameter, whose games share a compilation, and a list where they may not.

    `given` holds the numbers as they came, if the labels are the decimals that they stand for.
    """

    path: str
    labels: np.ndarray
    values: np.ndarray | list[Any]
    given: np.ndarray | None = None

    @property
    def exact_labels(self) -> np.ndarray:
        return self.labels if self.given is None else self.given

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.values, np.ndarray)

    def has_labels(self, found: np.ndarray) -> bool:
        """Whether a saved sweep's labels are this axis's."""
        numeric = self.labels.dtype.kind == found.dtype.kind == "f"
        return any(np.array_equal(found, labels, equal_nan=numeric) for labels in (self.labels, self.exact_labels))

    def to_plain(self, describe: Describe) -> dict[str, Any]:
        """Without the values where they are the labels, which the result holds already."""
        if self.values is self.labels:
            return {"path": self.path}
        labels = {} if self.is_parameter else {"labels": to_plain(self.labels)}
        return {"path": self.path, **labels, "values": to_plain(self.values, describe)}


class Typed(NamedTuple):
    """Numbers that a user typed as decimals, and ranges between them."""

    values: np.ndarray


def _as_decimals(numbers: np.ndarray) -> np.ndarray:
    """The decimals that these numbers stand for: 0.3 for float32's nearest, and for the fourth of 0:1:11."""
    rounding = np.finfo(numbers.dtype)
    decimals = numbers.astype(float) if numbers.dtype == float else numbers.astype(str).astype(float)
    scale = abs(decimals[np.isfinite(decimals)]).max(initial=0)
    if len(numbers) > 2 and 1e-10 < scale < 1e10:
        # Between the ends of a range, a number is off by the rounding of the largest.
        noise, short = 4 * rounding.eps * scale, decimals.round(rounding.precision - 1 - math.ceil(math.log10(scale)))
        with np.errstate(invalid="ignore"):
            gaps = np.diff(decimals)
            in_range = np.pad((abs(np.diff(gaps)) <= 2 * noise) & (abs(gaps[1:]) > 100 * noise), 1)
            return np.where(in_range & (abs(short - decimals) <= noise), short + 0.0, decimals)
    return decimals


def read_axes(game: AbstractGame, axes: Mapping[str, Any]) -> dict[str, Axis]:
    if not isinstance(axes, Mapping):
        raise ValueError(f"axes must map paths to values, such as {{'delta': [0.5, 1]}}, not {axes!r}")
    if "steps" in axes and "diffusion" in axes:
        raise ValueError("axes can have steps or diffusion, not both: the steps fix the diffusion")
    for path in axes:
        if isinstance(path, str) and "." not in path and SIZES.get(path, path) not in (*arguments(game), "rounds"):
            remedy = suggestion(path, arguments(game))
            if path in ("diffusion", *TERMS):
                remedy += "; or sweep a Game, which may have a 'rounds' axis"
            raise ValueError(f"path {path!r}: a {type(game).__name__} has none; {remedy}")
    _check_count(len(values) for values in axes.values() if isinstance(values, range | list | Mapping))
    read = {path: _read_axis(game, path, values) for path, values in axes.items()}
    _check_count(len(axis.labels) for axis in read.values())
    return read


def _check_count(lengths: Iterable[int]) -> None:
    if (count := math.prod(lengths)) > MOST_GAMES:
        raise ValueError(f"axes make {count:,} games, and the limit is {MOST_GAMES:,}; split the sweep")


def _read_axis(game: AbstractGame, path: str, given: Any) -> Axis:
    is_typed, labels = isinstance(given, Typed), None
    if is_typed:
        given = given.values
    elif isinstance(given, Mapping):
        given, labels = given.values(), as_labels(path, list(given))
    elif isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        given = [given]
    values = np.asarray(given) if hasattr(given, "shape") else list(given)
    if len(values) == 0:
        raise ValueError(f"axis {path!r} has no values")

    if path == "loss":
        values = list(map(as_loss, values))
        names = list(map(repr, values))
    elif (
        path in (*TERMS, "diffusion") and isinstance(values, list) and any(_is_structure(path, each) for each in values)
    ):
        values = [_as_term(path, value, game.dimension) for value in values]
        names = list(map(show, values))
    elif path in ("norm", "rounds", *SIZES) or (
        path in ("steps", "diffusion") and (labels is not None or not _replace_own(game, path, values))
    ):
        values = [math.inf if isinstance(value, str) and value == "inf" else value for value in values]
        names = [value if np.ndim(value) == 0 else show(np.asarray(value)) for value in values]
    else:
        try:
            array = np.asarray(values, float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"axis {path!r} must hold numbers, or arrays of one shape: {error}") from error
        if labels is None and array.ndim == 1 and (is_typed or np.asarray(values).dtype in (np.float32, np.float16)):
            decimals = _as_decimals(np.asarray(values))
            return Axis(path, decimals, decimals, array)
        if labels is None:
            labels = array if array.ndim == 1 else np.array([str(value.tolist()) for value in array])
        return Axis(path, labels, array)
    return Axis(path, as_labels(path, names) if labels is None else labels, values)


def _replace_own(game: AbstractGame, path: str, values: Iterable[Any]) -> bool:
    """Whether these steps or diffusions can take the place of the game's own, as a parameter.

    More than d + 1 steps, or several diffusions, cannot: their lattice is a part of the game's structure.
    """
    own = getattr(game, path)
    if not isinstance(game, Game) or own is None or callable(own) or game._noise.picks_variance:
        return False
    return all(np.size(value) == own.size for value in values)


def _is_structure(path: str, value: object) -> bool:
    """Whether this value of a term is something other than numbers."""
    is_word = path == "stopping" and isinstance(value, str)
    return is_word or callable(value) or isinstance(value, Schedule) or (value is None and path != "delta")


def _as_term(path: str, value: Any, dimension: int) -> Any:
    if path == "stopping":
        return as_stopping(value)
    if path == "delta" or callable(value):
        return as_scalar_term(path, value, dimension)
    return None if value is None else as_float(value, path)


def as_labels(path: str, names: list[Any]) -> np.ndarray:
    labels = np.asarray(names) if all(np.ndim(name) == 0 for name in names) else np.array([], object)
    if labels.dtype.kind not in "fiu":
        labels = np.array([str(name) for name in names])
    if labels.dtype.kind == "U" and len(set(labels)) < len(labels):
        raise ValueError(f"axis {path!r} has values that print alike; pass a mapping from labels to values")
    return labels
