"""Saving and loading losses and the results of sweeps."""

import json
import os
from pathlib import Path
from typing import Any

from jaxdrift._storage.atomic import replacing
from jaxdrift._storage.plain import check_stamp, from_plain, stamped, to_plain
from jaxdrift.losses._custom import as_loss

LOSS_VERSION = 1
SWEEP_VERSION = 1


def result_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in (".nc", ".csv"):
        raise ValueError(f"a sweep is saved as NetCDF or CSV, so {str(path)!r} must end in .nc or .csv")
    return Path(path).expanduser()


def loss_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() != ".json":
        raise ValueError(f"a loss is saved as JSON, so {str(path)!r} must end in .json")
    return Path(path).expanduser()


def save(item: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Save a loss to a `.json` file, or the result of `sweep` to a `.nc` (NetCDF) or `.csv` file.

    The file appears whole or not at all, and replaces another only with `overwrite`.
    """
    if callable(item):
        record = stamped("loss", LOSS_VERSION, loss=to_plain(as_loss(item)))
        with replacing(loss_path(path), overwrite=overwrite) as temporary:
            temporary.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        return
    if getattr(item, "attrs", {}).get("format") != "jaxdrift.sweep":
        raise ValueError(f"save takes a loss or the dataset that sweep returns, not {type(item).__name__}")
    from jaxdrift._storage.tables import write_csv  # xarray takes half a second to import

    path = result_path(path)
    with replacing(path, overwrite=overwrite) as temporary:
        if path.suffix.lower() == ".csv":
            write_csv(item, temporary)
        else:
            item.to_netcdf(temporary, engine="scipy")


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Load what `save` or `sweep` wrote: a loss, in the current precision, or an `xarray.Dataset`.

    A file holds no code. Built-in losses and a plain `eqx.nn.MLP` load on their own. For any other function or module,
    `like` is a loss of the same structure, which receives the stored parameters.
    """
    is_loss = Path(path).suffix.lower() == ".json"
    path = loss_path(path) if is_loss else result_path(path)
    try:
        contents = json.loads(path.read_bytes()) if is_loss else _read_result(path)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().splitlines()[0]
        raise ValueError(f"{path} is damaged, or jaxdrift did not write it: {cause}") from error
    if not is_loss:
        check_stamp(contents.attrs, "sweep", SWEEP_VERSION, path)
        return contents
    check_stamp(contents, "loss", LOSS_VERSION, path)
    try:
        return as_loss(from_plain(contents["loss"], like))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _read_result(path: Path) -> Any:
    import xarray as xr

    from jaxdrift._storage.tables import read_csv

    return read_csv(path) if path.suffix.lower() == ".csv" else xr.load_dataset(path, engine="scipy")
