"""Digests of what a user's own loss or norm computes, by which a sweep notices that it was edited."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxdrift._storage.plain import own_parts
from jaxdrift._validation.arrays import float_type
from jaxdrift._validation.functions import evaluate
from jaxdrift.losses import Custom, Loss, Region
from jaxdrift.losses._base import structured

# What these run is not in the traced program.
_OPAQUE = re.compile(r"(pure|io)_callback|ffi_call")


def code_digest(games: list[Any], *, with_gradients: bool) -> str | None:
    """The digest of all the games' own code, each in its dimension. None if some of it cannot be seen."""
    digest, seen = hashlib.sha256(), set()
    for game in games:
        for part in own_parts(game):
            if (key := (id(part), game.dimension)) not in seen:
                seen.add(key)
                traced = _traced(part, game.dimension, with_gradients)
                if _OPAQUE.search(str(traced)):
                    return None
                digest.update(_text(traced))
                for array in _arrays(traced):
                    digest.update(_bytes(array))
    return digest.hexdigest()[:16]


def _traced(part: Any, dimension: int, with_gradients: bool) -> ClosedJaxpr:
    def function(part: Any, point: Any) -> Any:
        if not isinstance(part, Loss):
            return evaluate(part, point)
        return own._level(point) if isinstance(own := structured(part), Region) else own._at(point, 0.0)

    def everything(part: Any, point: Any) -> Any:
        # A rule for derivatives shows only in a derivative.
        result = (jax.value_and_grad(function, (0, 1)) if with_gradients else function)(part, point)
        return result, structured(part)._breakpoints() if isinstance(part, Loss) else None

    return jax.make_jaxpr(everything)(part, np.ones(dimension, float_type()))


def _text(traced: ClosedJaxpr) -> bytes:
    return re.sub(r"0x[0-9a-f]+|at /\S+", "", str(traced)).encode()


def _bytes(array: Any) -> bytes:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _arrays(item: Any) -> Iterator[Any]:
    """Every constant of a program and of the programs within it, which its text leaves out."""
    if isinstance(item, ClosedJaxpr | Jaxpr):
        yield from getattr(item, "consts", ())
        program = getattr(item, "jaxpr", item)
        for equation in program.eqns:
            yield from _arrays([*equation.invars, *equation.params.values()])
        yield from _arrays(program.outvars)
    elif isinstance(item, list | tuple):
        for entry in item:
            yield from _arrays(entry)
    elif isinstance(item, Literal | np.ndarray | jax.Array):
        yield getattr(item, "val", item)


def release_1_description(loss: Any) -> dict[str, Any]:
    """What release 1 recorded of a function: its programs for d = 1 to 6, with their outermost constants alone.

    It is empty for a function with any other constants, since an edit of those would not show.
    """
    if type(loss) is not Custom:
        return {}

    def both(loss: Custom, point: Any) -> Any:
        result = loss._function(point[0] if len(point) == 1 else point)
        return jax.numpy.asarray(result, float_type()), structured(loss)._breakpoints()

    digest = hashlib.sha256()
    for dimension in range(1, 7):
        try:
            traced = jax.make_jaxpr(both)(loss, np.ones(dimension))
        except (TypeError, ValueError, IndexError):
            continue
        except Exception:
            return {}  # Release 1 could not sweep this function.
        hidden = list(_arrays(traced))[len(traced.consts) :]
        if any(np.ndim(array) or isinstance(array, jax.Array) for array in hidden):
            return {}
        digest.update(_text(traced))
        for constant in traced.consts:
            digest.update(_bytes(constant))
    return {"fingerprint": digest.hexdigest()[:16]}
