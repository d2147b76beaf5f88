"""The results of a sweep as they come in: in memory, and on the disk."""

import contextlib
import errno
import shutil
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
from jaxtyping import Int

from jaxdrift._numerics.arrays import float_type
from jaxdrift._numerics.checks import Status
from jaxdrift._sweep.blocks import Places
from jaxdrift._sweep.evaluation import Results
from jaxdrift._sweep.files import replacing

JOURNAL_VERSION = 1
_UNSOLVED = -1
_SECONDS_BETWEEN_SAVES = 0.25


class Ledger:
    """An array for each variable, with an entry for each game of the flattened sweep."""

    def __init__(self, games: int, shapes: dict[str, tuple[int, ...]]):
        # The games whose stored results count only if they were checked.
        self.needs_check = np.zeros(games, bool)
        self.status = np.full(games, _UNSOLVED, np.int32)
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


class Journal:
    """Solved blocks, in a folder beside the output. Each file is written whole, and is named for its sweep."""

    def __init__(
        self, output: Path, fingerprint: str, is_ours: Callable[[str], bool], ledger: Ledger, *, overwrite: bool
    ):
        self.folder = output.with_name(output.name + ".partial")
        self._prefix = f"v{JOURNAL_VERSION}-{fingerprint}-"
        self._ledger = ledger
        self._unsaved: list[Places] = []
        self._last_save = -np.inf
        for file in sorted(self.folder.glob("*.npz")):
            if file.name.startswith(f"v{JOURNAL_VERSION}-") and is_ours(file.name.split("-")[1]):
                self._read(file)
            elif not overwrite:
                raise FileExistsError(
                    f"{self.folder} holds part of a different sweep, or of one whose loss or norm may have changed "
                    "since; choose another output, or pass overwrite=True (--overwrite)"
                )

    def begin(self) -> None:
        """Find out before the work whether anything can be saved."""
        self.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep any other sweep from this output. The system frees the lock of a process that is killed."""
        lock = filelock.FileLock(self.folder / "lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(f"another sweep is writing {self.folder}; wait, or choose another output") from None
        except (NotImplementedError, OSError) as error:
            # Some clusters' file systems have no locks.
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        try:
            yield
        finally:
            lock.release()

    def _read(self, file: Path) -> None:
        try:
            with np.load(file) as block:
                kept = ("checked" in block) | ~self._ledger.needs_check[block["places"]]
                results = {name: block[name][kept] for name in ("status", *self._ledger.numbers)}
                self._ledger.enter(block["places"][kept], results)
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError, IndexError) as error:
            raise ValueError(f"{file} is damaged; delete it, and its games will be solved again") from error

    def note(self, places: Places) -> None:
        self._unsaved.append(places)
        if time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        places, self._unsaved = np.concatenate([np.zeros(0, int), *self._unsaved]), []
        if len(places):
            file = self.folder / f"{self._prefix}{uuid.uuid4().hex}.npz"
            with replacing(file, overwrite=False) as temporary, temporary.open("wb") as stream:
                np.savez(stream, allow_pickle=False, places=places, checked=True, **self._ledger.entries(places))
            self._last_save = time.monotonic()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
