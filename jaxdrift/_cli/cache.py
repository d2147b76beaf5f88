"""The command's cache of compiled programs."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxdrift._native.record import cache_folder

MOST_BYTES = 500 * 10**6
_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def use_compilation_cache() -> None:
    folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", ""))
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = cache_folder()
        jax.config.update("jax_compilation_cache_dir", str(folder))
        _trim(folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    show = warnings.showwarning

    def mend_or_show(message: Any, *arguments: Any) -> None:
        # JAX never replaces a damaged entry, and names only its program. Once it is gone, this run writes it again.
        if damaged := _DAMAGED.match(str(message)):
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{damaged[1]}-*-cache"):
                    entry.unlink()
        else:
            show(message, *arguments)

    warnings.filterwarnings("always", _DAMAGED.pattern)
    warnings.showwarning = mend_or_show  # type: ignore[assignment]


def _trim(folder: Path) -> None:
    """Delete the oldest entries beyond the limit. Another run may be deleting them too."""
    with contextlib.suppress(OSError):
        held = 0
        for entry in sorted(folder.glob("*-cache"), key=os.path.getmtime, reverse=True):
            if (held := held + entry.stat().st_size) > MOST_BYTES:
                entry.unlink()
