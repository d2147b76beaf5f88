"""Games, losses, norms and solvers, to and from data that JSON can hold.

An object is `{"type": its class, **its constructor's arguments}`. Reading never imports or runs anything that the data
names, so a user's own function is recorded by name and fingerprint, and has to be supplied again.
"""

import functools
import hashlib
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxdrift import losses, norms, solvers
from jaxdrift._display.printing import Printable, arguments
from jaxdrift._games.continuous import Game
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._games.paths import suggestion
from jaxdrift.losses._base import Loss
from jaxdrift.losses._custom import Custom, ModuleSkeleton, PlainFunction, as_loss
from jaxdrift.norms._gauges import PNorm

TYPES: dict[str, type] = {"Game": Game, "DiscreteGame": DiscreteGame} | {
    name: getattr(module, name) for module in (losses, norms, solvers) for name in module.__all__
}

_IDENTITY = inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"].default
_ACTIVATIONS = {"identity": _IDENTITY, "tanh": jnp.tanh, "sin": jnp.sin, "exp": jnp.exp} | {
    name: getattr(jax.nn, name) for name in ("relu", "softplus", "sigmoid", "silu", "gelu", "elu", "leaky_relu")
}
_MLP_SETTINGS = ("in_size", "out_size", "width_size", "depth", "use_bias", "use_final_bias")


def to_plain(value: Any) -> Any:
    if isinstance(value, Custom):
        return _custom_to_plain(value)
    if isinstance(value, PNorm):
        return to_plain(value.p)
    if isinstance(value, Printable):
        # The back end changes a result only by rounding, so it is no part of a sweep's identity.
        fields = {name: field for name, field in arguments(value).items() if name != "backend"}
        return {"type": type(value).__name__, **to_plain(fields)}
    if isinstance(value, Mapping):
        return {str(key): to_plain(entry) for key, entry in value.items()}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return to_plain(value.tolist())
    if isinstance(value, list | tuple):
        return [to_plain(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if callable(value):
        return to_plain(as_loss(value))
    return value


def from_plain(data: Any, like: Any = None) -> Any:
    """The inverse of `to_plain`. `like` is a loss with the function and the structure of a stored `Custom`, or a list
    of losses among which is the one of the stored name."""
    if isinstance(data, list):
        return [from_plain(entry, like) for entry in data]
    if not isinstance(data, dict):
        return float(data) if data in ("inf", "-inf", "nan") else data
    if data.get("type") == "Custom":
        return _custom_from_plain(data, like)
    fields = {key: from_plain(entry, like) for key, entry in data.items() if key != "type"}
    if "type" not in data:
        return fields
    if data["type"] not in TYPES:
        raise ValueError(f"unknown type {data['type']!r}; {suggestion(str(data['type']), TYPES)}")
    return call(TYPES[data["type"]], (), fields)


def call(function: Callable[..., Any], positional: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call a function or a constructor, with a clear message for arguments that it does not take."""
    target = functools.partial(function.__init__, None) if isinstance(function, type) else function  # type: ignore[misc]
    signature = inspect.signature(target)
    for key in keywords.keys() - signature.parameters.keys():
        raise ValueError(f"{function.__name__} has no argument {key!r}; {suggestion(key, signature.parameters)}")
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise ValueError(f"{function.__name__}({', '.join(signature.parameters)}): {error}") from error
    return function(*positional, **keywords)


def _custom_to_plain(loss: Custom) -> dict[str, Any]:
    fn = loss.fn
    source = fn.function if isinstance(fn, PlainFunction) else fn.skeleton if isinstance(fn, ModuleSkeleton) else fn
    named = source if hasattr(source, "__qualname__") else type(source)
    plain = {
        "type": "Custom",
        "function": f"{named.__module__}:{named.__qualname__}",
        "fingerprint": _fingerprint(loss),
        "params": to_plain(jax.tree.leaves(loss.params)),
    }
    if type(source) is eqx.nn.MLP:
        names = {id(function): name for name, function in _ACTIVATIONS.items()} | {id(jax.nn.identity): "identity"}
        activations = {key: names.get(id(getattr(source, key))) for key in ("activation", "final_activation")}
        if all(activations.values()):
            plain["mlp"] = {key: getattr(source, key) for key in _MLP_SETTINGS} | activations
    return plain


def _fingerprint(loss: Custom) -> str:
    """A digest of what the function computes, in the dimensions that it accepts, so that an edited one is noticed."""
    digest = hashlib.sha256()
    for dimension in range(1, 7):
        try:
            traced = jax.make_jaxpr(lambda loss, s: (loss._raw(s), loss._breakpoints()))(loss, np.ones(dimension))
        except (TypeError, ValueError, IndexError):
            continue
        digest.update(re.sub(r"0x[0-9a-f]+|at /\S+", "", str(traced)).encode())
        for constant in traced.consts:
            digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()[:16]


def _custom_from_plain(data: dict[str, Any], like: Any) -> Loss:
    if isinstance(like, list):
        like = next((loss for loss in like if to_plain(loss).get("function") == data["function"]), None)
    if like is None and "mlp" in data:
        activations = {key: _ACTIVATIONS[data["mlp"][key]] for key in ("activation", "final_activation")}
        like = eqx.nn.MLP(**data["mlp"] | activations, key=jax.random.key(0))
    if like is None:
        raise ValueError(
            f"the stored loss is the user's own {data['function']}, and a file holds no code; "
            "pass a loss of the same structure to jaxdrift.load as like=, or to jaxdrift sweep as --loss"
        )
    template = as_loss(like)
    leaves, structure = jax.tree.flatten(template)
    stored = [np.array(leaf, float) for leaf in data["params"]]
    if not isinstance(template, Custom) or [leaf.shape for leaf in leaves] != [leaf.shape for leaf in stored]:
        raise ValueError(f"like= must have parameters of the stored shapes, {[leaf.shape for leaf in stored]}")
    return Custom(template.fn, jax.tree.unflatten(structure, stored).params, template.breakpoints)


def stamped(kind: str, version: int, **contents: Any) -> dict[str, Any]:
    """A record of this kind, with the version of its format."""
    return {"format": f"jaxdrift.{kind}", "format_version": version, **contents}


def check_stamp(record: Any, kind: str, version: int, source: Any) -> None:
    if not isinstance(record, dict) or record.get("format") != f"jaxdrift.{kind}":
        raise ValueError(f"{source} is not a jaxdrift {kind} file")
    if (found := record.get("format_version")) not in range(1, version + 1):
        remedy = "upgrade jaxdrift" if isinstance(found, int) else "it should be a whole number"
        raise ValueError(f"{source} has format version {found!r}, and this release reads up to {version}; {remedy}")
