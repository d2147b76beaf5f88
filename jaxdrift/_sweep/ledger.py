"""The results of a sweep as they come in: in memory, in a `Ledger`, and on the disk, through an `Output`."""

import dataclasses
import errno
import hashlib
import math
import shutil
import tempfile
import time
import uuid
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import jax
import numpy as np
from jaxtyping import Int

from jaxdrift._core.potential import RELATIVE_ERROR
from jaxdrift._core.solver import estimates_error
from jaxdrift._numerics.arrays import Shape, epsilon, float_type
from jaxdrift._numerics.checks import Status
from jaxdrift._studies.tuning import needs_reference
from jaxdrift._sweep.blocks import Places
from jaxdrift._sweep.evaluation import Results, gradient_name
from jaxdrift._sweep.files import check_size, load, refuse_to_replace, replacing, save, stamped
from jaxdrift._sweep.groups import make_groups
from jaxdrift._sweep.migrations import could_be_wrong, is_trusted, was_checked
from jaxdrift._sweep.own_code import code_digest
from jaxdrift._sweep.record import Description, release, shared_places
from jaxdrift.games import _paths as paths

if TYPE_CHECKING:
    import xarray as xr

JOURNAL_VERSION = 1
_UNSOLVED = -1
_SECONDS_BETWEEN_SAVES = 0.25
_OVERWRITE = "choose another name, or pass overwrite=True (--overwrite)"


class Ledger:
    """A sweep's games, in their `groups`, and an array for each variable with an entry for each game's place.

    Attributes:
        description: The one that was given, with the digest of the user's own code.
        needs_check: The games whose stored results count only if the release that stored them checked its numbers.
        faults: The causes that failed many games at once.
    """

    def __init__(self, description: Description):
        self.groups = make_groups(description)
        if code := code_digest(self.groups):
            description = dataclasses.replace(description, code=code)
            self.groups = [dataclasses.replace(group, description=description) for group in self.groups]
        self.description, games = description, math.prod(description.shape)
        self.status = np.full(games, _UNSOLVED, np.int32)
        self.needs_check = np.zeros(games, bool)
        self.faults: dict[Status, str] = {}

        shapes: dict[str, Shape] = {"value": ()}
        for group in self.groups:
            if group.is_solvable:
                self.needs_check[group.members()] = could_be_wrong(group.problem, group.solver)
                if estimates_error(group.solver) or (description.atol and needs_reference(group.solver)):
                    shapes["error_estimate"] = ()
        for path in description.gradients:
            found = {paths.read(group.template, path).shape for group in self.groups if not group.fault}
            if len(found) > 1:
                raise ValueError(f"gradient {path!r} has different shapes in different games, {found}; split the sweep")
            shapes[gradient_name(path)] = next(iter(found), ())
        self.numbers = {name: np.full((games, *shape), np.nan, float_type()) for name, shape in shapes.items()}

    def unsolved(self, places: Places) -> Int[np.ndarray, " fewer"]:
        return places[self.status[places] == _UNSOLVED]

    def enter(self, places: Places, results: Results) -> None:
        self.status[places] = results["status"]
        solved = results["status"] == Status.OK
        for name in self.numbers.keys() & results.keys():
            self.numbers[name][places[solved]] = results[name][solved]

    def entries(self, places: Places) -> Results:
        return {"status": self.status[places]} | {name: values[places] for name, values in self.numbers.items()}

    def dataset(self) -> "xr.Dataset":
        """The results so far, labelled, and with the sweep's record."""
        import xarray as xr  # It takes half a second to import, which `import jaxdrift` should not.

        description = self.description
        variables: dict[str, tuple] = {}
        dimensions, shape = list(description.axes), description.shape
        for name, values in self.numbers.items():
            entries = [f"{name}_{position}" for position in range(values.ndim - 1)]
            variables[name] = (dimensions + entries, values.reshape(shape + values.shape[1:]))
        codes = ", ".join(f"{status.value} {status.name}" for status in Status)
        variables["status"] = (dimensions, self.status.reshape(shape), {"codes": codes})
        attrs = stamped("sweep", release=release(), record=description.record, fingerprint=description.fingerprint)
        return xr.Dataset(variables, {path: axis.labels for path, axis in description.axes.items()}, attrs)


def checksum(dataset: "xr.Dataset") -> str:
    """A digest of the results, which shows whether they were edited after the sweep."""
    digest = hashlib.sha256()
    for name in sorted(map(str, dataset.data_vars)):
        digest.update(np.nan_to_num(dataset.variables[name].values.astype(float) + 0.0, nan=np.inf).tobytes())
    return digest.hexdigest()[:20]


class Output:
    """A sweep's file, and its journal: a folder beside it, in which solved blocks are saved as they come.

    Making one enters all that the two already hold in the ledger. `earlier` is the sweep in the file, if that is to be
    extended.

    Attributes:
        finished: What the file holds, if that is this very sweep, whole and unedited.
        lock: What `begin` takes, and the caller releases.
    """

    def __init__(self, path: Path, ledger: Ledger, earlier: Description | None, overwrite: bool):
        self.path, self.folder = path, path.with_name(path.name + ".partial")
        self.lock = filelock.FileLock(self.folder / "lock", timeout=0)
        self._ledger, self._last_save = ledger, -np.inf
        self._unsaved: list[Places] = []
        self.finished = None
        if earlier is not None:
            theirs = Ledger(earlier)
            saved = _reuse(path, theirs, "choose another output")
            before, now = shared_places(earlier, ledger.description)
            ledger.enter(now, theirs.entries(before))
            self.finished = saved if len(now) == len(ledger.status) else None
        elif path.is_file() and not overwrite:
            remedy = f"{_OVERWRITE}, or extend=True (--extend) to add values to its axes"
            self.finished = _reuse(path, ledger, remedy)
        self._may_replace = overwrite or earlier is not None or self.finished is not None
        refuse_to_replace(path, self._may_replace)

        for file in sorted(self.folder.glob("*.npz")):
            if file.name.startswith(f"v{JOURNAL_VERSION}-") and ledger.description.has(file.name.split("-")[1]):
                self._read_block(file)
            elif not overwrite:
                raise FileExistsError(
                    f"{self.folder} holds part of a different sweep, or of one whose loss or norm may have changed "
                    "since; choose another output, or pass overwrite=True (--overwrite)"
                )

    def _read_block(self, file: Path) -> None:
        try:
            with np.load(file) as block:
                kept = ("checked" in block) | ~self._ledger.needs_check[block["places"]]
                results = {name: block[name][kept] for name in ("status", *self._ledger.numbers)}
                self._ledger.enter(block["places"][kept], results)
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError, IndexError) as error:
            raise ValueError(f"{file} is damaged; delete it, and its games will be solved again") from error

    def begin(self) -> None:
        """Refuse, before the work, a sweep that could not be saved. Then keep any other sweep from this output."""
        # The rehearsal saves a small sweep with the same names and the most awkward labels.
        whole = self._ledger.dataset()
        check_size(self.path, whole)
        extremes = {
            path: np.unique([axis.labels.argmin(), axis.labels.argmax()])
            for path, axis in self._ledger.description.axes.items()
            if axis.labels.dtype.kind != "U"
        }
        with tempfile.TemporaryDirectory() as folder:
            save(whole.isel(extremes), Path(folder, self.path.name))
        self.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()
        if jax.process_index() > 0:
            return
        try:
            # The system frees the lock of a process that is killed.
            self.lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(f"another sweep is writing {self.folder}; wait, or choose another output") from None
        except (NotImplementedError, OSError) as error:
            # Some clusters' file systems have no locks.
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        refuse_to_replace(self.path, self._may_replace)

    def note(self, places: Places) -> None:
        """These games were solved. They reach the journal within a moment."""
        self._unsaved.append(places)
        if time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES:
            self.flush()

    def flush(self) -> None:
        """Each file of the journal is written whole, and is named for its sweep."""
        if self._unsaved:
            places, self._unsaved = np.concatenate(self._unsaved), []
            file = self.folder / f"v{JOURNAL_VERSION}-{self._ledger.description.fingerprint}-{uuid.uuid4().hex}.npz"
            with replacing(file, overwrite=False) as temporary, temporary.open("wb") as stream:
                np.savez(stream, allow_pickle=False, places=places, checked=True, **self._ledger.entries(places))
            self._last_save = time.monotonic()

    def unchanged(self) -> "xr.Dataset | None":
        """The finished sweep, unless solving some of its games again has changed a status.

        One from a release that checked no numbers is refused, if solving it again has shown one to be wrong.
        """
        if self.finished is None:
            return None
        ledger = self._ledger
        stored, values = self.finished["value"].values.ravel(), ledger.numbers["value"]
        errors = np.nan_to_num(ledger.numbers.get("error_estimate", 0.0))
        rounding = 64 * epsilon() * np.nan_to_num(abs(values)).max()
        allowed = np.maximum(RELATIVE_ERROR * abs(values), 2 * (errors + rounding))
        is_wrong = ledger.needs_check & np.isfinite(stored) & ~(abs(stored - values) <= allowed)
        if is_wrong.any():
            raise FileExistsError(
                f"{self.path} is from a release that did not check its numbers, and {is_wrong.sum():,} of them fail "
                f"today's check; {_OVERWRITE}"
            )
        return self.finished if np.array_equal(self.finished["status"].values.ravel(), ledger.status) else None

    def finish(self, dataset: "xr.Dataset") -> None:
        """Save the result, which makes the journal needless."""
        if dataset is not self.finished:
            save(dataset, self.path, overwrite=self._may_replace)
        shutil.rmtree(self.folder, ignore_errors=True)


def _reuse(path: Path, ledger: Ledger, remedy: str) -> "xr.Dataset":
    """Enter the file's results in the ledger, and return them. It must hold that very sweep, whole and unedited."""
    try:
        saved = load(path)
    except ValueError as error:
        raise FileExistsError(f"{path} already exists; {_OVERWRITE}") from error
    if not ledger.description.has(saved.attrs.get("fingerprint")):
        cause = "a different sweep, or one whose loss or norm may have changed since"
    elif not _is_whole(saved, ledger):
        cause = "a part of this sweep, or results that were edited"
    else:
        status = saved["status"].values.ravel()
        places = np.flatnonzero(is_trusted(status, saved.attrs) & (was_checked(saved.attrs) | ~ledger.needs_check))
        numbers = {name: saved[name].values.reshape(values.shape)[places] for name, values in ledger.numbers.items()}
        ledger.enter(places, numbers | {"status": status[places]})
        return saved
    raise FileExistsError(f"{path} already exists, and holds {cause}; {remedy}")


def _is_whole(saved: "xr.Dataset", ledger: Ledger) -> bool:
    axes = ledger.description.axes
    sizes = {name: values.size for name, values in ledger.numbers.items()} | {"status": ledger.status.size}
    return (
        {name: variable.size for name, variable in saved.data_vars.items()} == sizes
        and all(variable.dims[: len(axes)] == tuple(axes) for variable in saved.data_vars.values())
        and all(axis.has_labels(saved[path].values) for path, axis in axes.items())
        and ("checksum" not in saved.attrs or saved.attrs["checksum"] == checksum(saved))
    )
