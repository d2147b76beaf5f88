"""The modules that users build: converting, checking and printing their fields."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxdrift._numerics.arrays import Numbers, show
from jaxdrift._numerics.checks import Check, as_float, finite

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


def arguments(module: eqx.Module) -> dict[str, PyTree]:
    """A module's public fields, or those that it lists as its `_arguments`, which its constructor takes."""
    names = getattr(module, "_arguments", [field.name for field in dataclasses.fields(module)])
    return {name: getattr(module, name) for name in names if not name.startswith("_")}


def printed(name: str, fields: dict[str, PyTree]) -> str:
    """`name(key=value, ...)`, with arrays as numbers and without the fields that are None."""
    texts = (
        f"{key}={show(value) if isinstance(value, jax.Array | np.ndarray) else repr(value)}"
        for key, value in fields.items()
        if value is not None
    )
    return f"{name}({', '.join(texts)})"


class Printable(eqx.Module):
    """A module that prints its values, where Equinox would print their shapes."""

    def __repr__(self) -> str:
        return printed(type(self).__name__, arguments(self))

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> object:
            # Equinox makes each bound method a pytree, which takes longer than most of them do. Public ones need it.
            found = object.__getattribute__(self, name)
            return super().__getattribute__(name) if type(found) is MethodType and name[0] != "_" else found
