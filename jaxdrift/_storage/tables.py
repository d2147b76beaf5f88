"""A sweep's dataset as a CSV table: a row for each game, and the record in the last column of the first row."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr


def _as_text(label: Any) -> Any:
    """A spreadsheet would run a label that begins like a formula. An apostrophe keeps it text."""
    return f"'{label}" if isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@")) else label


def _columns(name: str, entry_shape: tuple[int, ...]) -> list[str]:
    return [".".join(map(str, (name, *index))) for index in np.ndindex(*entry_shape)]


def _axis_column(labels: np.ndarray, position: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.tile(np.repeat(labels, math.prod(shape[position + 1 :])), math.prod(shape[:position]))


def to_frame(dataset: xr.Dataset) -> pd.DataFrame:
    """The axes and the variables, with a column for each entry of a gradient."""
    axes, shape = dataset["value"].dims, dataset["value"].shape
    columns = {axis: _axis_column(dataset[axis].values, position, shape) for position, axis in enumerate(axes)}
    for name, variable in dataset.data_vars.items():
        values = variable.transpose(*axes, ...).values
        entries = values.reshape(math.prod(shape), -1).T
        columns |= dict(zip(_columns(str(name), values.shape[len(axes) :]), entries, strict=True))
    return pd.DataFrame(columns)


def write_csv(dataset: xr.Dataset, path: Path) -> None:
    axes = dataset["value"].dims
    labelled = {str(axis): dataset[axis].values.tolist() for axis in axes if dataset[axis].dtype.kind in "OU"}
    frame = to_frame(dataset.assign_coords({axis: [_as_text(x) for x in labels] for axis, labels in labelled.items()}))
    layout = {
        "attrs": {key: np.asarray(value).tolist() for key, value in dataset.attrs.items()},
        "sizes": dict(dataset.sizes),
        "labels": labelled,
        "variables": {
            name: {"dims": variable.transpose(*axes, ...).dims, "dtype": variable.dtype.name, "attrs": variable.attrs}
            for name, variable in dataset.data_vars.items()
        },
    }
    frame["record"] = pd.Series([json.dumps(layout)])
    frame.to_csv(path, index=False, encoding="utf-8")


def read_csv(path: Path) -> xr.Dataset:
    frame = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")
    frame = frame[(frame != "").any(axis=1)]
    records = [cell for cell in frame.get("record", []) if cell]
    if len(records) != 1:
        raise ValueError("it has no `record` cell, in a comma-separated table with a header on the first line")
    layout = json.loads(records[0])
    sizes, axes = layout["sizes"], layout["variables"]["value"]["dims"]
    shape = tuple(sizes[axis] for axis in axes)
    if len(frame) != math.prod(shape):
        raise ValueError(f"it has {len(frame)} rows, but its sweep has {math.prod(shape)} games")

    def numbers(names: list[str]) -> np.ndarray:
        return np.column_stack([frame[name].replace("", "nan").to_numpy(dtype=object).astype(float) for name in names])

    coordinates = {}
    for position, axis in enumerate(axes):
        if axis in layout["labels"]:
            coordinates[axis] = layout["labels"][axis]
            column, labels = frame[axis].to_numpy(dtype=str), np.array([_as_text(x) for x in coordinates[axis]])
        else:
            column = numbers([axis])[:, 0]
            labels = coordinates[axis] = column[:: math.prod(shape[position + 1 :])][: shape[position]]
        if not pd.Series(column).equals(pd.Series(_axis_column(labels, position, shape))):
            raise ValueError(f"its rows were reordered or its column {axis!r} was edited; read it with pandas instead")
    variables = {}
    for name, variable in layout["variables"].items():
        full = tuple(sizes[dimension] for dimension in variable["dims"])
        values = numbers(_columns(name, full[len(axes) :])).reshape(full).astype(variable["dtype"])
        variables[name] = (variable["dims"], values, variable["attrs"])
    return xr.Dataset(variables, coordinates, layout["attrs"])
