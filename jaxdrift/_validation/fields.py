"""The fields of a user's own loss or norm, which must be floating arrays by the time that JAX sees them."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from jaxdrift._validation.arrays import Numbers, as_float
from jaxdrift._validation.checks import Check, finite

Module = TypeVar("Module", bound=eqx.Module)


def _array_fields(module: eqx.Module) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(module) if not field.metadata.get("static")]


def convert_fields(module: eqx.Module) -> None:
    """Make every leaf a floating array. A function, such as a network's activation, becomes part of the structure."""
    for field in _array_fields(module):
        value = getattr(module, field.name)
        if isinstance(value, str | bool) or (field.type in (int, "int") and isinstance(value, int)):
            raise ValueError(
                f"{type(module).__name__}.{field.name} = {value!r} is a choice or a size, and not a parameter; "
                f"declare it as `{field.name}: {type(value).__name__} = equinox.field(static=True)`"
            )
        if isinstance(value, list) and all(isinstance(entry, numbers.Real) for entry in jax.tree.leaves(value)):
            converted = as_float(value, field.name)
        else:
            converted = as_parameters(value, field.name)
        object.__setattr__(module, field.name, converted)


def as_parameters(tree: PyTree, name: str) -> PyTree[Array]:
    def convert(leaf: Numbers | Callable) -> Array | Callable:
        return jax.tree_util.Partial(leaf) if callable(leaf) else as_float(leaf, name)

    return jax.tree.map(convert, tree)


def field_checks(module: eqx.Module) -> Iterator[Check]:
    """Every array is finite, and every part that has checks of its own passes them."""
    for field in _array_fields(module):
        for leaf in jax.tree.leaves(getattr(module, field.name), is_leaf=lambda node: hasattr(node, "_checks")):
            yield from leaf._checks() if hasattr(leaf, "_checks") else finite(**{field.name: leaf})


def unchecked(kind: type[Module], **fields: PyTree) -> Module:
    """A module made of parts that are converted and checked already."""
    module = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module
