"""`Function`: the one way in which a user's code is held, traced and digested.

JAX's caches know a Python function by its identity. They would compile a new lambda again though its code is old, and
give an old answer after a change in something that a function reads. So each public call traces the user's code, and
all that follows sees only the traced program, which is equal to another wherever the two compute the same.
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import re
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jaxtyping import Array, ArrayLike, PyTree

from jaxdrift._numerics.arrays import Shape, float_type, is_traced
from jaxdrift._numerics.checks import GameError
from jaxdrift._numerics.dependence import dependence

# A function of one point and of its parameters.
Parametrised = Callable[[Array, PyTree], ArrayLike]
# What these run is not in the traced program.
OPAQUE = re.compile(r"(pure|io)_callback|ffi_call")
_OWN_DERIVATIVE = re.compile(r"custom_[jv]|hi_primitive")


# A compiled solve keeps about 10 MB and 200 memory maps, and a process dies at 65,000 of those.
_MOST_CODES = 64
_codes: set[Hashable] = set()
_compiled: list[Any] = []

# Each takes about half off the time of a compilation. Later releases of JAX have only one code generator for a CPU.
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _QUICKLY["xla_cpu_use_fusion_emitters"] = False


def jit_with_functions(
    function: Callable[..., Any], *, is_light: Callable[..., bool] = lambda *_: False, **options: Any
) -> Any:
    """`jax.jit` for a function whose arguments may hold `Function`s. All such forget their programs now and then, so
    that a loop over ever new code keeps a bounded number.

    `is_light(*arguments)` says that XLA's part of the work takes about a millisecond. An eager call on a CPU would then
    mostly wait for the compiler, so its machine code is not optimised.
    """
    usual, quick = jax.jit(function, **options), jax.jit(function, compiler_options=_QUICKLY, **options)
    _compiled.extend([usual, quick])

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        # JAX takes options only for the outermost program. Inside another, even a new array is traced.
        if is_light(*arguments) and jax.default_backend() == "cpu" and not is_traced((arguments, jax.device_put(0.0))):
            return quick(*arguments, **named)
        return usual(*arguments, **named)

    return call


def forget_old_code() -> None:
    """Call this only outside those functions, since JAX cannot clear a cache while it is in use."""
    if len(_codes) > _MOST_CODES:
        _codes.clear()
        for function in _compiled:
            function.clear_cache()


class Program:
    """A traced function of some arrays, and then of the named arguments.

    Attributes:
        constants: What it closes over, with None in the place of each traced value. Those come first among its arrays.
        results: The shape and type of each result, in their pytree.
        source: Tells it from another program where tracing cannot.
    """

    def __init__(self, traced: ClosedJaxpr, results: PyTree, arguments: tuple[str, ...], source: Hashable):
        self.jaxpr, self.results, self.arguments, self.source = traced.jaxpr, results, arguments, source
        # A copy, since the user may later write to a NumPy array.
        self.constants = [
            None if is_traced(each) else copy.copy(each) if isinstance(each, np.ndarray) else each
            for each in traced.consts
        ]

    def __call__(self, *inputs: ArrayLike, results: Sequence[Var | Literal] | None = None) -> list[Array]:
        """Its results, or these other values that it computes."""
        rest = iter(inputs)
        constants = [next(rest) if each is None else each for each in self.constants]
        program = self.jaxpr if results is None else self.jaxpr.replace(outvars=results)
        return jax.core.eval_jaxpr(program, constants, *rest)

    @property
    def _inputs(self) -> list[Var]:
        closed_over = zip(self.jaxpr.constvars, self.constants, strict=True)
        return [variable for variable, each in closed_over if each is None] + list(self.jaxpr.invars)

    @functools.cached_property
    def dependence(self) -> tuple[frozenset[str | int], ...]:
        """What the result may depend on, jump in, and have a jump or a kink in: arguments by name, arrays by place."""
        names = [*range(len(self._inputs) - len(self.arguments)), *self.arguments]
        name_of = dict(zip(self._inputs, names, strict=True))
        return tuple(frozenset(name_of[each] for each in found if each in name_of) for found in dependence(self.jaxpr))

    @functools.cached_property
    def _identity(self) -> Hashable:
        programs, text = [ClosedJaxpr(self.jaxpr, self.constants)], str(self.jaxpr)
        is_opaque = bool(OPAQUE.search(text))
        if _OWN_DERIVATIVE.search(text) and not is_opaque:
            # A rule for derivatives shows only in a derivative.
            try:
                programs.append(jax.make_jaxpr(self._pulled_back)(*(each.aval for each in self._inputs)))
            except Exception:
                is_opaque = True
        identity = digest_of(programs), jax.tree.structure(self.results), self.source if is_opaque else None
        _codes.add(identity)
        return identity

    def _pulled_back(self, *inputs: Array) -> tuple[Array, ...]:
        results, pull_back = jax.vjp(self, *inputs)
        return pull_back(results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


class Function(eqx.Module):
    """A loss, a norm, a coefficient, a player or a solver of the user's own, as it was when it was traced.

    Its `arrays` are the traced values that it closes over, and then its parameters.
    """

    arrays: list[Array]
    program: Program = eqx.field(static=True)

    @classmethod
    def of(
        cls, code: Callable[..., PyTree], *parts: PyTree, **arguments: ArrayLike | jax.ShapeDtypeStruct
    ) -> "Function":
        """`code(*parts, *arguments)` as a function of arguments like these. The parts' arrays are its parameters."""
        parameters, rest = eqx.partition(parts, eqx.is_array)

        def call(parameters: PyTree, *arguments: Array) -> PyTree:
            # A GPU's products would otherwise keep only three digits.
            with jax.default_matmul_precision("highest"):
                return code(*eqx.combine(parameters, rest), *arguments)

        traced, results = jax.make_jaxpr(call, return_shape=True)(parameters, *arguments.values())
        program = Program(traced, results, tuple(arguments), ModuleSkeleton(rest))
        return cls([*filter(is_traced, traced.consts), *jax.tree.leaves(parameters)], program)

    def __call__(self, *arguments: ArrayLike) -> PyTree:
        wanted = self.program.jaxpr.invars[len(self.program.jaxpr.invars) - len(arguments) :]
        typed = [
            each if jax.typeof(each).dtype == like.aval.dtype else jnp.asarray(each, like.aval.dtype)
            for each, like in zip(arguments, wanted, strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(self.program.results), self.program(*self.arrays, *typed))

    @property
    def reads(self) -> frozenset[str | int]:
        """What the result may depend on: arguments by name, and arrays by place."""
        return self.program.dependence[0]

    @property
    def jumps(self) -> frozenset[str | int]:
        return self.program.dependence[1]

    @property
    def kinks(self) -> frozenset[str | int]:
        """Those in which it may have a kink or a jump."""
        return self.program.dependence[2]

    def arrays_that_move_jumps(self) -> list[Array]:
        return [array for place, array in enumerate(self.arrays) if place in self.jumps]


def digest_of(programs: Sequence[ClosedJaxpr]) -> str:
    """A digest of the programs' text and constants. Stored sweeps hold these, so the recipe must not change."""
    digest = hashlib.sha256()
    for traced in programs:
        digest.update(program_text(traced))
        for array in constants(traced):
            if array is not None:
                digest.update(uuid.uuid4().bytes if is_traced(array) else array_bytes(array))
    return digest.hexdigest()[:16]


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


@dataclasses.dataclass(frozen=True)
class PlainFunction:
    """A function with no parameters. Two wrappers of one function are equal, so that they share a compilation."""

    function: Callable[..., ArrayLike]

    def __call__(self, *arguments: PyTree) -> ArrayLike:
        return self.function(*arguments[:-1])


class ModuleSkeleton:
    """All of an Equinox module but its floating arrays. Equal skeletons share a compilation."""

    def __init__(self, skeleton: PyTree):
        self.skeleton = skeleton
        leaves, structure = jax.tree.flatten(skeleton)
        contents = ((leaf.shape, leaf.dtype, array_bytes(leaf)) if eqx.is_array(leaf) else leaf for leaf in leaves)
        self._identity = (structure, *contents)

    def __call__(self, *arguments: PyTree) -> ArrayLike:
        """The last argument is the arrays."""
        return eqx.combine(arguments[-1], self.skeleton)(*arguments[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleSkeleton) and self._identity == other._identity

    def __getstate__(self) -> dict[str, PyTree]:
        return {"skeleton": self.skeleton}

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        """An unpickled structure is equal to no other, so the identity is made afresh."""
        vars(self).update(vars(ModuleSkeleton(state["skeleton"])))

    def __hash__(self) -> int:
        return hash(self._identity)


def unwrapped(fn: Any) -> Any:
    """The user's own function or module."""
    return fn.function if isinstance(fn, PlainFunction) else fn.skeleton if isinstance(fn, ModuleSkeleton) else fn


def name_of(fn: Callable) -> str:
    return getattr(unwrapped(fn), "__name__", type(unwrapped(fn)).__name__)


def returned_shape(name: str, function: Callable[..., ArrayLike], *shapes: Shape) -> Shape:
    """What the argument `name` returns for a point, and perhaps a time, of these shapes. It raises if that fails."""
    try:
        returned = jax.eval_shape(lambda: jnp.asarray(function(*map(jnp.ones, shapes)), float_type())).shape
        # JAX clamps an index that is out of range, so s[2] would quietly read s[1]. NumPy arrays do not. The function
        # may use more of a JAX array than NumPy has, which is its right.
        with np.errstate(all="ignore"), contextlib.suppress(TypeError, AttributeError):
            if shapes[0]:
                jax.eval_shape(lambda: function(np.ones(shapes[0], float_type()), *map(jnp.ones, shapes[1:])))
    except (TypeError, ValueError, IndexError) as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        point = f"an array of shape {shapes[0]}" if shapes[0] else "a scalar"
        if len(shapes) == 1:
            message = f"{name} must be written with jax.numpy and take one point, here {point}: {cause}"
            raise ValueError(message) from error
        message = f"{name} must be a function of (s, t), written with jax.numpy, where s is {point}: {cause}"
        raise GameError(message) from error
    return returned


def check_function(name: str, function: Callable[..., ArrayLike], shape: Shape, *others: Shape) -> None:
    """Refuse the argument `name` unless it takes a point of this shape, and perhaps a time, to a scalar."""
    returned = returned_shape(name, function, shape, *others)
    if returned != ():
        raise ValueError(f"{name} must return a scalar for one point of shape {shape}, but returned shape {returned}")
