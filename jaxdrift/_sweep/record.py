"""A sweep's description: made from a call, recorded in the result, read back from it, and joined with another."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import all_known, epsilon, float_type
from jaxdrift._numerics.checks import as_size
from jaxdrift._studies.tuning import below_rounding
from jaxdrift._sweep.axes import SIZES, Axis, as_labels, read_axes
from jaxdrift._sweep.migrations import release_1_description, with_fused, without_fused
from jaxdrift._sweep.plain import Describe, Own, from_plain, own_parts, to_plain
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.solvers._auto import check_solver

if TYPE_CHECKING:
    import xarray as xr

# How `code` begins where a function calls something that cannot be traced. No saved result is then reused.
UNKNOWN_CODE = "unknown-"


@functools.cache
def release() -> str:
    try:
        return importlib.metadata.version("jaxdrift")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


@dataclasses.dataclass(frozen=True)
class Description:
    """All that decides a sweep's result. `code` is a digest of the user's own functions, if there are any.

    The games are the combinations of the axes' entries. A game's *place* is its index once those are flattened.
    """

    game: AbstractGame
    axes: dict[str, Axis]
    solvers: Sequence[Solver]
    atol: float | None
    gradients: tuple[str, ...]
    code: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.labels) for axis in self.axes.values())

    def places(self, entries: Mapping[str, list[int]]) -> np.ndarray:
        """The places of the games that have these entries of the named axes, and any entry of the others."""
        places = np.zeros(1, int)
        for path, length in zip(self.axes, self.shape, strict=True):
            places = np.add.outer(places * length, np.asarray(entries.get(path, np.arange(length)), int)).ravel()
        return places

    def _record(self, describe: Describe) -> dict[str, Any]:
        return {
            "game": to_plain(self.game, describe),
            "axes": [axis.to_plain(describe) for axis in self.axes.values()],
            "solver": to_plain(self.solvers),
            "atol": self.atol,
            "gradients": self.gradients,
            "precision": float_type().name,
        }

    @functools.cached_property
    def record(self) -> str:
        return json.dumps(self._record(lambda own: {}) | ({"code": self.code} if self.code else {}))

    @functools.cached_property
    def fingerprint(self) -> str:
        return _fingerprint(self.record, [axis.labels for axis in self.axes.values()])

    @functools.cached_property
    def _older_fingerprints(self) -> set[str]:
        records = [
            (self.record, [axis.labels for axis in self.axes.values()]),
            (json.dumps(self._record(release_1_description)), [axis.exact_labels for axis in self.axes.values()]),
        ]
        return {_fingerprint(text, labels) for record, labels in records for text in (record, *with_fused(record))}

    def has(self, fingerprint: str | None) -> bool:
        """Whether results with this fingerprint are certainly of this sweep."""
        if fingerprint == self.fingerprint:
            return True
        return not (self.code or "").startswith(UNKNOWN_CODE) and fingerprint in self._older_fingerprints


def _fingerprint(record: str, labels: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join([record.encode(), *(each.tobytes() for each in labels)])).hexdigest()[:20]


def describe(
    game: AbstractGame,
    axes: Mapping[str, Any],
    solver: Solver | Sequence[Solver] | None,
    atol: float | None,
    gradients: str | Sequence[str],
) -> Description:
    """Convert and check these arguments of `sweep`."""
    if all_known(game := as_game(game)) is None:
        raise ValueError("sweep runs eagerly; under jit, use jax.vmap(jaxdrift.value)")
    solvers = () if solver is None else tuple(solver) if isinstance(solver, Sequence) else (solver,)
    for each in solvers:
        check_solver(each)
    if atol is not None and (atol := as_size(atol, "atol")) < epsilon():
        raise below_rounding(atol)
    wanted = (gradients,) if isinstance(gradients, str) else tuple(dict.fromkeys(gradients))
    return Description(game, read_axes(game, axes), solvers, atol, wanted)


def record_of(dataset: "xr.Dataset") -> dict[str, Any]:
    """The record in a sweep's result, as this release would write it."""
    return json.loads(without_fused(dataset.attrs["record"]))


def recorded_call(dataset: "xr.Dataset", own: list[Own]) -> dict[str, Any]:
    """The arguments of `sweep` that repeat this result. A record holds no code, so the user's own is given."""
    record, axes, own = record_of(dataset), {}, own_parts(own)
    for axis in from_plain(record["axes"], own):
        coordinate = dataset[axis["path"]].values
        values, labels = axis.get("values", coordinate), axis.get("labels", coordinate.tolist())
        # Arrays that were given no labels are labelled by their own text.
        has_labels = "labels" in axis or ("values" in axis and labels != list(map(str, values)))
        axes[axis["path"]] = dict(zip(labels, values, strict=True)) if has_labels else values
    return {
        "game": from_plain(record["game"], own),
        "axes": axes,
        "solver": from_plain(record["solver"], own),
        "atol": record["atol"],
        "gradients": record["gradients"],
    }


def extended(saved: "xr.Dataset", new: Description, file: Path) -> tuple[Description, Description]:
    """The sweep that is saved in the file, and its union with a new one on other values of the same axes.

    The saved one is rebuilt with the new one's code, so it is what it was only if it has the saved fingerprint.
    """

    def refusal(cause: str) -> FileExistsError:
        return FileExistsError(f"{file} cannot be extended, since {cause}; choose another output")

    record, asked = record_of(saved), json.loads(new.record)
    swept = {axis["path"]: axis for axis in record["axes"]}
    if swept.keys() != new.axes.keys() or not swept.keys() <= set(saved.dims):
        raise refusal(f"its axes are {list(saved['status'].dims)}, and not {list(new.axes)}")
    before, now = _unswept(record["game"], set(swept)), _unswept(asked["game"], set(swept))
    for name in sorted(before | now):
        if before.get(name) != now.get(name):
            raise refusal(f"its game's {name} is {before.get(name)}, and not {now.get(name)}")
    for name in ("solver", "atol", "gradients", "precision"):
        if record[name] != asked[name]:
            raise refusal(f"its setting of {name} is {record[name]}, and not {asked[name]}")

    own = own_parts([new.game, [axis.values for axis in new.axes.values()]])
    try:
        axes = {path: _saved_axis(data, saved[path].values, new.axes[path], own) for path, data in swept.items()}
        game = new.game if record["game"] == asked["game"] else from_plain(record["game"], own)
    except ValueError as error:
        raise refusal("it was made with code that this call lacks; give the axes their old values too") from error
    for path, axis in axes.items():
        given = _values_by_key(new.axes[path])
        for key, value in _values_by_key(axis).items():
            if axis.is_parameter and key in given and not _are_alike(value, given[key]):
                raise refusal(f"{path!r} has another value for {key}")
    union = {path: _joined(new.game, axis, new.axes[path]) for path, axis in axes.items()}
    return dataclasses.replace(new, game=game, axes=axes), dataclasses.replace(new, axes=union)


def _unswept(game: dict[str, Any], paths: set[str]) -> dict[str, Any]:
    """A game's record, without the parts that the axes replace."""
    game, noise = copy.deepcopy(game), {"steps", "diffusion"}
    for path in paths | noise if paths & noise else paths:
        *way, last = (int(key) if key.isdigit() else key for key in SIZES.get(path, path).split("."))
        with contextlib.suppress(LookupError, TypeError):
            part: Any = game
            for key in way:
                part = part[key]
            part[last] = None
    return game


def _saved_axis(data: dict[str, Any], coordinate: np.ndarray, new: Axis, own: list[Own]) -> Axis:
    """The inverse of `Axis.to_plain`. Where the new axis has the same label, its value stands for the recorded one."""
    labels = as_labels(new.path, from_plain(data["labels"], []) if "labels" in data else coordinate.tolist())
    if "values" not in data:
        return Axis(new.path, labels, labels)
    if "labels" not in data:
        return Axis(new.path, labels, np.asarray(data["values"], float))
    given, pairs = _values_by_key(new), zip(_keys(labels), data["values"], strict=True)
    return Axis(new.path, labels, [given[key] if key in given else from_plain(plain, own) for key, plain in pairs])


def _joined(game: AbstractGame, old: Axis, new: Axis) -> Axis:
    """In the new order if that has every value. Otherwise new values come last, unless all are numbers that rise."""
    kept, given = _values_by_key(old), _values_by_key(new)
    if given.keys() <= kept.keys():
        return old
    if kept.keys() <= given.keys():
        return new
    labels = dict(zip(_keys(old.labels), old.labels.tolist(), strict=True))
    for key, label in zip(_keys(new.labels), new.labels.tolist(), strict=True):
        labels.setdefault(key, label)
    both = given | kept
    values = {label: both[key] for key, label in labels.items()}
    if "U" not in (old.labels.dtype.kind, new.labels.dtype.kind) and (old.labels[1:] >= old.labels[:-1]).all():
        values = dict(sorted(values.items()))
    are_numbers = old.values is old.labels and new.values is new.labels
    return read_axes(game, {old.path: list(values) if are_numbers else values})[old.path]


def _are_alike(first: np.ndarray, second: object) -> bool:
    second = np.asarray(second)
    return first.shape == second.shape and second.dtype.kind in "fiu" and np.allclose(first, second, 1e-12, 0, True)


def shared_places(old: Description, new: Description) -> tuple[np.ndarray, np.ndarray]:
    """Where each game of the old sweep lies in it, and in the new one, which has them all."""
    before, now = {}, {}
    for path, axis in old.axes.items():
        index = {key: entry for entry, key in enumerate(_keys(axis.labels))}
        keys = _keys(new.axes[path].labels)
        before[path] = [index[key] for key in keys if key in index]
        now[path] = [entry for entry, key in enumerate(keys) if key in index]
    return old.places(before), new.places(now)


def _values_by_key(axis: Axis) -> dict[str, Any]:
    return dict(zip(_keys(axis.labels), axis.values, strict=True))


def _keys(labels: np.ndarray) -> list[str]:
    """Numbers that differ by rounding alone, as in two ranges, name one game."""
    return [label if isinstance(label, str) else f"{label + 0.0:.14g}" for label in labels.tolist()]
