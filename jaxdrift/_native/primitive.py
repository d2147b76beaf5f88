"""The native time loop as a JAX primitive. Its first derivatives are kernels too, and higher ones are JAX's."""

import dataclasses
import enum
import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxdrift._native.backends import Work, choose_launch
from jaxdrift._native.library import OUT_OF_DATE, Launch
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import EitherArray


class LoopBounds(NamedTuple):
    """When and where a loop works. Leading axes are independent loops, and all of it may be traced.

    Attributes:
        ends: The step at which each period of constant coefficients ends. The last is the number of rounds.
        keep: After how many steps to keep each snapshot, ascending. The loop stops at the last.
        corners: The first cell of the initial window, and then of each snapshot.
        cones: For each axis, (velocity, margin, half-width, spread) in cells. After t rounds the loop works on the
            cells within margin + spread·√t, and within the half-width, of velocity·t. Their edge reflects.
    """

    ends: Int[EitherArray, "*loops periods"]
    keep: Int[EitherArray, "*loops slots"]
    corners: Int[EitherArray, "*loops 1+slots d"]
    cones: Float[EitherArray, "*loops d 4"]


Definition = Callable[[LoopBounds, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`definition(bounds, initial, coefficients)` is the same loop in JAX, and `steps` bounds the number of steps.

    `fields` has the name of each part of the rule, with the names of its coefficients in the order of their packing.
    """

    target: Target
    rule: str
    steps: int
    definition: Definition
    fields: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @property
    def stage_length(self) -> int:
        """About √steps, which minimises the adjoint's memory."""
        return max(1, math.isqrt(self.steps))

    @property
    def stages(self) -> int:
        return math.ceil(self.steps / self.stage_length) if self.target.reversible else 0


class _Mode(enum.IntEnum):
    """After the bounds, each takes `initial` and `coefficients`, and then what its comment says."""

    VALUE = 0  # → snapshots, checkpoints
    TANGENT = 1  # their two tangents, checkpoints → the snapshots' tangent
    ADJOINT = 2  # checkpoints, the snapshots' cotangent → their two cotangents


class _March(Primitive):
    multiple_results = True


_march = _March("jaxdrift_march")
_FIRST = len(LoopBounds._fields)


def native_march(
    kernel: Kernel,
    bounds: LoopBounds,
    initial: Float[Array, "*windows"],
    coefficients: Float[Array, "*loops periods count"],
) -> Float[Array, "*snapshots"]:
    """The snapshots of the loop, along a new axis between those of the loops and those of the window."""
    whole = (jnp.asarray(part, jnp.int32) for part in bounds[:3])
    cones = jax.lax.stop_gradient(jnp.asarray(bounds.cones, initial.dtype))
    return _march.bind(*whole, cones, initial, coefficients, kernel=kernel, mode=_Mode.VALUE, stages=0, vmaps=0)[0]


@_march.def_abstract_eval
def _result_types(*operands: ShapedArray, mode: _Mode, stages: int, **unused: Kernel | int) -> list[ShapedArray]:
    ends, keep, _, _, initial, coefficients = operands[: _FIRST + 2]
    loops = ends.ndim - 1

    def stack(count: int) -> ShapedArray:
        shape, spec = initial.shape, initial.sharding.spec
        sharding = initial.sharding.update(spec=PartitionSpec(*spec[:loops], None, *spec[loops:]))
        return initial.update(shape=(*shape[:loops], count, *shape[loops:]), sharding=sharding, weak_type=False)

    snapshots = stack(keep.shape[-1])
    return [[snapshots, stack(stages)], [snapshots], [initial, coefficients]][mode]


@_march.def_impl
def _eagerly(*operands: Array, **settings: Kernel | int) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_march.bind, **settings))(*operands)


def _by_kernel(
    context: Any, *operands: ir.Value, launch: Launch, kernel: Kernel, mode: _Mode, stages: int, vmaps: int
) -> Sequence[ir.Value]:
    if any(launch.library.fields(part) != list(names) for part, names in kernel.fields):
        raise RuntimeError(OUT_OF_DATE)
    results = _result_types(*context.avals_in, mode=mode, stages=stages)
    attributes = _batch_attributes(context.avals_in, results, vmaps) if vmaps else None
    levels = math.prod(context.avals_in[0].shape[vmaps:-1])
    settings = {"mode": mode, "stage_length": kernel.stage_length, "levels": levels}
    settings |= {"threads": launch.threads, "most_blocks": launch.most_blocks, "may_use_chip": launch.may_use_chip}
    numbers = {name: np.int32(setting) for name, setting in settings.items()}
    call = jax.ffi.ffi_lowering(launch.library.name, extra_attributes=attributes)
    return cast(Sequence[ir.Value], call(context.replace(avals_out=results), *operands, rule=kernel.rule, **numbers))


def _batch_attributes(operands: Sequence[ShapedArray], results: Sequence[ShapedArray], axes: int) -> dict[str, object]:
    """What tells XLA that each device may make a call for its own games, which lie along the first `axes`.

    It cannot see into a kernel, and would otherwise gather all the games on every device.
    """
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


def _by_jax(*operands: Array, kernel: Kernel, mode: _Mode, stages: int, vmaps: int) -> Sequence[Array]:
    bounds, primals, rest = LoopBounds(*operands[:_FIRST]), operands[_FIRST : _FIRST + 2], operands[_FIRST + 2 :]
    definition = kernel.definition
    for _ in range(vmaps):
        definition = jax.vmap(definition)
    loop = functools.partial(definition, bounds)
    if mode is _Mode.VALUE:
        checkpoints = _result_types(*map(jax.typeof, operands), mode=mode, stages=stages)[1]
        return [loop(*primals), jnp.zeros_like(primals[0], shape=checkpoints.shape)]
    return [jax.jvp(loop, primals, rest[:2])[1]] if mode is _Mode.TANGENT else jax.vjp(loop, *primals)[1](rest[1])


def _lower(
    platform: str | None,
    context: Any,
    *operands: ir.Value,
    kernel: Kernel,
    mode: _Mode,
    **settings: int,
) -> Sequence[ir.Value]:
    assert mode is not _Mode.ADJOINT or kernel.target.reversible, "the adjoint has no checkpoints"
    # Only here, after every `vmap`, is the size of the batch known.
    ends, initial, vmaps = context.avals_in[0], context.avals_in[_FIRST], settings["vmaps"]
    games = math.ceil(math.prod(ends.shape[:vmaps]) / getattr(context.module_context.axis_context, "num_devices", 1))
    work = Work(kernel.rule, initial.dtype.name, mode.name.lower(), games, math.prod(initial.shape[ends.ndim - 1 :]))
    launch = choose_launch(kernel.target, platform, work)
    if launch is None:
        return mlir.lower_fun(_by_jax)(context, *operands, kernel=kernel, mode=mode, **settings)
    if mode is _Mode.ADJOINT and launch.threads:
        # On a GPU the value may have come from JAX, with no checkpoints, if its batch was smaller than the adjoint's.
        # If it came from the kernel, XLA merges the two calls.
        primals, of_value = operands[: _FIRST + 2], context.replace(avals_in=context.avals_in[: _FIRST + 2])
        _, checkpoints = _by_kernel(
            of_value, *primals, launch=launch, kernel=kernel, mode=_Mode.VALUE, stages=kernel.stages, vmaps=vmaps
        )
        operands = (*primals, checkpoints, operands[-1])
    return _by_kernel(context, *operands, launch=launch, kernel=kernel, mode=mode, **settings)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, vmaps: int, **settings: Kernel | int
) -> tuple[list[Array], list[int]]:
    """Each operand gets the batch along its first axis, sharded as the batch is on a mesh with explicit axes."""
    moved = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)]
    batch = jax.typeof(next(each for each, axis in zip(moved, axes, strict=True) if axis is not None))

    def repeated(operand: Array) -> Array:
        spec = PartitionSpec(batch.sharding.spec[0], *jax.typeof(operand).sharding.spec)
        sharding = NamedSharding(batch.sharding.mesh, spec) if spec[0] else None
        return jnp.broadcast_to(operand, (batch.shape[0], *operand.shape), out_sharding=sharding)

    batched = [repeated(each) if axis is None else each for each, axis in zip(moved, axes, strict=True)]
    results = _march.bind(*batched, vmaps=vmaps + 1, **settings)
    return results, [0] * len(results)


def _differentiate(
    primals: Sequence[Array],
    tangents: Sequence[Array | ad.Zero],
    *,
    kernel: Kernel,
    mode: _Mode,
    stages: int,
    vmaps: int,
) -> tuple[list[Array], list[Array | ad.Zero]]:
    changes = [ad.instantiate_zeros(tangent) for tangent in tangents[_FIRST:]]
    if mode is not _Mode.VALUE:
        function = functools.partial(_by_jax, *primals[:_FIRST], kernel=kernel, mode=mode, stages=stages, vmaps=vmaps)
        return jax.jvp(function, list(primals[_FIRST:]), changes)
    snapshots, checkpoints = _march.bind(*primals, kernel=kernel, mode=mode, stages=kernel.stages, vmaps=vmaps)
    (change,) = _march.bind(*primals, *changes, checkpoints, kernel=kernel, mode=_Mode.TANGENT, stages=0, vmaps=vmaps)
    checkpoints = jax.lax.slice_in_dim(checkpoints, 0, stages, axis=primals[0].ndim - 1)
    return [snapshots, checkpoints], [change, ad.Zero(jax.typeof(checkpoints).to_tangent_aval())]


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Array, mode: _Mode, **settings: Kernel | int
) -> list[Array | None]:
    assert mode is _Mode.TANGENT
    *primals, _, _, checkpoints = operands
    gradients = _march.bind(*primals, checkpoints, ad.instantiate_zeros(cotangents[0]), mode=_Mode.ADJOINT, **settings)
    return [*[None] * len(primals), *gradients, None]


for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(_march, functools.partial(_lower, _platform), platform=_platform)
batching.primitive_batchers[_march] = _batch
ad.primitive_jvps[_march] = _differentiate
ad.primitive_transposes[_march] = _transpose
