"""A sweep's output file: whether it can be written, and whether what is there already can be reused."""

import contextlib
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxdrift._core.potential import RELATIVE_ERROR
from jaxdrift._numerics.arrays import epsilon
from jaxdrift._sweep.axes import Axis
from jaxdrift._sweep.files import check_size, load, refuse_to_replace, save
from jaxdrift._sweep.ledger import Ledger
from jaxdrift._sweep.migrations import is_trusted, was_checked
from jaxdrift._sweep.record import Description, checksum

if TYPE_CHECKING:
    import xarray as xr

_REMEDY = (
    "choose another name, or pass overwrite=True (--overwrite), or extend=True (--extend) to add values to its axes"
)


def rehearse_saving(description: Description, ledger: Ledger, path: Path) -> None:
    """Refuse a sweep that could not be saved, by saving an empty one with its names and its most awkward labels."""
    check_size(path, {name: values.nbytes for name, values in ledger.numbers.items()})
    axes = []
    for axis in description.axes:
        labels = axis.labels
        labels = labels if labels.dtype.kind == "U" else np.unique(labels[[labels.argmin(), labels.argmax()]])
        axes.append(Axis(axis.path, labels, labels))
    shapes = {name: values.shape[1:] for name, values in ledger.numbers.items()}
    empty = description.dataset(Ledger(math.prod(len(axis.labels) for axis in axes), shapes), [], axes)
    with tempfile.TemporaryDirectory() as folder:
        save(empty, Path(folder, path.name))


def reuse_finished(
    description: Description, ledger: Ledger, path: Path, overwrite: bool, remedy: str = _REMEDY
) -> "xr.Dataset | None":
    """If the file holds this very sweep, whole and unedited, enter its results in the ledger and return them."""
    saved = None
    if path.is_file() and not overwrite:
        with contextlib.suppress(ValueError):
            saved = load(path)
    if saved is None:
        refuse_to_replace(path, overwrite)
        return None
    if not description.has(saved.attrs.get("fingerprint")):
        cause = "a different sweep, or one whose loss or norm may have changed since"
    elif not _is_whole(saved, description, ledger):
        cause = "a part of this sweep, or results that were edited"
    else:
        status = saved["status"].values.ravel()
        places = np.flatnonzero(is_trusted(status, saved.attrs) & (was_checked(saved.attrs) | ~ledger.needs_check))
        numbers = {name: saved[name].values.reshape(values.shape)[places] for name, values in ledger.numbers.items()}
        ledger.enter(places, numbers | {"status": status[places]})
        return saved
    raise FileExistsError(f"{path} already exists, and holds {cause}; {remedy}")


def _is_whole(saved: "xr.Dataset", description: Description, ledger: Ledger) -> bool:
    dimensions = tuple(axis.path for axis in description.axes)
    sizes = {name: values.size for name, values in ledger.numbers.items()} | {"status": ledger.status.size}
    return (
        {name: variable.size for name, variable in saved.data_vars.items()} == sizes
        and all(variable.dims[: len(dimensions)] == dimensions for variable in saved.data_vars.values())
        and all(_has_labels(saved[axis.path].values, axis) for axis in description.axes)
        and ("checksum" not in saved.attrs or saved.attrs["checksum"] == checksum(saved))
    )


def _has_labels(found: np.ndarray, axis: Axis) -> bool:
    numeric = axis.labels.dtype.kind == found.dtype.kind == "f"
    return any(np.array_equal(found, labels, equal_nan=numeric) for labels in (axis.labels, axis.exact_labels))


def confirm(saved: "xr.Dataset", ledger: Ledger, path: Path) -> None:
    """Refuse a sweep from a release that checked no numbers, if solving it again has shown one to be wrong."""
    stored, values = saved["value"].values.ravel(), ledger.numbers["value"]
    errors = (
        np.nan_to_num(ledger.numbers.get("error_estimate", 0.0)) + 64 * epsilon() * np.nan_to_num(abs(values)).max()
    )
    allowed = np.maximum(RELATIVE_ERROR * abs(values), 2 * errors)
    is_wrong = ledger.needs_check & np.isfinite(stored) & ~(abs(stored - values) <= allowed)
    if is_wrong.any():
        raise FileExistsError(
            f"{path} is from a release that did not check its numbers, and {is_wrong.sum():,} of them fail today's "
            "check; choose another name, or pass overwrite=True (--overwrite)"
        )
