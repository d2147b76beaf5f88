"""The modules that users build: converting, checking and printing their fields."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import TypeVar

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


def as_constructed(module: eqx.Module) -> str:
    """A `__repr__` that shows a module's values, where Equinox would show their shapes."""
    return printed(type(module).__name__, arguments(module))


def restore_fields(module: eqx.Module, state: dict[str, object]) -> None:
    """A `__setstate__` for pickles of any release. Fields that came later take their defaults, and those that have
    gone are dropped."""
    fields = dataclasses.fields(module)
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    vars(module).update(defaults | {field.name: state[field.name] for field in fields if field.name in state})


def changed(module: Module, **fields: PyTree) -> Module:
    """A copy with other fields, which are neither converted nor checked."""
    return unchecked(type(module), **vars(module) | fields)
