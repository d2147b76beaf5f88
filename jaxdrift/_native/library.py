"""A compiled library of kernels, and the way in which one of them is launched."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import jax

OUT_OF_DATE = "jaxdrift's kernels were built from other sources; install it again"


class NoKernels(Exception):
    """Why a library cannot be had on this machine."""


class Library(NamedTuple):
    """A library that XLA knows by this `name`."""

    name: str
    file: Path
    symbols: ctypes.CDLL

    def fields(self, kernel: str) -> list[str]:
        """The names of a kernel's fields, in the order in which it reads them; none if the library lacks it."""
        listing = self.symbols.jaxdrift_fields
        listing.restype = ctypes.c_char_p
        return (listing(kernel.encode()) or b"").decode().split()


class Launch(NamedTuple):
    """A library, and how its thread blocks work. The CPU's kernels have no blocks, and 0 `threads`.

    Attributes:
        threads: How many share a game.
        most_blocks: A limit on the blocks. Each block then takes several games in turn.
        may_use_chip: Whether a game that fits in a block's shared memory stays there.
    """

    library: Library
    threads: int = 0
    most_blocks: int = 2**31 - 1
    may_use_chip: bool = True


@functools.cache
def load(file: Path, platform: str) -> Library:
    """Load the library, and register it with XLA for the platform "cpu" or "CUDA"."""
    try:
        symbols = ctypes.CDLL(str(file))
    except OSError as error:
        raise NoKernels(f"they do not load here: {error}") from error
    name = "jaxdrift_" + file.stem.removeprefix("kernels-").replace("-", "_")
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(symbols.jaxdrift_march), platform=platform)
    jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return Library(name, file, symbols)
