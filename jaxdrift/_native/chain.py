"""A step as a rule and then further passes over its cells, which chain.h runs."""

import abc
from collections.abc import Callable
from typing import ClassVar, Generic, Self, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Count

First = TypeVar("First")


class Stage(eqx.Module):
    """One pass. Its leaves are the fields of its kernel, by name. All but the `scalars` end in the axes of the cells.
    On a grid it reads `ghosts` cells each way."""

    scalars: ClassVar[tuple[str, ...]] = ()
    ghosts: ClassVar[int] = 0

    @property
    @abc.abstractmethod
    def kernel(self) -> str: ...

    @abc.abstractmethod
    def after(self, later: Float[Array, "*outer"], before: Float[Array, "*inner"]) -> Float[Array, "*inner"]:
        """From the potential that the step began with, and what the passes before this one made of it."""

    def in_round(self, played: Count) -> "Stage":
        """The pass that is made after this many steps from the start of the game."""
        return self

    def cut(self, to_block: Callable[[Array], Array]) -> Self:
        """The same on some of its cells."""
        return jax.tree.map_with_path(
            lambda path, leaf: leaf if path[-1].name in self.scalars else to_block(leaf), self
        )


class Chain(eqx.Module, Generic[First]):
    """The stages' tables end in axes of the shape `table`. A lattice's have `pages` of those, for the rounds in turn.

    Attributes:
        corners: The first cell of each page.
        stride: The cells by which the pages have moved on when their turn comes again.
    """

    first: First
    stages: tuple[Stage, ...]
    corners: Float[Array, "pages d"]
    stride: Float[Array, " d"]
    table: tuple[int, ...] = eqx.field(static=True)


def parts_of(rule: First | Chain[First]) -> tuple[First, tuple[Stage, ...]]:
    return (rule.first, rule.stages) if isinstance(rule, Chain) else (rule, ())
