"""What a training loss needs of a game's potential."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._numerics.arrays import real
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift.losses._base import Loss
from jaxdrift.losses._payoff import as_payoff
from jaxdrift.solvers._symmetric.states import look_up

Scores = Float[Array, "classes examples"]
Labels = Bool[Array, "classes examples"]
# One time for all the examples, or one for each.
Times = Float[Array, "*#examples"]
Losses = Float[Array, " examples"]
Points = Float[Array, "examples d"]


class Potential(eqx.Module):
    """φ at any scores, for a number of `classes`, or for any if that is None. Examples lie along the last axis, which
    the compiler vectorises."""

    classes: int | None = eqx.field(static=True)

    @abc.abstractmethod
    def __call__(self, behind: Scores, is_label: Labels, times: Times) -> Losses:
        """`behind` is how far each class's score lies behind that of the label."""


def between_rows(table: Float[Array, "times entries"], times: Times, entries: Int[Array, "*shape"]) -> Array:
    """From a table whose rows are for times to go from 0 to 1, evenly spaced in their square roots."""
    place = jnp.sqrt(jnp.maximum(1 - times, 1e-12)) * (len(table) - 1)
    row = jnp.minimum(jax.lax.stop_gradient(place).astype(jnp.int32), len(table) - 2)
    sooner, later = (look_up(table.ravel(), entries + each * table.shape[1]) for each in (row + 1, row))
    return later + (place - row.astype(place.dtype)) * (sooner - later)


def change_of_loss(loss: Loss, points: Points, nearest: Points, is_beyond: Bool[Array, " examples"]) -> Losses:
    """Beyond its table, φ changes from the `nearest` entry as the loss does. For a straight loss that is exact."""
    # Within the table the loss is not wanted, and its slope may be infinite.
    both = jax.vmap(stop_gradient_unless)(is_beyond, real(jnp.stack([points, nearest], 1)))
    far, near = as_payoff(loss, both.shape[-1]).sample(both).T
    return jnp.where(is_beyond, far - near, 0).astype(points.dtype)
