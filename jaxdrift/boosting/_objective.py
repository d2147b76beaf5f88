"""A game as a custom objective for LightGBM and XGBoost."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxdrift._numerics.checks import as_size
from jaxdrift.boosting._table import PerSheep, Table, advance, tabulate
from jaxdrift.boosting._tasks import Margins, Residuals, Scores, normalised, robust_deviation
from jaxdrift.games._common import AbstractGame

_TASKS = ("auto", "classification", "regression")


def objective(
    game: AbstractGame, *, task: str = "auto", scale: float | None = None, clock: float | None = None
) -> "_Objective":
    """An objective for `lightgbm.train` and `xgboost.train`, and their scikit-learn classes, from a game in d = 1.

    The gradients are the game's weights. The model's predictions are then raw scores: take their sign, or the largest.

    Args:
        game: A `Game` or a `DiscreteGame`. It is solved once, now.
        task: In `"classification"` a sheep moves by its margin, and in `"regression"` by prediction − target. `"auto"`
            takes labels of 0 and 1, or ±1, or a score for each class, as classes.
        scale: The score that moves a sheep by 1. The default is 1 for classes, and a robust deviation of real targets.
        clock: A time from 0 to 1 whose weights to use throughout. By default each round takes the latest time at which
            the mean potential is within the game's value.
    """
    if task not in _TASKS:
        raise ValueError(f"task must be one of {_TASKS}, not {task!r}")
    if clock is not None and as_size(clock, "clock", zero=True) > 1:
        raise ValueError(f"clock must be in [0, 1], not {clock}")
    return _Objective(tabulate(game), task, None if scale is None else as_size(scale, "scale"), clock)


@dataclasses.dataclass(frozen=True, eq=False)
class _Objective:
    """It keeps no state, so one serves any number of models."""

    table: Table
    task: str
    scale: float | None
    clock: float | None
    __name__ = "jaxdrift"

    def __call__(
        self, first: Any, second: Any, sample_weight: npt.ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        # `train` passes the scores and the data; the scikit-learn classes pass the labels, the scores and the weights.
        is_native = hasattr(second, "get_label")
        scores, labels, weights = (
            (first, second.get_label(), second.get_weight()) if is_native else (second, first, sample_weight)
        )
        labels = np.asarray(labels, float).ravel()
        sample_weights = (
            np.asarray(weights, float) if weights is not None and np.size(weights) else np.ones(len(labels))
        )
        columns = np.asarray(scores, float).reshape(len(labels), -1)
        moves, pull = self._task_for(labels, columns, sample_weights).place(columns)
        cells, clock = self.table.locate(moves), self.clock
        if clock is None:
            clock, _ = advance(0.0, self.table.mean_potentials(*cells, sample_weights), self.table.value)
        gradients, hessians = pull(self.table, clock, cells, sample_weights)
        pulls = normalised(gradients, hessians, sample_weights.sum())
        is_beyond = abs(moves) >= self.table.positions[-1] - self.table.start
        if not np.ptp(columns, 0).any() and (pulls is None or is_beyond.all()):
            raise ValueError(
                "the examples are too far from the game's start to have weights; begin the model at the median target "
                "(init_score or base_score), or pass a larger scale"
            )
        # Later on, weights that have all vanished mean that every example is won or given up.
        gradients, hessians = pulls or (np.zeros_like(columns), np.ones_like(columns))
        return gradients.reshape(np.shape(scores)), hessians.reshape(np.shape(scores))

    def _task_for(self, labels: PerSheep, scores: Scores, sample_weights: PerSheep) -> Margins | Residuals:
        outputs = scores.shape[1]
        is_binary = bool(np.isin(labels, (0, 1)).all() or np.isin(labels, (-1, 1)).all())
        if self.task == "regression" or (self.task == "auto" and outputs == 1 and not is_binary):
            if outputs > 1:
                raise ValueError(f"regression takes one score for each example, not {outputs}")
            return Residuals(labels, self.scale or robust_deviation(labels, sample_weights)[1])
        if not (is_binary if outputs == 1 else np.isin(labels, np.arange(outputs)).all()):
            raise ValueError("labels must be 0 and 1, or 0 to num_class − 1 with num_class set")
        return Margins(np.maximum(labels, 0).astype(int), outputs, self.scale or 1.0)
