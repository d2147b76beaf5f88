"""What rounding does to a value: far from the origin, and after many rounds."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdrift._calculus.linear import dot, inverse
from jaxdrift._games.continuous import Game
from jaxdrift._schemes.baseline import Range
from jaxdrift._validation.arrays import Scalar, epsilon, float_type
from jaxdrift._validation.checks import Check
from jaxdrift._validation.status import Status

USE_FLOAT64 = "turn on float64 with jax.config.update('jax_enable_x64', True), or set JAX_ENABLE_X64=1"

# The share of the loss's size beyond which a game is refused.
_SPOILED = 1e-3


class Rounding(NamedTuple):
    """A bound on the error from rounded positions, and the size of the loss where most sheep end."""

    error: Scalar
    size: Scalar

    @classmethod
    def of(cls, misplacement: Scalar, central: Range) -> "Rounding":
        """Moving every sheep by this many deviations moves the value by less than that share of the loss's range."""
        low, high = central
        size = jnp.maximum(-low, high)
        # Positions so coarse that they all coincide show no range.
        return cls(jnp.where(misplacement > 1, size + 1, misplacement * (high - low)), size)

    def check(self) -> Check:
        remedy = USE_FLOAT64 if epsilon() > 1e-10 else "scale the steps up"
        return Check(
            ~(self.error > _SPOILED * self.size),
            lambda: (
                f"start is so far from the origin that {float_type().name} cannot hold the sheep's positions, and the "
                f"value could be off by {float(self.error):.2g}; move the game to the origin, or {remedy}"
            ),
            Status.SPOILED_BY_ROUNDING,
        )


def position_rounding(game: Game, central: Range) -> Rounding | None:
    """For a continuous game; None if its loss is sampled relative to the start."""
    game = jax.lax.stop_gradient(game)
    if game._near_start(game._loss)[1] is not None:
        return None
    return Rounding.of(epsilon() / 2 * dot(abs(inverse(game._spread)), abs(game._origin)).max(), central)


def after_rounds(rounds: int) -> float:
    """The relative error after this many rounds. Most roundings cancel, but a change below half a unit in the last
    place is lost every time. The share of an eighth is from `Square`, where that is worst."""
    return epsilon() * (4 + rounds**0.5 + rounds / 8)


def warn_of_rounds(rounds: int) -> None:
    if (error := after_rounds(rounds)) > 2e-5:
        message = f"{rounds:,} rounds in {float_type().name} can leave a relative error of {error:.0e}; {USE_FLOAT64}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
