"""The CPU's kernels, which are built when jaxdrift is installed."""

import ctypes
import functools
import signal
from pathlib import Path

from jaxdrift._native.library import Library, NoKernels, load

FOLDER = Path(__file__).parent
_VECTOR_BYTES = {"baseline": 16, "avx2": 32, "avx512": 64}


def installed_builds() -> list[str]:
    return [build for build in _VECTOR_BYTES if (FOLDER / f"kernels-{build}.so").exists()]


def _widest_vector() -> int:
    """In bytes. Merely loading a library for wider ones could be an illegal instruction."""
    try:
        return ctypes.CDLL(str(FOLDER / "kernels-processor.so")).jaxdrift_vector_bytes()
    except OSError as error:
        raise NoKernels(f"they do not load here: {error}") from error


@functools.cache
def libraries() -> list[Library]:
    """The builds that this processor can run, with the fastest last."""
    builds = installed_builds()
    if not builds:
        raise NoKernels("this install of jaxdrift has no kernels for the CPU; install it again with a C++ compiler")
    try:
        runnable = [build for build in builds if _VECTOR_BYTES[build] <= _widest_vector()]
        if not runnable:
            raise NoKernels(f"this processor has no {builds[0]}")
        return [load(FOLDER / f"kernels-{build}.so", "cpu") for build in runnable]
    except NoKernels as cause:
        remedy = "install it again here, or with JAXDRIFT_PORTABLE=ON for every machine"
        raise NoKernels(f"jaxdrift's kernels were built for another machine, and {cause}; {remedy}") from cause


def library() -> Library:
    """The fastest build. Ctrl-C stops its kernels, unless the program handles that signal itself."""
    fastest = libraries()[-1]
    fastest.symbols.jaxdrift_stop_on_interrupt(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    return fastest
