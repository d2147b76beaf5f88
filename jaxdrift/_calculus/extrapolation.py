"""Richardson extrapolation over a stack of grids."""

import numpy as np
from jaxtyping import Float

from jaxdrift._validation.arrays import EitherArray, namespace

# The proportions of the cells of the three grids that make an answer.
ANSWER_LEVELS = (2, 3, 4)


def to_zero(measures: Float[EitherArray, " levels"], count: int) -> Float[EitherArray, " levels"]:
    """The weights that take the polynomial through the last `count` levels to a measure of 0. For a scheme of second
    order, the measure is the square of the spacing."""
    xp, places = namespace(measures), np.arange(len(measures))
    used = places >= len(measures) - count
    others = used[None] & (places[None] != places[:, None]) & used[:, None]
    ratios = measures[None] / xp.where(others, measures[None] - measures[:, None], 1)
    return xp.where(used, xp.where(others, ratios, 1).prod(1), 0)


def second_order_weights(levels: tuple[int, ...], count: int) -> Float[np.ndarray, " levels"]:
    return np.asarray(to_zero(np.array(levels) ** -2.0, count))


def stacked_levels(*, with_raised: bool, with_coarser: bool) -> tuple[int, ...]:
    """The answer's levels, after those that serve only the error estimate: a copy of the first, which begins from a
    raised loss, and a coarser one."""
    raised, coarser = ANSWER_LEVELS[:1] if with_raised else (), (1,) if with_coarser else ()
    return raised + coarser + ANSWER_LEVELS
