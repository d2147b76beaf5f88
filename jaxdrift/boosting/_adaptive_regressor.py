"""The adaptive regressor."""

import dataclasses
import functools

import jax
import numpy as np
import numpy.typing as npt
from jaxtyping import Float
from sklearn.base import RegressorMixin

from jaxdrift.boosting._adaptive import AdaptiveDrift
from jaxdrift.boosting._frames import Examples
from jaxdrift.boosting._run import Rules
from jaxdrift.boosting._table import PerSheep, Table, read, tabulate
from jaxdrift.boosting._tasks import Residuals, Scores, robust_deviation, weighted_median
from jaxdrift.boosting._training import Trial
from jaxdrift.games._continuous import Game
from jaxdrift.losses import Absolute, ClippedSquare
from jaxdrift.losses._base import LossLike

# These constants were chosen by trials on the data that scripts/benchmarks/real_data.py lists as seen.
_DELTA, _VARIANCE = 0.5, 1.0
_SUBSAMPLE = 0.6
# The scales that are tried: in standard deviations of the target; in robust ones; and in those where it grows.
_WIDE, _NARROW, _NARROW_GROWING = 4.0, 1.3, 0.7
# The narrow scale must gain this share of a typical residual. The wide one is the more efficient on clean data.
_WORTH_NARROWING = 0.05
# A loss that never gives up must gain this share over the narrow one, since outliers on one side shift it.
_WORTH_PERSISTING = 0.3
# Neither is tried unless this share of the examples miss by this many robust deviations.
_FEW_OUTLIERS, _FAR = 0.002, 2.0
# In robust deviations from the median, a target that the narrow scale cannot reach.
_BEYOND_REACH = 5.0


class AdaptiveDriftRegressor(RegressorMixin, AdaptiveDrift):
    """Boosted trees for real targets, weighted by a continuous game with a bounded loss, so that outliers do no harm.

    It chooses the scale of the loss and its rounds on held-out examples. The arguments are those of
    `AdaptiveDriftClassifier`, but for `class_weight`. `loss` is of (prediction − target)/`scale_`; the default is
    `ClippedSquare(1)`, and `Interval(1)` is the paper's other one.

    Attributes:
        scale_: The residual that is a position of 1 in the game. With the default loss, a narrow one grows as
            predictions leave the median.
        given_up_: The rows whose residuals are so large that they have lost their weight, with the largest first.
        noise_: Their share.
        clock_: For each round, the game's time, from 0 to 1.
        potential_: For each round, the examples' mean potential. It stays level while the clock runs.
    """

    def fit(
        self, X: Examples, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> "AdaptiveDriftRegressor":
        """Fit the trees. A row of weight 0 is as if it were not there."""
        given = self._read(X, y, sample_weight, y_numeric=True)
        data = self._training(given._replace(targets=given.targets.astype(float)), None)
        centre, deviation = robust_deviation(data.targets, data.sample_weights)
        targets = (data.targets - centre) / deviation
        table = _default_table() if self.loss is None else _table(self.loss)
        # A leaf is a weighted mean of residuals, so one that held only outliers would jump to them.
        trees = self._trees(learning_rate=0.05, min_sum_hessian_in_leaf=min(2.5, len(targets) / 100))

        def tried(rules: Rules) -> tuple[Rules, Trial]:
            def held_out_loss(scores: Scores, sample_weights: PerSheep) -> float:
                if rules.table is not table:
                    return float(np.average(abs(scores[:, 0] - targets), weights=sample_weights))
                moves = rules.task.place(scores)[0]
                means = table.mean_potentials(*table.locate(moves), sample_weights)
                return float(means[-1] - table.potentials[-1].min())

            return rules, data.trial(rules, held_out_loss, int(self.max_rounds))

        def gains(challenger: Trial, holder: Trial, share: float) -> bool:
            misses, theirs = (abs(each.scores[:, 0] - targets) for each in (challenger, holder))
            gain = np.average(theirs - misses, weights=holder.sample_weights)
            return bool(gain > share * weighted_median(misses, holder.sample_weights))

        wide = _WIDE * max(np.sqrt(np.average(targets**2, weights=data.sample_weights)), 1)
        task = Residuals(targets, _NARROW)
        if self.loss is None:
            # The wide scale reaches every target, so that a large one is learnt if a feature explains it.
            wide, task = max(wide, 2 * abs(targets).max()), Residuals(targets, _NARROW_GROWING, grows=True)
        rules, trial = tried(Rules(table, Residuals(targets, wide), trees, _SUBSAMPLE))
        if np.average(abs(trial.scores[:, 0] - targets) > _FAR, weights=trial.sample_weights) > _FEW_OUTLIERS:
            narrow = tried(Rules(table, task, trees, _SUBSAMPLE))
            if gains(narrow[1], trial, _WORTH_NARROWING):
                rules, trial = narrow
            # With outliers too, only a convex loss reaches such targets unharmed.
            if self.loss is None and abs(targets).max() > _BEYOND_REACH:
                sturdy = self._trees(learning_rate=0.05, min_sum_hessian_in_leaf=min(6, len(targets) / 50))
                convex = tried(Rules(_convex_table(), dataclasses.replace(task, steady=True), sturdy, _SUBSAMPLE))
                if gains(convex[1], trial, _WORTH_PERSISTING):
                    rules, trial = convex
        run = trial.run or data.run(rules).play(min(round(1.1 * trial.rounds), int(self.max_rounds)))

        moves = rules.task.place(run.scores)[0]
        is_lost = _has_lost_weight(table, run.clock[-1], moves)
        self.scale_, self.noise_ = rules.task.scale * deviation, float(np.average(is_lost, weights=data.sample_weights))
        self.given_up_, _ = data.rows_of(is_lost, -abs(moves))
        self._keep(run, "regression", deviation, [centre])
        return self

    def predict(self, X: Examples) -> Float[np.ndarray, " examples"]:
        """The predicted targets."""
        return self._scores(X)


def _table(loss: LossLike) -> Table:
    with jax.enable_x64(True):
        return tabulate(Game(loss=loss, delta=_DELTA, diffusion=_VARIANCE))


@functools.cache
def _default_table() -> Table:
    return _table(ClippedSquare(1))


@functools.cache
def _convex_table() -> Table:
    return _table(Absolute())


def _has_lost_weight(table: Table, clock: float, moves: PerSheep) -> np.ndarray:
    """Whether each sheep has less than a tenth of the weight that it had on its way out from the start."""
    sizes, middle = abs(table.weights_at(clock)), len(table.positions) // 2
    peaks = np.concatenate([np.maximum.accumulate(sizes[middle::-1])[:0:-1], np.maximum.accumulate(sizes[middle:])])
    return read(sizes - peaks / 10, *table.locate(moves)) < 0
