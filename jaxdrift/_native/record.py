"""What `jaxdrift check` found on a device, and what "auto" may conclude from it."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import jax

RECORD_VERSION = 1
_DRIVER = Path("/proc/driver/nvidia/version")


class Trial(NamedTuple):
    """One kernel beside JAX, on a batch of `games` windows of this many `cells`.

    `mode` is "value", "tangent" or "adjoint". `error` is relative, and None if either side gave no finite answer.
    """

    kernel: str
    precision: str
    mode: str
    games: int
    cells: int
    error: float | None
    agrees: bool
    seconds: float | None
    jax_seconds: float | None

    @property
    def speedup(self) -> float:
        return self.jax_seconds / self.seconds if self.seconds and self.jax_seconds else 0.0


class Machine(NamedTuple):
    """All that a trial's outcome depends on. `build` is a digest of the library of kernels."""

    card: str
    driver: str
    build: str
    jax: str

    @property
    def record_file(self) -> Path:
        return cache_folder() / "checks" / f"{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}.json"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxdrift"


@functools.cache
def machine_of(device: jax.Device, library: Path) -> Machine:
    module = _DRIVER.read_text().splitlines()[:1] if device.platform == "gpu" and _DRIVER.exists() else []
    driver = " ".join(" ".join([device.client.platform_version, *module]).split())
    return Machine(device.device_kind, driver, hashlib.sha256(library.read_bytes()).hexdigest()[:16], jax.__version__)


def as_record(machine: Machine, trials: list[Trial]) -> dict[str, object]:
    stamp = {"format": "jaxdrift.check", "format_version": RECORD_VERSION}
    return {**stamp, **machine._asdict(), "trials": [trial._asdict() for trial in trials]}


def recorded_trials(machine: Machine) -> tuple[Trial, ...]:
    """A record that is missing, damaged or of a later version proves nothing."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(machine.record_file.read_bytes())
        if record["format_version"] == RECORD_VERSION:
            return tuple(Trial(**trial) for trial in record["trials"])
    return ()


def is_right_and_faster(trials: list[Trial], precision: str, mode: str, games: int, cells: int) -> bool:
    """Whether one kernel never disagreed, and won the nearest trial that was no easier for it.

    A kernel gives each game one multiprocessor, so more games help it, and a larger window hurts.
    """
    alike = [trial for trial in trials if (trial.precision, trial.mode) == (precision, mode)]
    harder = [trial for trial in alike if trial.games <= games and trial.cells >= cells]
    nearest = max(harder, key=lambda trial: (trial.games, -trial.cells), default=None)
    return all(trial.agrees for trial in trials) and nearest is not None and nearest.speedup > 1
