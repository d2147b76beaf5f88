"""Making and checking step sets."""

import math
from collections.abc import Iterator

import numpy as np

from jaxdrift._numerics.arrays import EitherArray, Numbers, Scalar, epsilon, known, namespace, peek, show
from jaxdrift._numerics.checks import Check, GameError, Status, as_count, as_float, as_rows, enforce, finite
from jaxdrift.norms._base import NormLike
from jaxdrift.norms._gauges import as_norm
from jaxdrift.steps._lattice import Frame, Lattice, Steps, find_lattice, simplex

MOST_DIMENSIONS = 1000


def check_dimension(dimension: int) -> None:
    if dimension > MOST_DIMENSIONS:
        raise GameError(f"d = {dimension:,} is over the limit of {MOST_DIMENSIONS:,} dimensions", Status.TOO_LARGE)


def regular(d: int) -> Steps:
    """The paper's regular set: d + 1 unit steps with equal angles between them, and D = I/d."""
    d = as_count(d, "d")
    check_dimension(d)
    others = math.sqrt((d + 1) / d) * np.eye(d) - (math.sqrt(d + 1) - 1) / d**1.5
    return as_float(np.vstack([np.full(d, -(d**-0.5)), others]), "steps")


def triangle() -> Steps:
    """The paper's set (4). It is `regular(2)` rotated, so the two give different games."""
    return as_float([[0, 1], [math.sqrt(3) / 2, -0.5], [-math.sqrt(3) / 2, -0.5]], "steps")


def max_delta(steps: Numbers, norm: NormLike = 2) -> Scalar:
    """The exact δ₀: the largest drift per round that these steps can always deliver.

    Above it the recursion (2) is −∞. A `Game` therefore needs at least (δ/δ₀)² rounds.
    """
    steps = as_steps(steps)
    gauge = as_norm(norm, steps.shape[1])._lowered(steps.shape[1])
    enforce(gauge.checks(steps.shape[1]))
    _, largest = Frame(lattice_of(steps), steps).drift_limits(gauge)
    enforce([Check(peek(largest) >= 0, lambda: surround_message(steps))])
    return largest


def surround_message(steps: Steps) -> str:
    return f"steps must surround the origin, but it is not inside the hull of {show(steps)}; add an opposing step"


def as_steps(steps: Numbers) -> Steps:
    """Convert and check the argument `steps`."""
    array = as_rows(steps, "steps")
    count, dimension = array.shape
    check_dimension(dimension)
    if count <= dimension:
        raise GameError(
            f"steps must span the space: d={dimension} needs at least {dimension + 1} steps, one a row, not {count}"
        )
    enforce(step_checks(array))
    return array


def step_checks(steps: Steps) -> Iterator[Check]:
    yield from finite(steps=steps)
    values = peek(steps)
    yield Check(
        has_full_rank(values[1:] - values[:1]),
        lambda: f"steps must span the space, but {show(steps)} lie in a lower dimension; add or move a step",
    )


def has_full_rank(rows: EitherArray) -> EitherArray:
    """Whether the rows span their space, well clear of rounding, whatever the scale of each coordinate."""
    xp = namespace(rows)
    scales = xp.abs(rows).max(0)
    if rows.shape[1] == 1:
        return scales[0] > 0
    rows = rows / xp.where(scales == 0, 1, scales)[None]
    if rows.shape == (2, 2):
        # The singular values multiply to the determinant, and their squares add up to those of the entries.
        return abs(rows[0, 0] * rows[1, 1] - rows[0, 1] * rows[1, 0]) > 64 * epsilon() * (rows * rows).sum()
    singular_values = xp.linalg.svdvals(rows)
    return singular_values[-1] > 64 * epsilon() * singular_values[0]


def lattice_of(steps: Steps) -> Lattice:
    """The static lattice of checked steps."""
    count, dimension = steps.shape
    if count == dimension + 1:
        return simplex(dimension)
    values = known(steps)
    if values is None:
        raise GameError(
            f"more than d + 1 = {dimension + 1} steps must be concrete when the game is built, to find their lattice; "
            "build the game outside jit or vmap and pass it in"
        )
    return find_lattice(values)
