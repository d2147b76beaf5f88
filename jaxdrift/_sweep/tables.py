"""A sweep's dataset in a file: NetCDF, or a CSV table with a row for each game.

A table has a column for each axis and for each entry of each variable. The first row has one more cell, `record`, with
the *layout*: all else that the dataset holds, as JSON.
"""

import json
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxdrift._sweep.migrations import unlisted_labels


def write(dataset: xr.Dataset, path: Path, suffix: str) -> None:
    if suffix.lower() == ".csv":
        _write_csv(dataset, path)
    else:
        dataset.drop_encoding().to_netcdf(path, engine="scipy")


def read(path: Path, suffix: str) -> xr.Dataset:
    return _read_csv(path) if suffix.lower() == ".csv" else xr.load_dataset(path, engine="scipy")


def _as_text(label: Hashable) -> Hashable:
    """A spreadsheet would run a label that begins like a formula. An apostrophe keeps it text."""
    return f"'{label}" if isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@")) else label


def _columns(name: str, entry_shape: tuple[int, ...]) -> list[str]:
    return [".".join(map(str, (name, *index))) for index in np.ndindex(*entry_shape)]


def _axes(layout: dict[str, Any]) -> dict[str, int]:
    """The dimensions that the rows run over, with their sizes."""
    dimensions = {name: variable["dims"] for name, variable in layout["variables"].items()}
    return {axis: layout["sizes"][axis] for axis in dimensions.get("value", min(dimensions.values(), key=len))}


def _layout(variable: xr.DataArray) -> dict[str, Any]:
    dtype = variable.dtype.name if variable.dtype.kind in "fiub" else variable.dtype.str
    return {"dims": variable.dims, "dtype": dtype, "attrs": variable.attrs}


def _write_csv(dataset: xr.Dataset, path: Path) -> None:
    layout: dict[str, Any] = {
        "attrs": dataset.attrs,
        "sizes": dict(dataset.sizes),
        "labels": {},
        "coordinates": {name: _layout(coordinate) for name, coordinate in dataset.coords.items()},
        "variables": {name: _layout(variable) for name, variable in dataset.data_vars.items()},
    }
    axes, columns = _axes(layout), {}
    for axis, entries in zip(axes, np.indices(list(axes.values())), strict=True):
        labels = dataset[axis].values
        if labels.dtype.kind in "OU":
            layout["labels"][axis], labels = labels, np.array(list(map(_as_text, labels)))
        columns[axis] = labels[entries.ravel()]
    for name, coordinate in dataset.coords.items():
        # A spreadsheet cuts a long cell short, so the numbers of an ascending axis are left to its column.
        values = coordinate.values
        if name not in layout["labels"] and not (name in axes and (values[1:] > values[:-1]).all()):
            layout["coordinates"][name]["values"] = values
    for name, variable in dataset.data_vars.items():
        if variable.dtype.kind not in "fiub":
            raise ValueError(f"the variable {name!r} must hold numbers")
        values = variable.variable.set_dims({**axes, **variable.sizes}).values
        entries = values.reshape(math.prod(axes.values()), -1).T
        columns |= zip(_columns(str(name), values.shape[len(axes) :]), entries * 1, strict=True)
    frame = pd.DataFrame(columns).rename(columns=_as_text)
    frame["record"] = pd.Series([json.dumps(layout, default=lambda value: np.asarray(value).tolist())])
    frame.to_csv(path, index=False, encoding="utf-8")


class _Table:
    """The cells of a file that a spreadsheet may have saved again."""

    def __init__(self, path: Path):
        with path.open(encoding="utf-8-sig") as file:
            self.separator = max(",;\t", key=file.readline().count)
        frame = pd.read_csv(
            path, sep=self.separator, encoding="utf-8-sig", dtype=str, keep_default_na=False, skipinitialspace=True
        )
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


def _read_csv(path: Path) -> xr.Dataset:
    table = _Table(path)
    has_column = "record" in map(str.casefold, table.frame)
    if not has_column or len(records := [cell for cell in table.texts("record") if cell]) != 1:
        raise ValueError("it needs one `record` cell, in a table with a header on the first line")
    layout = json.loads(records[0])
    axes = _axes(layout)
    if len(table.frame) != (games := math.prod(axes.values())):
        raise ValueError(f"it has {len(table.frame)} rows, but its sweep has {games} games")

    labels, places = {}, np.zeros(games, int)
    for axis, in_order in zip(axes, np.indices(list(axes.values())), strict=True):
        labels[axis], entries = _read_axis(table, layout, axis, in_order.ravel())
        places = places * axes[axis] + entries
    if len(np.unique(places)) < len(places):
        raise ValueError("two of its rows have the same labels")
    order = np.argsort(places)
    coordinates = {
        name: (each["dims"], np.array(each.get("values", labels.get(name)), each["dtype"]), each["attrs"])
        for name, each in layout.get("coordinates", {}).items()
    }
    variables = {}
    for name, each in layout["variables"].items():
        inner = [dimension for dimension in each["dims"] if dimension not in axes]
        entry = tuple(layout["sizes"][dimension] for dimension in inner)
        values = np.column_stack([table.numbers(column) for column in _columns(name, entry)])[order]
        whole = xr.Variable(
            [*axes, *inner], values.reshape((*axes.values(), *entry)).astype(each["dtype"]), each["attrs"]
        )
        variables[name] = whole[{axis: 0 for axis in axes if axis not in each["dims"]}].transpose(*each["dims"])
    return xr.Dataset(variables, coordinates if "coordinates" in layout else labels, layout["attrs"])


def _read_axis(table: _Table, layout: dict[str, Any], axis: str, in_order: np.ndarray) -> tuple[Any, np.ndarray]:
    """The labels of an axis, and which of them each row has. That is `in_order` unless the rows were sorted."""
    if axis in layout["labels"]:
        labels = layout["labels"][axis]
        cells, wanted = table.texts(axis).map(_bare).to_numpy(str), np.array([_bare(str(x)) for x in labels])
    else:
        cells, listed = table.numbers(axis), layout.get("coordinates", {}).get(axis)
        labels = wanted = unlisted_labels(cells, in_order) if listed is None else np.unique(cells)
        if listed is not None and "values" in listed:
            labels = np.array(listed["values"], float)
            distinct, ranks = np.unique(labels, return_inverse=True)
            # A spreadsheet keeps 15 digits.
            close = distinct.shape == wanted.shape and np.allclose(distinct, wanted, 1e-6, 0, equal_nan=True)
            wanted = wanted[ranks] if close else labels
    if len(wanted) == layout["sizes"][axis]:
        if pd.Series(cells).equals(pd.Series(wanted[in_order])):
            return labels, in_order
        if (index := pd.Index(wanted)).is_unique and ((entries := index.get_indexer(cells)) >= 0).all():
            return labels, entries
    raise ValueError(f"the labels in its column {axis!r} were edited, or repeat in rows that were sorted")
