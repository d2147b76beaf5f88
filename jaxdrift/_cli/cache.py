"""The command's cache of compiled programs."""

import os
import warnings

import jax

from jaxdrift._native.cuda import cache_folder

MOST_BYTES = 100 * 10**6


def use_compilation_cache() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # A program whose entry is damaged is compiled again, so the user has nothing to do.
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")
