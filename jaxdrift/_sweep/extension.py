"""Extending a saved sweep: what it was, and its union with one on other values of the same axes."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdrift._sweep.axes import SIZES, Axis, as_labels, read_axes
from jaxdrift._sweep.blocks import Places
from jaxdrift._sweep.migrations import without_fused
from jaxdrift._sweep.plain import Own, from_plain, own_parts, to_plain
from jaxdrift._sweep.record import Description
from jaxdrift.games._common import AbstractGame

if TYPE_CHECKING:
    import xarray as xr


def saved_description(saved: "xr.Dataset", new: Description, path: Path) -> Description:
    """The saved sweep with the new one's code, which is what it was only if it has the saved fingerprint."""
    record, asked = json.loads(without_fused(saved.attrs["record"])), json.loads(new.record)
    axes, swept = {axis.path: axis for axis in new.axes}, [axis["path"] for axis in record["axes"]]

    def refusal(cause: str) -> FileExistsError:
        return FileExistsError(f"{path} cannot be extended, since {cause}; choose another output")

    if set(swept) != set(axes) or not set(swept) <= set(saved.dims):
        raise refusal(f"its axes are {list(saved['status'].dims)}, and not {list(axes)}")
    before, now = (_unswept(each["game"], swept) for each in (record, asked))
    for name in sorted(before.keys() | now.keys()):
        if before.get(name) != now.get(name):
            raise refusal(f"its game's {name} is {before.get(name)}, and not {now.get(name)}")
    for name in ("solver", "atol", "gradients", "precision"):
        if record[name] != asked[name]:
            raise refusal(f"its setting of {name} is {record[name]}, and not {asked[name]}")
    own = own_parts([new.game, [axis.values for axis in new.axes]])
    try:
        old_axes = [_saved_axis(data, saved[data["path"]].values, axes[data["path"]], own) for data in record["axes"]]
        game = new.game if record["game"] == to_plain(new.game) else from_plain(record["game"], own)
    except ValueError as error:
        raise refusal("it was made with code that this call lacks; give the axes their old values too") from error
    return dataclasses.replace(new, game=game, axes=tuple(old_axes))


def _unswept(game: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """A game's record, without the parts that the axes replace."""
    game = json.loads(json.dumps(game))
    for path in [*paths, *(["steps", "diffusion"] if {"steps", "diffusion"} & set(paths) else [])]:
        *way, last = (int(key) if key.isdigit() else key for key in SIZES.get(path, path).split("."))
        with contextlib.suppress(LookupError, TypeError):
            part: Any = game
            for key in way:
                part = part[key]
            part[last] = None
    return game


def _saved_axis(data: dict[str, Any], coordinate: np.ndarray, new: Axis, own: list[Own]) -> Axis:
    labels = as_labels(new.path, from_plain(data["labels"]) if "labels" in data else coordinate.tolist())
    if "values" not in data:
        return Axis(new.path, labels, labels)
    if "labels" not in data:
        values = np.asarray(from_plain(data["values"]), float)
        return Axis(new.path, labels, values)
    given = dict(zip(_keys(new), new.values, strict=True))
    pairs = zip(map(_key, labels.tolist()), data["values"], strict=True)
    return Axis(new.path, labels, [given[key] if key in given else from_plain(plain, own) for key, plain in pairs])


def union(old: Description, new: Description, path: Path) -> Description:
    axes = {axis.path: axis for axis in new.axes}
    return dataclasses.replace(new, axes=tuple(_joined(new.game, axis, axes[axis.path], path) for axis in old.axes))


def _joined(game: AbstractGame, old: Axis, new: Axis, path: Path) -> Axis:
    """In the new order if that has every value. Otherwise new values come last, unless all are numbers that rise."""
    entries = {key: (label, value) for key, label, value in zip(_keys(new), new.labels, new.values, strict=True)}
    kept = {key: (label, value) for key, label, value in zip(_keys(old), old.labels, old.values, strict=True)}
    for key in kept.keys() & entries.keys():
        if old.is_parameter and not _are_alike(kept[key][1], entries[key][1]):
            raise FileExistsError(f"{path} cannot be extended, since {old.path!r} has another value for {key}")
    if entries.keys() <= kept.keys():
        return old
    if kept.keys() <= entries.keys():
        return new
    pairs = [*kept.values(), *(pair for key, pair in entries.items() if key not in kept)]
    if "U" not in (old.labels.dtype.kind, new.labels.dtype.kind) and (old.labels[1:] >= old.labels[:-1]).all():
        pairs.sort(key=lambda pair: pair[0])
    are_numbers = old.values is old.labels and new.values is new.labels
    values = [value for _, value in pairs] if are_numbers else {label.item(): value for label, value in pairs}
    return read_axes(game, {old.path: values})[0]


def _are_alike(first: np.ndarray, second: object) -> bool:
    second = np.asarray(second)
    return first.shape == second.shape and second.dtype.kind in "fiu" and np.allclose(first, second, 1e-12, 0, True)


def shared_places(old: Description, new: Description) -> tuple[Places, Places]:
    """Where each game of the old sweep lies in it, and in the new one, which has them all."""
    before = now = np.zeros(1, int)
    for was, axis in zip(old.axes, new.axes, strict=True):
        index = {key: entry for entry, key in enumerate(_keys(was))}
        pairs = np.array([(index[key], entry) for entry, key in enumerate(_keys(axis)) if key in index])
        before = (before[:, None] * len(was.labels) + pairs[:, 0]).ravel()
        now = (now[:, None] * len(axis.labels) + pairs[:, 1]).ravel()
    return before, now


def _keys(axis: Axis) -> list[str]:
    return [_key(label) for label in axis.labels.tolist()]


def _key(label: str | float) -> str:
    """Numbers that differ by rounding alone, as in two ranges, name one game."""
    return label if isinstance(label, str) else f"{label + 0.0:.14g}"
