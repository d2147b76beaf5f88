"""Dotted paths, such as "loss.half_width" or "loss.values.2", that name a parameter inside a pytree."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import Tree
from jaxdrift.games._coefficients import Coefficient
from jaxdrift.games._common import AbstractGame


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice if one is near, or else all of them."""
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1)
    return (
        f"did you mean {spellings[nearest[0]]!r}?"
        if nearest
        else f"the choices are {', '.join(spellings.values()) or 'none'}"
    )


def fixed_fields(node: PyTree) -> list[str]:
    """The fields that define a family of losses. They get zero gradient."""
    return [field.name for field in dataclasses.fields(node) if field.metadata.get("fixed")]


def _children(node: PyTree) -> dict[str, PyTree]:
    if isinstance(node, Coefficient):
        named = {"params": node.params} | _children(node.params)
    elif dataclasses.is_dataclass(node):
        fields = (field for field in dataclasses.fields(node) if not field.metadata.get("static"))
        named = {field.name: getattr(node, field.name) for field in fields}
    elif isinstance(node, Mapping):
        named = {str(key): child for key, child in node.items()}
    elif isinstance(node, tuple | list):
        named = dict(zip(getattr(node, "_fields", map(str, range(len(node)))), node, strict=True))
    else:
        named = {}
    return {name: child for name, child in named.items() if child is not None}


def _walk(tree: PyTree, path: str) -> tuple[PyTree, list[str]]:
    """The node that the path leads to, and the parts that remain once it reaches an array."""
    if not isinstance(path, str):
        raise ValueError(f"a path must be a string such as 'loss.half_width', not {path!r}")
    node, parts = tree, path.split(".")
    while parts and not hasattr(node, "shape"):
        children = _children(node)
        if parts[0] not in children:
            raise ValueError(
                f"path {path!r}: {type(node).__name__} has no parameter {parts[0]!r}; {suggestion(parts[0], children)}"
            )
        node, parts = children[parts[0]], parts[1:]
    return node, parts


def _entry(tree: PyTree, path: str) -> tuple[Array, tuple[int, ...]]:
    array, parts = _walk(tree, path)
    if not hasattr(array, "shape"):
        inner = ", ".join(f"{path}.{name}" for name in _children(array))
        raise ValueError(f"path {path!r} is not a number or an array" + (f"; try {inner}" if inner else ""))
    if len(parts) > array.ndim or not all(
        p.isdecimal() and int(p) < n for p, n in zip(parts, array.shape, strict=False)
    ):
        raise ValueError(f"path {path!r}: {'.'.join(parts)!r} is not an index into an array of shape {array.shape}")
    return array, tuple(map(int, parts))


def subtree(tree: PyTree, path: str) -> PyTree:
    """The array or the whole branch at the path."""
    node, parts = _walk(tree, path)
    if parts:
        raise ValueError(f"path {path!r} must name a whole array or branch, not an entry")
    return node


def read(tree: PyTree, path: str) -> Float[Array, "..."]:
    """The array, or the entry of one, at the path."""
    array, index = _entry(tree, path)
    return array[index] if index else array


def write(tree: Tree, path: str, value: Float[jax.typing.ArrayLike, "..."]) -> Tree:
    """A copy of the pytree with this value at the path. The value is checked when the game is solved."""
    array, index = _entry(tree, path)
    updated = jnp.asarray(array).at[index].set(value) if index else value
    return eqx.tree_at(lambda root: _walk(root, path.rsplit(".", len(index))[0])[0], tree, updated)


def nudged(tree: Tree, paths: Sequence[str], moves: Sequence[Float[Array, "..."]]) -> Tree:
    """The pytree with a move added at each path. Adding lets an array and one of its entries both be differentiated."""
    for path, move in zip(paths, moves, strict=True):
        tree = write(tree, path, read(tree, path) + move)
    return tree


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make a game from a template: set these paths, and then give it its `rounds`, if there are any."""

    paths: tuple[str, ...]
    rounds: int | None

    def fill(self, template: Tree, values: Sequence[ArrayLike]) -> Tree:
        for path, value in zip(self.paths, values, strict=True):
            template = write(template, path, value)
        return template

    def finish(self, game: AbstractGame, last_round: Float[Array, ""] | None = None) -> AbstractGame:
        """`last_round` is a traced number of rounds, of which `rounds` is then the most."""
        return game if self.rounds is None else game._lasting(self.rounds, last_round)
