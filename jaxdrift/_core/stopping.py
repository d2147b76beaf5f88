"""What is paid before the deadline. On a lattice and on a grid alike, it follows the step; see stopping.h."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxdrift._native.chain import Stage
from jaxdrift._numerics.arrays import Count, Scalar, Values, real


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


class MovingObstacle(Stage):
    """The same with losses that rise by `slope` for each step from the start of the game."""

    losses: Values
    slope: Values

    @property
    def kernel(self) -> str:
        return "moving obstacle"

    def in_round(self, played: Count) -> Obstacle:
        return Obstacle(self.losses + real(played) * self.slope)

    def after(self, later: Array, before: Values) -> Values:
        return self.in_round(0).after(later, before)
