"""Settings of a loop that differ between a CPU and a GPU."""

import functools
import importlib.util
from collections.abc import Callable
from typing import TypeVar

import jax

from jaxdrift._numerics.arrays import Tree

Setting = TypeVar("Setting")

# A CPU works fastest on a block that stays in its cache. A GPU pays for each launch, so its blocks are large.
_NUMBERS_ON_CPU, _NUMBERS_ON_GPU = 2**17, 2**24


@functools.cache
def _has_plugins() -> bool:
    return importlib.util.find_spec("jax_plugins") is not None


def by_platform(function: Callable[[Setting], Tree], *, cpu: Setting, gpu: Setting) -> Tree:
    """`function(setting)`, with the setting for the platform that the program is compiled for.

    That traces the function twice, which is spared where JAX has no plugin for a GPU.
    """
    if cpu == gpu or not _has_plugins():
        return function(cpu)
    return jax.lax.platform_dependent(cpu=lambda: function(cpu), default=lambda: function(gpu))


def in_blocks_of(function: Callable[[int], Tree], count: int, width: int) -> Tree:
    """`function(size)`, with the size of the equal blocks in which to take `count` items of `width` numbers each."""

    def size(numbers: int) -> int:
        blocks = min(-(-count * width // numbers), count)
        return -(-count // max(blocks, 1))

    return by_platform(function, cpu=size(_NUMBERS_ON_CPU), gpu=size(_NUMBERS_ON_GPU))
