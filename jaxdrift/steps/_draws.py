"""The distributions of mean zero on a step set, among which the adversary picks when δ is small."""

import dataclasses
import itertools
import math

import numpy as np
import scipy.linalg
from jaxtyping import Float

from jaxdrift._numerics.checks import GameError, Status

MOST_SUBSETS = 500_000


def fair_draws(steps: Float[np.ndarray, "k d"], tolerance: float) -> Float[np.ndarray, "vertices k"]:
    """The vertices of those distributions. Each lies on at most d + 1 steps, and is the only one on them."""
    count, dimension = steps.shape
    if (total := math.comb(count, dimension + 1)) > MOST_SUBSETS:
        raise GameError(
            f"steps has {total:,} subsets of {dimension + 1} steps, over the limit of {MOST_SUBSETS:,} for finding the "
            "adversary's variances; use fewer steps",
            Status.TOO_LARGE,
        )
    subsets = np.array(list(itertools.combinations(range(count), dimension + 1)))
    affine = np.column_stack([np.ones(count), steps / abs(steps).max(0)])[subsets]
    independent = abs(np.linalg.det(affine)) > tolerance
    subsets, chances = subsets[independent], np.linalg.inv(affine[independent])[:, 0]
    fair = chances.min(1) > -tolerance
    draws = np.zeros((fair.sum(), count))
    np.put_along_axis(draws, subsets[fair], np.where(chances[fair] > tolerance, chances[fair], 0), 1)
    draws = draws[np.unique(np.packbits(draws > 0, axis=1), axis=0, return_index=True)[1]]
    return draws / draws.sum(1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Choices:
    """What all linear images of a step set share. Step j is `coordinates[j] @ basis`, for a basis that may be traced,
    and `moments` are the second moments in those coordinates that the adversary can have a use for."""

    coordinates: tuple[tuple[float, ...], ...]
    moments: tuple[tuple[float, ...], ...]


def find_choices(steps: Float[np.ndarray, "k d"], rounding: float) -> Choices:
    pivots = np.sort(scipy.linalg.qr(steps.T / abs(steps).max(0)[:, None], pivoting=True)[2][: steps.shape[1]])
    coordinates = steps.astype(float) @ np.linalg.inv(steps[pivots].astype(float))
    # Steps on a lattice have simple fractions here. Making them exact lets scaled copies share a compilation.
    fractions = np.round(coordinates * 840) / 840 + 0.0
    coordinates = fractions if abs(fractions - coordinates).max() <= 64 * rounding else coordinates
    moments = np.einsum("vk,ki,kj->vij", fair_draws(coordinates, 1e-9), coordinates, coordinates)
    rows = _extreme(np.unique(moments.reshape(len(moments), -1).round(14) + 0.0, axis=0))
    return Choices(*(tuple(map(tuple, array.tolist())) for array in (coordinates, rows)))


def _extreme(rows: Float[np.ndarray, "count entries"]) -> Float[np.ndarray, "fewer entries"]:
    """The rows that are no mixture of others. The largest of a linear function is at one of them."""
    from scipy.optimize import nnls  # It takes a while to import.

    points, kept = np.column_stack([np.ones(len(rows)), rows]), np.ones(len(rows), bool)
    for index in range(len(rows)):
        kept[index] = False
        kept[index] = not kept.any() or nnls(points[kept].T, points[index])[1] > 1e-9
    return rows[kept]
