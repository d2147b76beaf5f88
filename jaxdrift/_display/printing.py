"""Printing modules the way that they are constructed."""

import dataclasses
from types import MethodType
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxdrift._validation.arrays import show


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
