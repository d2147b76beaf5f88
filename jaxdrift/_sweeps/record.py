"""A sweep's description, and the labelled dataset that carries it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
from typing import TYPE_CHECKING, Any

from jaxdrift._games.common import AbstractGame
from jaxdrift._schemes.interface import Solver
from jaxdrift._storage.files import SWEEP_VERSION
from jaxdrift._storage.plain import from_plain, stamped, to_plain
from jaxdrift._sweeps.axes import Axis, axis_from_plain
from jaxdrift._sweeps.ledger import Ledger
from jaxdrift._validation.arrays import float_type
from jaxdrift._validation.checks import Status

if TYPE_CHECKING:
    import xarray as xr


@functools.cache
def release() -> str:
    try:
        return importlib.metadata.version("jaxdrift")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


@dataclasses.dataclass(frozen=True)
class Description:
    """All that decides a sweep's result."""

    game: AbstractGame
    axes: tuple[Axis, ...]
    solvers: tuple[Solver, ...]
    atol: float | None
    gradients: tuple[str, ...]

    @functools.cached_property
    def record(self) -> str:
        plain = {
            "game": to_plain(self.game),
            "axes": [axis.to_plain() for axis in self.axes],
            "solver": to_plain(self.solvers),
            "atol": self.atol,
            "gradients": self.gradients,
            "precision": float_type().name,
        }
        return json.dumps(plain)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.record.encode())
        for axis in self.axes:
            digest.update(axis.labels.tobytes())
        return digest.hexdigest()[:20]

    def dataset(self, ledger: Ledger, failures: list[str]) -> "xr.Dataset":
        import xarray as xr  # It takes half a second to import, which `import jaxdrift` should not.

        dimensions, shape = [axis.path for axis in self.axes], tuple(len(axis.labels) for axis in self.axes)
        variables: dict[str, Any] = {}
        for name, values in ledger.numbers.items():
            entries = [f"{name}_{position}" for position in range(values.ndim - 1)]
            variables[name] = (dimensions + entries, values.reshape(shape + values.shape[1:]))
        codes = ", ".join(f"{status.value} {status.name}" for status in Status)
        variables["status"] = (dimensions, ledger.status.reshape(shape), {"codes": codes})
        attrs = stamped("sweep", SWEEP_VERSION, release=release(), record=self.record, fingerprint=self.fingerprint)
        attrs |= {"failures": "\n".join(failures)} if failures else {}
        return xr.Dataset(variables, {axis.path: axis.labels for axis in self.axes}, attrs)


def recorded_precision(dataset: "xr.Dataset") -> str:
    return json.loads(dataset.attrs["record"])["precision"]


def recorded_call(dataset: "xr.Dataset", own_losses: list[Any]) -> dict[str, Any]:
    """The arguments of `sweep` that repeat this result. A record holds no code, so the user's losses are given."""
    record = json.loads(dataset.attrs["record"])
    axes = {axis["path"]: axis_from_plain(axis, dataset[axis["path"]].values, own_losses) for axis in record["axes"]}
    return {
        "game": from_plain(record["game"], own_losses),
        "axes": axes,
        "solver": from_plain(record["solver"]),
        "atol": record["atol"],
        "gradients": record["gradients"],
    }
