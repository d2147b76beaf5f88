"""A sweep's dataset as a CSV table: a row for each game, and the record in the last column of the first row."""

import json
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxdrift._sweep.migrations import unlisted_labels


def _as_text(label: Hashable) -> Hashable:
    """A spreadsheet would run a label that begins like a formula. An apostrophe keeps it text."""
    return f"'{label}" if isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@")) else label


def _columns(name: str, entry_shape: tuple[int, ...]) -> list[str]:
    return [".".join(map(str, (name, *index))) for index in np.ndindex(*entry_shape)]


def _axis_column(labels: np.ndarray, position: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.tile(np.repeat(labels, math.prod(shape[position + 1 :])), math.prod(shape[:position]))


def _axes(variables: dict[Any, Any]) -> tuple[str, ...]:
    """The dimensions that the rows run over, from those of each variable."""
    return tuple(variables["value"] if "value" in variables else min(variables.values(), key=len))


def _plain(value: np.ndarray | np.generic) -> list | float:
    return np.asarray(value).tolist()


def _layout(variable: xr.Variable, **more: Any) -> dict[str, Any]:
    dtype = variable.dtype.name if variable.dtype.kind in "fiub" else variable.dtype.str
    return {"dims": variable.dims, "dtype": dtype, "attrs": variable.attrs, **more}


def write_csv(dataset: xr.Dataset, path: Path) -> None:
    axes = _axes({name: variable.dims for name, variable in dataset.data_vars.items()})
    shape, columns, labels, coordinates = tuple(dataset.sizes[axis] for axis in axes), {}, {}, {}
    for position, axis in enumerate(axes):
        values = dataset[axis].values
        if values.dtype.kind in "OU":
            labels[axis] = values.tolist()
        columns[axis] = _axis_column(
            np.array(list(map(_as_text, values))) if axis in labels else values, position, shape
        )
    for name, coordinate in dataset.coords.items():
        # A spreadsheet cuts a long cell short, so the numbers of an ascending axis are left to its column.
        in_column = name in axes and (name in labels or (coordinate.values[1:] > coordinate.values[:-1]).all())
        coordinates[name] = _layout(coordinate.variable, **{} if in_column else {"values": coordinate.values})
    for name, variable in dataset.data_vars.items():
        values = variable.variable.set_dims(dict(zip(axes, shape, strict=True)) | dict(variable.sizes))
        entries = values.transpose(*axes, ...).values.reshape(math.prod(shape), -1).T
        if entries.dtype.kind not in "fiub":
            raise ValueError(f"the variable {name!r} must hold numbers")
        columns |= dict(zip(_columns(str(name), values.shape[len(axes) :]), entries * 1, strict=True))
    layout = {
        "attrs": dataset.attrs,
        "sizes": dict(dataset.sizes),
        "labels": labels,
        "coordinates": coordinates,
        "variables": {name: _layout(variable.variable) for name, variable in dataset.data_vars.items()},
    }
    frame = pd.DataFrame({_as_text(name): column for name, column in columns.items()})
    frame["record"] = pd.Series([json.dumps(layout, default=_plain)])
    frame.to_csv(path, index=False, encoding="utf-8")


class _Table:
    """The cells of a file that a spreadsheet may have saved again."""

    def __init__(self, path: Path):
        with path.open(encoding="utf-8-sig") as file:
            self.separator = max(",;\t", key=file.readline().count)
        options: dict[str, Any] = {"dtype": str, "keep_default_na": False, "skipinitialspace": True}
        frame = pd.read_csv(path, sep=self.separator, encoding="utf-8-sig", **options)
        frame = frame.apply(lambda column: column.str.strip()).rename(columns=_bare)
        self.frame = frame[(frame != "").any(axis=1)]

    def texts(self, name: str) -> pd.Series:
        folded = {column.casefold(): column for column in self.frame}
        return self.frame[name if name in self.frame else folded.get(name.casefold(), name)]

    def numbers(self, name: str) -> np.ndarray:
        texts = self.texts(name).replace("", "nan")
        # Where commas do not separate cells, they may be decimal commas.
        return (texts if self.separator == "," else texts.str.replace(",", ".")).to_numpy(dtype=object).astype(float)


def _bare(text: str) -> str:
    """A label without the spaces and the apostrophe that a spreadsheet may add or drop."""
    return text.strip().removeprefix("'").strip()


def read_csv(path: Path) -> xr.Dataset:
    table = _Table(path)
    has_column = "record" in map(str.casefold, table.frame)
    if not has_column or len(records := [cell for cell in table.texts("record") if cell]) != 1:
        raise ValueError("it needs one `record` cell, in a table with a header on the first line")
    layout = json.loads(records[0])
    sizes, axes = layout["sizes"], _axes({name: each["dims"] for name, each in layout["variables"].items()})
    shape = tuple(sizes[axis] for axis in axes)
    if len(table.frame) != math.prod(shape):
        raise ValueError(f"it has {len(table.frame)} rows, but its sweep has {math.prod(shape)} games")

    found = [_read_axis(table, layout, axis, position, shape) for position, axis in enumerate(axes)]
    places = np.ravel_multi_index([entries for _, entries in found], shape) if axes else np.zeros(1, int)
    if len(np.unique(places)) < len(places):
        raise ValueError("two of its rows have the same labels")
    labels, order = {axis: values for axis, (values, _) in zip(axes, found, strict=True)}, np.argsort(places)
    coordinates = {
        name: (each["dims"], np.array(each.get("values", labels.get(name)), each["dtype"]), each["attrs"])
        for name, each in layout.get("coordinates", {}).items()
    }
    variables = {}
    for name, each in layout["variables"].items():
        inner = [dimension for dimension in each["dims"] if dimension not in axes]
        entry = tuple(sizes[dimension] for dimension in inner)
        values = np.column_stack([table.numbers(column) for column in _columns(name, entry)])[order]
        whole = xr.Variable([*axes, *inner], values.reshape(shape + entry).astype(each["dtype"]), each["attrs"])
        variables[name] = whole[{axis: 0 for axis in axes if axis not in each["dims"]}].transpose(*each["dims"])
    return xr.Dataset(variables, coordinates if "coordinates" in layout else labels, layout["attrs"])


def _read_axis(
    table: _Table, layout: dict[str, Any], axis: str, position: int, shape: tuple[int, ...]
) -> tuple[Any, np.ndarray]:
    """The labels of an axis, and which of them each row has."""
    in_order = _axis_column(np.arange(shape[position]), position, shape)
    if axis in layout["labels"]:
        labels = layout["labels"][axis]
        cells, wanted = table.texts(axis).map(_bare).to_numpy(str), np.array([_bare(str(x)) for x in labels])
    else:
        cells, listed = table.numbers(axis), layout.get("coordinates", {}).get(axis)
        stride = math.prod(shape[position + 1 :])
        labels = wanted = unlisted_labels(cells, stride, in_order) if listed is None else np.unique(cells)
        if listed is not None and "values" in listed:
            labels = np.array(listed["values"], float)
            distinct, ranks = np.unique(labels, return_inverse=True)
            # A spreadsheet keeps 15 digits.
            close = distinct.shape == wanted.shape and np.allclose(distinct, wanted, 1e-6, 0, equal_nan=True)
            wanted = wanted[ranks] if close else labels
    if len(wanted) == shape[position]:
        if pd.Series(cells).equals(pd.Series(wanted[in_order])):
            return labels, in_order
        if (index := pd.Index(wanted)).is_unique and ((entries := index.get_indexer(cells)) >= 0).all():
            return labels, entries
    raise ValueError(f"the labels in its column {axis!r} were edited, or repeat in rows that were sorted")
