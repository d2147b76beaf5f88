"""Keeping a sharded batch sharded. XLA cannot see into a kernel, and would gather all its games on every device."""

import itertools
import string
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array


def batch_attributes(operands: Sequence[ShapedArray], results: Sequence[ShapedArray], axes: int) -> dict[str, object]:
    """What tells XLA that each device may make a call for its own games, which lie along the first `axes`."""
    # Shardy spells the factors of a rule in this order.
    names = itertools.chain(string.ascii_lowercase[8:], (f"z_{number}" for number in itertools.count(1)))
    sizes = {next(names): size for size in operands[0].shape[:axes]}
    games = list(sizes)

    def factors(array: ShapedArray) -> str:
        own = {next(names): size for size in array.shape[axes:]}
        sizes.update(own)
        return f"[{', '.join([*games, *own])}]"

    inputs, outputs = (", ".join(map(factors, arrays)) for arrays in (operands, results))
    listing = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return {
        "mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": ir.StringAttr.get(str(axes))}),
        "sdy.sharding_rule": ir.Attribute.parse(
            f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{listing}}}, custom>"
        ),
    }


def batch_first(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """Each operand with the batch along its first axis, and sharded as the batch is on a mesh with explicit axes."""
    moved = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)]
    batch = jax.typeof(next(each for each, axis in zip(moved, axes, strict=True) if axis is not None))

    def repeated(operand: Array) -> Array:
        spec = PartitionSpec(batch.sharding.spec[0], *jax.typeof(operand).sharding.spec)
        sharding = NamedSharding(batch.sharding.mesh, spec) if spec[0] else None
        return jnp.broadcast_to(operand, (batch.shape[0], *operand.shape), out_sharding=sharding)

    return [repeated(each) if axis is None else each for each, axis in zip(moved, axes, strict=True)]
