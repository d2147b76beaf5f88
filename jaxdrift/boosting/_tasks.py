"""How a model's scores place the examples in a game, and how the game's weights go back to the scores."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxdrift.boosting._table import PerSheep, Table, read

Scores = Float[np.ndarray, "sheep outputs"]
# From a table, the clock, the sheep's cells and their places in them, and their weights, to gradients and Hessians.
Pull = Callable[[Table, float, tuple[np.ndarray, np.ndarray], PerSheep], tuple[Scores, Scores]]

# The rivals' scores are merged by a soft maximum of this sharpness.
_SHARPNESS = 2.0
_LARGE_TIE = 0.25


@dataclasses.dataclass(frozen=True)
class Margins:
    """A position is the true class's lead over its rivals, over `scale`. Two classes have one score."""

    labels: Int[np.ndarray, " sheep"]
    outputs: int
    scale: float

    def place(self, scores: Scores) -> tuple[PerSheep, Pull]:
        if self.outputs == 1:
            direction = (2.0 * self.labels - 1)[:, None]
            lead = (scores * direction)[:, 0]
        else:
            own = np.arange(len(scores)), self.labels
            rivals = _SHARPNESS * scores
            rivals[own] = -np.inf
            top = rivals.max(1, keepdims=True)
            odds = np.exp(rivals - top)
            whole = odds.sum(1, keepdims=True)
            lead = (scores[own] - (top + np.log(whole / (self.outputs - 1)))[:, 0] / _SHARPNESS) / 2
            direction = odds / -whole
            direction[own] = 1

        def pull(
            table: Table, clock: float, cells: tuple[np.ndarray, np.ndarray], sample_weights: PerSheep
        ) -> tuple[Scores, Scores]:
            gradients = (-read(table.weights_at(clock), *cells) * sample_weights)[:, None] * direction
            # A leaf then holds the weighted edge of its examples, which is between −1 and 1.
            return gradients, abs(gradients)

        return lead / self.scale, pull


@dataclasses.dataclass(frozen=True)
class Residuals:
    """A position is the prediction less the target, over `scale`. If it `grows`, the scale rises with the size of the
    prediction, as the errors of large targets do. With `steady` steps, a leaf moves by the mean weight of its sheep."""

    targets: PerSheep
    scale: float
    grows: bool = False
    steady: bool = False
    outputs = 1

    def place(self, scores: Scores) -> tuple[PerSheep, Pull]:
        scales = self.scale * np.sqrt(1 + scores[:, 0] ** 2) if self.grows else self.scale
        moves = (scores[:, 0] - self.targets) / scales

        def pull(
            table: Table, clock: float, cells: tuple[np.ndarray, np.ndarray], sample_weights: PerSheep
        ) -> tuple[Scores, Scores]:
            # Weight over residual, as in reweighted least squares, makes a leaf a weighted mean of residuals. A loss
            # whose least is off the start has a weight there too.
            weights, middle = table.weights_at(clock), len(table.positions) // 2
            here, cell = read(weights, *cells), table.positions[1] - table.positions[0]
            gradients = (-here * sample_weights * scales)[:, None]
            if self.steady:
                return gradients, sample_weights[:, None]
            secants = abs(here - weights[middle]) / np.maximum(abs(moves), 1e-9 * cell) + abs(weights[middle])
            return gradients, (secants * sample_weights)[:, None]

        return moves, pull


def normalised(gradients: Scores, hessians: Scores, total: float) -> tuple[Scores, Scores] | None:
    """Both, scaled so that a tree's least Hessian means a number of examples; None if all the weights have vanished."""
    if not (whole := hessians.sum()) > 1e-200:
        return None
    factor = total * min(hessians.shape[1], 2) / whole
    return gradients * factor, hessians * factor


def robust_deviation(values: PerSheep, weights: PerSheep) -> tuple[float, float]:
    """The median, and a standard deviation from the median distance to it."""
    centre, places = weighted_median(values, weights), np.unique(values, return_inverse=True)[1]
    shares = np.bincount(places, weights)[places] / weights.sum()
    # A large tie, as of the zeros among insurance claims, says nothing of how far the other values spread.
    counts = (shares < shares.max()) | (shares < _LARGE_TIE)
    distances, weights = abs(values - centre), weights * counts if counts.any() else weights
    # For a normal distribution the median and the mean distance are 0.6745 and 0.7979 deviations.
    deviation = weighted_median(distances, weights) / 0.6745 or np.average(distances, weights=weights) / 0.7979
    return centre, deviation or 1.0


def weighted_median(values: PerSheep, weights: PerSheep) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
