"""What is paid before the deadline. On a lattice and on a grid alike, it follows the step; see stopping.h."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._native.chain import Stage
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.checks import GameError, as_float

Values = Float[Array, "*cells"]


@jax.tree_util.register_static
class Adversary(str):
    """The word "adversary", as a part of a game's structure and not as one of its leaves."""


Stopping = Scalar | Adversary | None
StoppingLike = ArrayLike | Literal["adversary"] | None


def as_stopping(stopping: StoppingLike) -> Stopping:
    if isinstance(stopping, str) and stopping == "adversary":
        return Adversary(stopping)
    if isinstance(stopping, str) or callable(stopping):
        raise GameError(f"stopping must be a number or 'adversary', not {stopping!r}")
    return None if stopping is None else as_float(stopping, "stopping", ndim=(0,))


def stop_or_go_on(stopping: Values, going_on: Values) -> Values:
    """At a tie the game goes on."""
    return jnp.where(stopping > going_on, stopping, going_on)


class Payments(Stage):
    """The game goes on with the chance `survival`. `paid` is the step's cost and its early losses, on average."""

    survival: Scalar
    paid: Values
    scalars: ClassVar = ("survival",)

    @property
    def kernel(self) -> str:
        return "payments"

    def after(self, later: Array, before: Values) -> Values:
        return self.survival * before + self.paid


class Obstacle(Stage):
    """The adversary may stop, for these `losses`."""

    losses: Values

    @property
    def kernel(self) -> str:
        return "obstacle"

    def after(self, later: Array, before: Values) -> Values:
        return stop_or_go_on(self.losses, before)
