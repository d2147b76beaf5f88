"""Saving and loading losses and the results of sweeps. A file is written completely or not at all."""

import contextlib
import json
import os
import uuid
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax

from jaxdrift._numerics.checks import enforce
from jaxdrift._sweep.plain import check_stamp, from_plain, own_parts, source_of, stamped, to_plain
from jaxdrift.losses import Loss
from jaxdrift.losses._base import LossLike, as_loss
from jaxdrift.norms import Norm


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists; choose another name, or pass overwrite=True (--overwrite)")


@contextlib.contextmanager
def replacing(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """A temporary path to write to. It takes the place of `path` once its contents are on the disk."""
    refuse_to_replace(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        refuse_to_replace(path, overwrite)
        temporary.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


if TYPE_CHECKING:
    import xarray as xr

LOSS_VERSION = 1
SWEEP_VERSION = 1
_MOST_NETCDF_BYTES = 2**31 - 4


def result_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in (".nc", ".csv"):
        raise ValueError(f"a sweep is saved as NetCDF or CSV, so {str(path)!r} must end in .nc or .csv")
    return Path(path).expanduser()


def loss_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() != ".json":
        raise ValueError(f"a loss is saved as JSON, so {str(path)!r} must end in .json")
    return Path(path).expanduser()


def save(item: "LossLike | xr.Dataset", path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Save a loss to a `.json` file, or the result of `sweep` to a `.nc` (NetCDF) or `.csv` file.

    The file appears whole or not at all, and replaces another only with `overwrite`. What `load` would not give back
    whole is refused.
    """
    if callable(item):
        text = json.dumps(stamped("loss", LOSS_VERSION, loss=to_plain(_storable(item))), indent=1)
        with replacing(loss_path(path), overwrite=overwrite) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8")
        return
    if getattr(item, "attrs", {}).get("format") != "jaxdrift.sweep" or not hasattr(item, "data_vars"):
        raise ValueError(f"save takes a loss or the dataset that sweep returns, not {type(item).__name__}")
    path = result_path(path)
    check_stamp(item.attrs, "sweep", SWEEP_VERSION, "the dataset")
    check_size(path, {name: variable.nbytes for name, variable in item.variables.items()})
    with replacing(path, overwrite=overwrite) as temporary:
        try:
            _write_result(item, temporary, path.suffix)
            difference = _difference(item, _read_result(temporary, path.suffix))
        except (ValueError, TypeError, KeyError) as error:
            difference = f"{type(error).__name__}: {error}"
        if difference:
            other = ".nc" if path.suffix.lower() == ".csv" else ".csv"
            raise ValueError(
                f"{path.name} could not hold this dataset whole ({difference}); change that, or try {other}"
            )


def check_size(path: Path, sizes: Mapping[Hashable, int]) -> None:
    """`sizes` are the bytes of each variable."""
    for name, size in sizes.items():
        if path.suffix.lower() == ".nc" and size > _MOST_NETCDF_BYTES:
            raise ValueError(f"{name!r} takes {size:,} bytes, and NetCDF holds 2 GiB in a variable; split the sweep")


def _storable(item: LossLike) -> Loss:
    if isinstance(item, Norm):
        raise ValueError("save takes a loss or the dataset that sweep returns, not a norm")
    enforce((loss := as_loss(item))._checks())
    for own in own_parts(loss):
        if (source := source_of(own)) is not own and any(map(eqx.is_inexact_array, jax.tree.leaves(source))):
            raise ValueError(f"the function of {own!r} holds arrays, which a file would lose; pass them as params")
    return loss


def _difference(dataset: "xr.Dataset", copy: "xr.Dataset") -> str | None:
    for name, variable in dataset.variables.items():
        if name not in copy.variables or not variable.identical(copy.variables[name]):
            return f"{name!r} would come back changed"
    return None if dataset.identical(copy) else "its attributes or coordinates would come back changed"


def load(path: str | os.PathLike[str], *, like: LossLike | None = None) -> Any:
    """Load what `save` or `sweep` wrote: a loss, in the current precision, or an `xarray.Dataset`.

    A file holds no code. Built-in losses and a plain `eqx.nn.MLP` load on their own. For any other code of your own,
    `like` is a loss of the same structure, which receives the stored parameters.
    """
    is_loss = Path(path).suffix.lower() == ".json"
    path = loss_path(path) if is_loss else result_path(path)
    try:
        contents = json.loads(path.read_bytes()) if is_loss else _read_result(path, path.suffix)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().splitlines()[0]
        raise ValueError(f"{path} is damaged, or jaxdrift did not write it: {cause}") from error
    if not is_loss:
        check_stamp(contents.attrs, "sweep", SWEEP_VERSION, path)
        return contents
    check_stamp(contents, "loss", LOSS_VERSION, path)
    if not isinstance(contents.get("loss"), dict) or "type" not in contents["loss"]:
        raise ValueError(f'{path} needs a "loss" with the key "type", as in {{"type": "Hinge", "margin": 1}}')
    try:
        return as_loss(from_plain(contents["loss"], like))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _write_result(dataset: "xr.Dataset", path: Path, suffix: str) -> None:
    from jaxdrift._sweep.tables import write_csv

    if suffix.lower() == ".csv":
        write_csv(dataset, path)
    else:
        dataset.drop_encoding().to_netcdf(path, engine="scipy")


def _read_result(path: Path, suffix: str) -> "xr.Dataset":
    import xarray as xr

    from jaxdrift._sweep.tables import read_csv

    return read_csv(path) if suffix.lower() == ".csv" else xr.load_dataset(path, engine="scipy")
