"""What a traced program computes, as bytes to hash."""

import re
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import ArrayLike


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
