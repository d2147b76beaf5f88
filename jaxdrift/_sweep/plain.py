"""Games, losses, norms and solvers, to and from data that JSON can hold.

An object is `{"type": its class, **its constructor's arguments}`. Reading never imports or runs anything that the data
names, so a user's own function is recorded by name, and has to be supplied again.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxdrift import losses, norms, solvers
from jaxdrift._numerics.arrays import Tree
from jaxdrift._numerics.checks import as_float, enforce
from jaxdrift._numerics.functions import unwrapped
from jaxdrift._numerics.modules import arguments
from jaxdrift.games._coefficients import Coefficient, Schedule
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.games._paths import suggestion
from jaxdrift.games._symmetric import Experts, Multiclass
from jaxdrift.losses._base import Custom, Sum, as_loss
from jaxdrift.losses._scores import BestScore, NotLeading
from jaxdrift.norms._gauges import PNorm
from jaxdrift.norms._votes import VoteNorm

Own = losses.Loss | norms.Norm | Coefficient | solvers.Solver
Describe = Callable[[losses.Loss | norms.Norm | Coefficient], Mapping[str, str]]


def _stored_name(kind: type) -> str:
    """A loss and a solver share a name."""
    return "RadialSolver" if kind is solvers.Radial else kind.__name__


# The classes that a record may name. The others that users can import hold code of their own.
_KINDS = [getattr(module, name) for module in (losses, norms, solvers) for name in module.__all__]
TYPES = {
    _stored_name(kind): kind
    for kind in (Game, DiscreteGame, Sum, Schedule, Multiclass, Experts, NotLeading, BestScore, *_KINDS)
    if kind.__name__ not in ("Custom", "Loss", "Norm", "Region", "Solver")
}

_IDENTITY = inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"].default
_ACTIVATIONS = {"identity": _IDENTITY, "tanh": jnp.tanh, "sin": jnp.sin, "exp": jnp.exp} | {
    name: getattr(jax.nn, name) for name in ("relu", "softplus", "sigmoid", "silu", "gelu", "elu", "leaky_relu")
}
# The terms that a game may lack. One that does keeps the record, and so the fingerprint, that every release gives it.
OPTIONAL_TERMS = tuple(field.name for field in dataclasses.fields(Game) if field.default is None)
_MLP_SETTINGS = ("in_size", "out_size", "width_size", "depth", "use_bias", "use_final_bias")


def is_own(value: object) -> bool:
    """Whether this is a loss, a norm, a coefficient or a solver with code of the user's own."""
    return isinstance(value, Own) and type(value) not in (*TYPES.values(), PNorm, VoteNorm)


def own_parts(tree: PyTree) -> list[Any]:
    return list(filter(is_own, jax.tree.leaves(tree, is_leaf=is_own)))


def to_plain(value: Any, describe: Describe = lambda own: {}) -> Any:
    """`describe` adds entries for each of the user's own losses and norms."""
    if value is None or type(value) in (int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if is_own(value) and isinstance(value, solvers.Solver):
        return {"type": "Custom", "function": _name(value), "settings": repr(value)}
    if is_own(value):
        return _own_to_plain(value, describe(value))
    if isinstance(value, PNorm):
        return to_plain(value.p)
    if isinstance(value, VoteNorm):
        return "edge" if value.is_edge else 2
    if type(value) in TYPES.values() or isinstance(value, AbstractGame):
        # The back end changes a result only by rounding, so it is no part of a sweep's identity.
        fields = {name: field for name, field in arguments(value).items() if name != "backend"}
        fields = {name: field for name, field in fields.items() if field is not None or name not in OPTIONAL_TERMS}
        return {"type": _stored_name(type(value)), **to_plain(fields, describe)}
    if isinstance(value, Mapping):
        return {str(key): to_plain(entry, describe) for key, entry in value.items()}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return to_plain(np.asarray(value).tolist())
    if isinstance(value, list | tuple):
        return [to_plain(entry, describe) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return to_plain(as_loss(value), describe) if callable(value) else value


def from_plain(data: Any, parts: list[Own], in_order: bool = False) -> Any:
    """The inverse of `to_plain`. The user's own code comes from the `parts`, which receive the stored parameters.

    They are found by their names, or else are used up `in_order`.
    """
    if isinstance(data, list):
        return [from_plain(entry, parts, in_order) for entry in data]
    if not isinstance(data, dict):
        return float(data) if data in ("inf", "-inf", "nan") else data
    if data.get("type") == "Custom":
        return _own_from_plain(data, parts, in_order)
    fields = {key: from_plain(entry, parts, in_order) for key, entry in data.items() if key != "type"}
    if "type" not in data:
        return fields
    if data["type"] not in TYPES:
        raise ValueError(f"unknown type {data['type']!r}; {suggestion(str(data['type']), TYPES)}")
    return call(TYPES[data["type"]], (), fields)


def call(function: Callable[..., Tree], positional: Sequence[Any], keywords: dict[str, Any]) -> Tree:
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


def source_of(own: Any) -> object:
    """The user's function, module or object."""
    fn = (
        own.fn if type(own) in (Custom, norms.Custom, Coefficient) else own.level if type(own) is losses.Region else own
    )
    return unwrapped(fn)


def _name(own: Own) -> str:
    named = source if hasattr(source := source_of(own), "__qualname__") else type(source)
    return f"{named.__module__}:{named.__qualname__}"


def _own_to_plain(own: Own, description: Mapping[str, str]) -> dict[str, Any]:
    plain = {"type": "Custom", "function": _name(own), **description, "params": to_plain(jax.tree.leaves(own))}
    if isinstance(own, Coefficient):
        return plain | {"rounds": own.rounds}
    if type(source := source_of(own)) is eqx.nn.MLP:
        names = {id(function): name for name, function in _ACTIVATIONS.items()} | {id(jax.nn.identity): "identity"}
        activations = {key: names.get(id(getattr(source, key))) for key in ("activation", "final_activation")}
        settings = {key: getattr(source, key) for key in _MLP_SETTINGS} | activations
        # Layers that were replaced after the network was made are not what its settings say.
        if all(activations.values()) and eqx.tree_equal(
            source.layers, eqx.filter(eqx.filter_eval_shape(_mlp, settings).layers, False)
        ):
            plain["mlp"] = settings
    return plain


def _mlp(settings: dict[str, Any]) -> eqx.nn.MLP:
    activations = {key: _ACTIVATIONS[settings[key]] for key in ("activation", "final_activation")}
    return eqx.nn.MLP(**settings | activations, key=jax.random.key(0))


def _own_from_plain(data: dict[str, Any], parts: list[Own], in_order: bool) -> Own:
    named = [part for part in parts if _name(part) == data["function"]]
    if "settings" in data:
        for solver in named:
            if repr(solver) == data["settings"]:
                return solver
        raise ValueError(
            f"the stored solver is the user's own {data['settings']}, and a file holds no code; pass one with those "
            "settings to jaxdrift sweep as --solver MODULE:NAME"
        )
    if in_order:
        named = [parts.pop(0)] if parts else []
    if len(set(map(jax.tree.structure, named))) > 1:
        raise ValueError(f"several different functions are named {data['function']}; give each a name of its own")
    if not named and "mlp" not in data:
        raise ValueError(
            f"the stored function is the user's own {data['function']}, and a file holds no code; pass one of the "
            "same structure to jaxdrift.load as like=, or to jaxdrift sweep as --loss or the flag that it is for"
        )
    leaves, structure = jax.tree.flatten(named[0] if named else as_loss(_mlp(data["mlp"])))
    stored = [as_float(np.array(leaf, float), "params") for leaf in data["params"]]
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in stored]:
        raise ValueError(f"like= must have parameters of the stored shapes, {[leaf.shape for leaf in stored]}")
    enforce((own := jax.tree.unflatten(structure, stored))._checks())
    return dataclasses.replace(own, rounds=data["rounds"]) if isinstance(own, Coefficient) else own
