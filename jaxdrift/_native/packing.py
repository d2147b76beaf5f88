"""A rule's named fields as the row of coefficients that a kernel reads."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._native.chain import Chain, parts_of
from jaxdrift._numerics.arrays import Shape

Rule = TypeVar("Rule")
Rows = Float[Array, "*periods count"]

# A kernel reads whole vectors, which can end this far beyond the last table.
_WIDEST_VECTOR = 16


def packed(rules: Rule, periods: Shape) -> tuple[str, Rows, Callable[[Rows], Rule]]:
    """The kernel's name as chain.h reads it, a row for each period, and the function that takes rows back to rules."""
    first, stages = parts_of(rules)
    columns, unpackers = zip(*(_packed_part(part, periods) for part in (first, *stages)), strict=True)
    if not isinstance(rules, Chain):
        return first.kernel, jnp.concatenate(columns[0], -1), unpackers[0]  # type: ignore[attr-defined]

    # The kernel takes a line for a plane of one row.
    table, dimension = rules.table, len(rules.table)
    places = jax.lax.stop_gradient(jnp.concatenate([rules.stride[..., None, :], rules.corners], -2))
    pages, places = places.shape[-2] - 1, jnp.pad(places, [(0, 0)] * (places.ndim - 1) + [(2 - dimension, 0)])
    groups = [columns[0], [places.reshape(*periods, -1)], *columns[1:]]
    counts = [sum(column.shape[-1] for column in group) for group in groups]
    links = [f"{count} {stage.kernel}" for count, stage in zip(counts[2:], stages, strict=True)]
    name = "+".join([rules.first.kernel, " ".join(map(str, (pages, *(1, *table)[-2:]))), *links])

    def unpacked(rows: Rows) -> Any:
        own, places, *rest, _ = jnp.split(rows, np.cumsum(counts), -1)
        places = places.reshape(*periods, -1, 2)[..., -dimension:]
        stages = tuple(unpack(part) for unpack, part in zip(unpackers[1:], rest, strict=True))
        return Chain(unpackers[0](own), stages, places[..., 1:, :], places[..., 0, :], table)

    room = jnp.zeros_like(places, shape=(*periods, _WIDEST_VECTOR))
    return name, jnp.concatenate([column for group in groups for column in group] + [room], -1), unpacked


def field_names(rules: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """The kernel of each part of a rule, with the names of its leaves in the order in which they are packed."""
    first, stages = parts_of(rules)
    return tuple(
        (part.kernel, tuple(path[-1].name for path, _ in jax.tree.leaves_with_path(part))) for part in (first, *stages)
    )


def _packed_part(part: Any, periods: Shape) -> tuple[list[Rows], Callable[[Rows], Any]]:
    leaves, structure = jax.tree.flatten(part)
    shapes, columns = [leaf.shape for leaf in leaves], [leaf.reshape(*periods, -1) for leaf in leaves]
    cuts = np.cumsum([column.shape[-1] for column in columns[:-1]], dtype=int)

    def unpacked(rows: Rows) -> Any:
        return jax.tree.unflatten(structure, map(jnp.reshape, jnp.split(rows, cuts, -1), shapes))

    return columns, unpacked
