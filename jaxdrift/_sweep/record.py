"""A sweep's description, and the labelled dataset that carries it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import float_type
from jaxdrift._numerics.checks import Status
from jaxdrift._sweep.axes import Axis, axis_from_plain
from jaxdrift._sweep.files import SWEEP_VERSION
from jaxdrift._sweep.ledger import Ledger
from jaxdrift._sweep.migrations import release_1_description, with_fused, without_fused
from jaxdrift._sweep.plain import Describe, Own, from_plain, stamped, to_plain
from jaxdrift.games._common import AbstractGame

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
    """All that decides a sweep's result. `code` is a digest of the user's own functions, if there are any."""

    game: AbstractGame
    axes: tuple[Axis, ...]
    solvers: tuple[Solver, ...]
    atol: float | None
    gradients: tuple[str, ...]
    code: str | None = None

    def _record(self, describe: Describe) -> dict[str, Any]:
        return {
            "game": to_plain(self.game, describe),
            "axes": [axis.to_plain(describe) for axis in self.axes],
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
        return _fingerprint(self.record, [axis.labels for axis in self.axes])

    @functools.cached_property
    def _older_fingerprints(self) -> set[str]:
        records = [
            (self.record, [axis.labels for axis in self.axes]),
            (json.dumps(self._record(release_1_description)), [axis.exact_labels for axis in self.axes]),
        ]
        return {_fingerprint(text, labels) for record, labels in records for text in (record, *with_fused(record))}

    def has(self, fingerprint: str | None) -> bool:
        """Whether results with this fingerprint are certainly of this sweep."""
        if fingerprint == self.fingerprint:
            return True
        return not (self.code or "").startswith(UNKNOWN_CODE) and fingerprint in self._older_fingerprints

    def dataset(self, ledger: Ledger, failures: list[str], axes: Sequence[Axis] = ()) -> "xr.Dataset":
        import xarray as xr  # It takes half a second to import, which `import jaxdrift` should not.

        axes = axes or self.axes
        dimensions, shape = [axis.path for axis in axes], tuple(len(axis.labels) for axis in axes)
        variables: dict[str, tuple] = {}
        for name, values in ledger.numbers.items():
            entries = [f"{name}_{position}" for position in range(values.ndim - 1)]
            variables[name] = (dimensions + entries, values.reshape(shape + values.shape[1:]))
        codes = ", ".join(f"{status.value} {status.name}" for status in Status)
        variables["status"] = (dimensions, ledger.status.reshape(shape), {"codes": codes})
        attrs = stamped("sweep", SWEEP_VERSION, release=release(), record=self.record, fingerprint=self.fingerprint)
        attrs |= {"failures": "\n".join(failures)} if failures else {}
        dataset = xr.Dataset(variables, {axis.path: axis.labels for axis in axes}, attrs)
        dataset.attrs["checksum"] = checksum(dataset)
        return dataset


def checksum(dataset: "xr.Dataset") -> str:
    """A digest of the results, which shows whether they were edited after the sweep."""
    digest = hashlib.sha256()
    for name in sorted(map(str, dataset.data_vars)):
        digest.update(np.nan_to_num(dataset.variables[name].values.astype(float) + 0.0, nan=np.inf).tobytes())
    return digest.hexdigest()[:20]


def _fingerprint(record: str, labels: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join([record.encode(), *(each.tobytes() for each in labels)])).hexdigest()[:20]


def recorded_precision(dataset: "xr.Dataset") -> str:
    return json.loads(dataset.attrs["record"])["precision"]


def recorded_call(dataset: "xr.Dataset", own: list[Own]) -> dict[str, Any]:
    """The arguments of `sweep` that repeat this result. A record holds no code, so the user's own is given."""
    record = json.loads(without_fused(dataset.attrs["record"]))
    axes = {axis["path"]: axis_from_plain(axis, dataset[axis["path"]].values, own) for axis in record["axes"]}
    return {
        "game": from_plain(record["game"], own),
        "axes": axes,
        "solver": from_plain(record["solver"], own),
        "atol": record["atol"],
        "gradients": record["gradients"],
    }
