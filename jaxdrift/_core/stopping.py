"""What is paid before the deadline. On a lattice and on a grid alike, it follows the step; see stopping.h."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxdrift._native.chain import Stage
from jaxdrift._numerics.arrays import Scalar, Values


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
