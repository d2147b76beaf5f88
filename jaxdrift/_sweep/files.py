"""Saving and loading losses and the results of sweeps. A file is written completely or not at all."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax

from jaxdrift._numerics.checks import enforce
from jaxdrift._sweep.plain import from_plain, own_parts, source_of, to_plain
from jaxdrift.losses._base import Loss, LossLike, as_loss
from jaxdrift.norms import Norm

if TYPE_CHECKING:
    import xarray as xr

# The version of each format that this release writes.
VERSIONS = {"loss": 1, "sweep": 1, "check": 1}
_SUFFIXES = {"loss": (".json",), "sweep": (".nc", ".csv")}
_MOST_NETCDF_BYTES = 2**31 - 4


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


def checked_path(path: str | os.PathLike[str], kind: str) -> Path:
    """Convert the name of a file for a "loss" or a "sweep"."""
    if Path(path).suffix.lower() not in _SUFFIXES[kind]:
        raise ValueError(f"{str(path)!r} must end in {' or '.join(_SUFFIXES[kind])}, to hold a {kind}")
    return Path(path).expanduser()


def stamped(kind: str, **contents: Any) -> dict[str, Any]:
    """A record of this kind, with the version of its format."""
    return {"format": f"jaxdrift.{kind}", "format_version": VERSIONS[kind], **contents}


def _check_stamp(record: Any, kind: str, source: str | Path) -> None:
    if not isinstance(record, dict) or record.get("format") != f"jaxdrift.{kind}":
        raise ValueError(f"{source} is not a jaxdrift {kind} file")
    if (found := record.get("format_version")) not in range(1, VERSIONS[kind] + 1):
        remedy = "upgrade jaxdrift" if isinstance(found, int) else "it should be a whole number"
        raise ValueError(
            f"{source} has format version {found!r}, and this release reads up to {VERSIONS[kind]}; {remedy}"
        )


def save(item: "LossLike | xr.Dataset", path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Save a loss to a `.json` file, or the result of `sweep` to a `.nc` (NetCDF) or `.csv` file.

    The file appears whole or not at all, and replaces another only with `overwrite`. What `load` would not give back
    whole is refused.
    """
    if callable(item):
        text = json.dumps(stamped("loss", loss=to_plain(_storable(item))), indent=1)
        with replacing(checked_path(path, "loss"), overwrite=overwrite) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8")
        return
    if getattr(item, "attrs", {}).get("format") != "jaxdrift.sweep" or not hasattr(item, "data_vars"):
        raise ValueError(f"save takes a loss or the dataset that sweep returns, not {type(item).__name__}")
    path = checked_path(path, "sweep")
    _check_stamp(item.attrs, "sweep", "the dataset")
    check_size(path, item)
    from jaxdrift._sweep import tables  # It imports xarray, which `import jaxdrift` should not.

    with replacing(path, overwrite=overwrite) as temporary:
        try:
            tables.write(item, temporary, path.suffix)
            difference = _difference(item, tables.read(temporary, path.suffix))
        except (ValueError, TypeError, KeyError) as error:
            difference = f"{type(error).__name__}: {error}"
        if difference:
            other = ".nc" if path.suffix.lower() == ".csv" else ".csv"
            raise ValueError(
                f"{path.name} could not hold this dataset whole ({difference}); change that, or try {other}"
            )


def check_size(path: Path, dataset: "xr.Dataset") -> None:
    for name, variable in dataset.variables.items():
        if path.suffix.lower() == ".nc" and variable.nbytes > _MOST_NETCDF_BYTES:
            raise ValueError(
                f"{name!r} takes {variable.nbytes:,} bytes, and NetCDF holds 2 GiB in a variable; split the sweep"
            )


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
    path = checked_path(path, "loss" if is_loss else "sweep")
    try:
        if is_loss:
            contents = json.loads(path.read_bytes())
        else:
            from jaxdrift._sweep import tables

            contents = tables.read(path, path.suffix)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().splitlines()[0]
        raise ValueError(f"{path} is damaged, or jaxdrift did not write it: {cause}") from error
    if not is_loss:
        _check_stamp(contents.attrs, "sweep", path)
        return contents
    _check_stamp(contents, "loss", path)
    if not isinstance(contents.get("loss"), dict) or "type" not in contents["loss"]:
        raise ValueError(f'{path} needs a "loss" with the key "type", as in {{"type": "Hinge", "margin": 1}}')
    parts = [] if like is None else own_parts(as_loss(like))
    try:
        return as_loss(from_plain(contents["loss"], parts, in_order=True))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
