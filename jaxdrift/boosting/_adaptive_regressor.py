"""The adaptive regressor."""

import functools

import jax
import numpy as np
import numpy.typing as npt
from jaxtyping import Float
from sklearn.base import RegressorMixin

from jaxdrift._games.continuous import Game
from jaxdrift.boosting._adaptive import AdaptiveDrift, Trial
from jaxdrift.boosting._frames import Examples
from jaxdrift.boosting._run import Rules
from jaxdrift.boosting._table import PerSheep, Table, read, tabulate
from jaxdrift.boosting._tasks import Residuals, Scores, robust_deviation, weighted_median
from jaxdrift.losses import ClippedSquare
from jaxdrift.losses._base import LossLike

# These constants were chosen by trials on the data that scripts/benchmarks/real_data.py lists as seen.
_DELTA, _VARIANCE = 0.5, 1.0
_SUBSAMPLE = 0.6
# The scales that are tried: in standard deviations of the target, and in robust ones.
_WIDE, _NARROW = 4.0, 1.3
# The narrow scale must gain this share of a typical residual. The wide one is the more efficient on clean data.
_WORTH_NARROWING = 0.05
# It is not tried unless it would give up on this share of the examples.
_FEW_OUTLIERS = 0.002


class AdaptiveDriftRegressor(RegressorMixin, AdaptiveDrift):
    """Boosted trees for real targets, weighted by a continuous game with a bounded loss, so that outliers do no harm.

    It chooses the scale of the loss and its rounds on held-out examples. The arguments are those of
    `AdaptiveDriftClassifier`. `loss` is of (prediction − target)/`scale_`; the default is `ClippedSquare(1)`, and
    `Interval(1)` is the paper's other one.

    Attributes:
        scale_: The residual that is a position of 1 in the game.
        given_up_: The rows whose residuals are so large that they have lost their weight, with the largest first.
        noise_: Their share.
        clock_: For each round, the game's time, from 0 to 1.
        potential_: For each round, the examples' mean potential. It stays level while the clock runs.
    """

    def fit(
        self, X: Examples, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> "AdaptiveDriftRegressor":
        """Fit the trees. A row of weight 0 is as if it were not there."""
        X, y, weights = self._read(X, y, sample_weight, y_numeric=True)
        data = self._training(X, y.astype(float), weights)
        centre, deviation = robust_deviation(data.targets, data.sample_weights)
        targets = (data.targets - centre) / deviation
        table = _default_table() if self.loss is None else _table(self.loss)
        # A leaf is a weighted mean of residuals, so one that held only outliers would jump to them.
        trees = self._trees(learning_rate=0.05, min_sum_hessian_in_leaf=min(2.5, len(targets) / 100))

        def tried(scale: float) -> tuple[Rules, Trial]:
            rules = Rules(table, Residuals(targets, scale), trees, _SUBSAMPLE)

            def held_out_loss(scores: Scores, sample_weights: PerSheep) -> float:
                means = table.mean_potentials(*table.locate(rules.task.place(scores)[0]), sample_weights)
                return float(means[-1] - table.potentials[-1].min())

            return rules, data.trial(rules, held_out_loss, int(self.max_rounds))

        spread = np.sqrt(np.average(targets**2, weights=data.sample_weights))
        rules, trial = tried(_WIDE * max(spread, 1))
        wide_misses = abs(trial.scores[:, 0] - targets)
        if np.average(wide_misses > 1.5 * _NARROW, weights=trial.sample_weights) > _FEW_OUTLIERS:
            narrow = tried(_NARROW)
            misses = abs(narrow[1].scores[:, 0] - targets)
            gain = np.average(wide_misses - misses, weights=trial.sample_weights)
            if gain > _WORTH_NARROWING * weighted_median(misses, trial.sample_weights):
                rules, trial = narrow
        run = trial.run or data.run(rules).play(min(round(1.1 * trial.rounds), int(self.max_rounds)))

        moves = rules.task.place(run.scores)[0]
        is_lost = _has_lost_weight(table, run.clock[-1], moves)
        self.scale_, self.noise_ = rules.task.scale * deviation, float(np.average(is_lost, weights=data.sample_weights))
        order = np.argsort(-abs(moves), kind="stable")
        self._keep(run, data.rows[order[is_lost[order]]], "regression", deviation, centre)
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


def _has_lost_weight(table: Table, clock: float, moves: PerSheep) -> np.ndarray:
    """Whether each sheep has less than a tenth of the weight that it had on its way out from the start."""
    sizes, middle = abs(table.weights_at(clock)), len(table.positions) // 2
    peaks = np.concatenate([np.maximum.accumulate(sizes[middle::-1])[:0:-1], np.maximum.accumulate(sizes[middle:])])
    return read(sizes - peaks / 10, *table.locate(moves)) < 0
