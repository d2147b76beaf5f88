"""What the user's own code computes, as a digest. JAX's caches know a function only by its identity, so without this
they would give an old answer after a change in something that the function reads."""

import functools
import hashlib
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import Array, ArrayLike, PyTree

Part = TypeVar("Part")
Result = TypeVar("Result")


def holds_own_code(tree: PyTree) -> bool:
    def is_own(node: object) -> bool:
        is_ours = type(node).__module__.startswith("jaxdrift.") and not hasattr(node, "_function")
        return isinstance(node, eqx.Module) and not is_ours

    return any(map(is_own, jax.tree.leaves(tree, is_leaf=is_own)))


def digest_of_call(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """What the function computes now, for arguments of these types."""
    # Tracing is cached by function too, so this one must be new.
    return digest_of([jax.make_jaxpr(lambda *same: function(*same))(*arguments)])


def digest_of(programs: Sequence[ClosedJaxpr]) -> str:
    """It is like no other if the programs close over a traced value."""
    digest = hashlib.sha256()
    for traced in programs:
        digest.update(program_text(traced))
        for array in constants(traced):
            digest.update(uuid.uuid4().bytes if isinstance(array, jax.core.Tracer) else array_bytes(array))
    return digest.hexdigest()[:16]


def jit_by_code(function: Callable[[Part, Array], Result]) -> Callable[[Part, Array], Result]:
    """`jax.jit`, for a function of a loss or a norm that may hold the user's code."""
    compiled = jax.jit(lambda _, part, points: function(part, points), static_argnums=0)

    @functools.wraps(function)
    def call(part: Part, points: Array) -> Result:
        return compiled(digest_of_call(function, part, points) if holds_own_code(part) else None, part, points)

    return call


def program_text(traced: ClosedJaxpr) -> bytes:
    """Without the addresses and the files of its functions."""
    return re.sub(r"0x[0-9a-f]+|at /\S+", "", str(traced)).encode()


def array_bytes(array: ArrayLike) -> bytes:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()


def constants(item: object) -> Iterator[ArrayLike]:
    """Every constant of a program and of the programs within it, which its text leaves out."""
    if isinstance(item, ClosedJaxpr | Jaxpr):
        yield from getattr(item, "consts", ())
        program = getattr(item, "jaxpr", item)
        for equation in program.eqns:
            yield from constants([*equation.invars, *equation.params.values()])
        yield from constants(program.outvars)
    elif isinstance(item, list | tuple):
        for entry in item:
            yield from constants(entry)
    elif isinstance(item, Literal):
        yield item.val
    elif isinstance(item, np.ndarray | jax.Array):
        yield item
