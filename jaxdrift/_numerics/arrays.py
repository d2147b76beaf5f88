"""The working precision, and reading arrays that may be traced."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

Shape = tuple[int, ...]
Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Values = Float[Array, "*points"]
Point = Float[Array, " d"]
Matrix = Float[Array, "d d"]
Count = int | Int[Array, ""]
# What is known stays in NumPy, which compiles nothing.
EitherArray = Array | np.ndarray
# A number, an array, or nested lists of them, as a user gives it.
Numbers = ArrayLike | Sequence["Numbers"]
Tree = TypeVar("Tree")


def float_type() -> np.dtype:
    """The working precision, which follows JAX's x64 switch."""
    return jax.dtypes.canonicalize_dtype(float)


def epsilon() -> float:
    """The relative spacing of numbers in the working precision."""
    return float(jnp.finfo(float_type()).eps)


def real(count: EitherArray | float) -> Any:
    """A count, or an array of them, as floats; strict promotion does not mix the two."""
    return count.astype(float_type()) if hasattr(count, "astype") else float(count)


def gigabytes_of(numbers: float) -> float:
    """The memory that this many numbers take in the working precision."""
    return min(numbers, 1e300) * float_type().itemsize / 1e9


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def known(array: ArrayLike) -> np.ndarray | None:
    """The array's value, or None while it is traced. Differentiation alone does not hide a value."""
    if isinstance(array, jax.core.Tracer):
        array = array.to_concrete_value()
    return None if array is None else np.asarray(array)


def all_known(tree: Tree) -> Tree | None:
    """The pytree with NumPy leaves, or None if any leaf is traced."""
    leaves, structure = jax.tree.flatten(tree)
    values = [known(leaf) for leaf in leaves]
    return None if any(value is None for value in values) else jax.tree.unflatten(structure, values)


def namespace(*arrays: ArrayLike) -> ModuleType:
    """NumPy, which compiles nothing, unless one of the arrays is JAX's."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def eagerly(function: Callable[..., Tree], *trees: PyTree) -> Tree:
    """`function(*trees)`, computed at once if no leaf is traced, even under `jit`, so that its result is known too."""
    if is_traced(trees):
        return function(*trees)
    with jax.core.eval_context():
        return function(*trees)


def rearranged(change: Callable[[EitherArray], EitherArray], array: EitherArray) -> Array:
    """Slice or reshape an array. Unless it is traced NumPy does it, since JAX would compile for each new shape."""
    return (
        jnp.asarray(change(array)) if isinstance(array, jax.core.Tracer) else jax.device_put(change(np.asarray(array)))
    )


def left_to_right(nodes: Float[Array, "count 1"], values: Float[Array, " count"]) -> tuple[Array, Array]:
    """Nodes that run either way along a line, and their values, from left to right."""
    if (line := known(nodes)) is None:
        order = jnp.argsort(nodes[:, 0])
        return nodes[order, 0], values[order]
    step = 1 if line[0, 0] <= line[-1, 0] else -1
    return rearranged(lambda nodes: nodes[::step, 0], nodes), rearranged(lambda values: values[::step], values)


def peek(array: ArrayLike) -> Any:
    """The array for a check to read: NumPy where it is known, so that the verdict is known too."""
    value = known(array)
    return jax.lax.stop_gradient(array) if value is None else value


def show(array: ArrayLike) -> str:
    """A short text for a number or an array, for messages and printing."""
    value = known(array)
    if value is None or value.dtype.kind not in "fiub":
        return str(array)
    text = np.array2string(value, separator=", ", threshold=12, formatter={"float_kind": "{:.7g}".format})
    return " ".join(text.split())


def plain(array: Array) -> Any:
    """The array in NumPy unless it is traced, so that arithmetic on it compiles nothing."""
    return array if is_traced(array) else np.asarray(array)
