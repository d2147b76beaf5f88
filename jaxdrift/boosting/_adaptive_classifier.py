"""The adaptive classifier."""

import jax
import numpy as np
import numpy.typing as npt
from jaxtyping import Float
from scipy.special import expit, ndtri, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from jaxdrift._games.continuous import Game
from jaxdrift._games.schedule import Schedule
from jaxdrift._solving.driver import value
from jaxdrift.boosting._adaptive import AdaptiveDrift
from jaxdrift.boosting._frames import Examples
from jaxdrift.boosting._label_noise import Leads, label_noise, temperature
from jaxdrift.boosting._run import Rules
from jaxdrift.boosting._table import Table, tabulate
from jaxdrift.boosting._tasks import Margins
from jaxdrift.losses import ZeroOne
from jaxdrift.losses._base import LossLike

MOST_CLASSES = 100

# These constants were chosen by trials on the data that scripts/benchmarks/real_data.py lists as seen.
_SCORE_PER_DEVIATION = 1.5
_BLUR = 3.0
_PILOT_ROUNDS = 150
_LEAST_ROUNDS = 300
# Caution costs accuracy on clean data. It rises from 0 to 1 between these shares of wrong labels.
_CAUTIOUS_BETWEEN = (0.03, 0.06)


class AdaptiveDriftClassifier(ClassifierMixin, AdaptiveDrift):
    """Boosted trees for 2 to 100 classes, weighted by a continuous game whose clock follows the data.

    It estimates the share of wrong labels, solves the game that allows for that many mistakes, and chooses its rounds
    on held-out examples. `X` may be a data frame with categories, a sparse matrix, and have missing values.

    Args:
        random_state: A seed, for the same model on every fit.
        n_jobs: LightGBM's threads. None and −1 use every core.
        loss: A loss of the margin, in one dimension. The default is a blurred zero-one loss.
        max_rounds: The most rounds that it may choose.
        tree_params: LightGBM's parameters for the trees, such as `{"num_leaves": 63}`.

    Attributes:
        noise_: The estimated share of wrong training labels.
        given_up_: The rows whose labels are more likely wrong than right, with the likeliest first.
        clock_: For each round, the game's time, from 0 to 1.
        potential_: For each round, the examples' mean potential. It stays level while the clock runs.
    """

    def fit(
        self, X: Examples, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> "AdaptiveDriftClassifier":
        """Fit the trees. A row of weight 0 is as if it were not there."""
        X, y, weights = self._read(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_ = np.unique(y[weights > 0])
        if not 2 <= (classes := len(self.classes_)) <= MOST_CLASSES:
            raise ValueError(f"y must have 2 to {MOST_CLASSES} classes with a weight, but has {classes} class(es)")
        data = self._training(X, np.searchsorted(self.classes_, y), weights)
        task = Margins(data.targets, 1 if classes == 2 else classes, _SCORE_PER_DEVIATION)
        trees, most = self._trees(learning_rate=0.1), int(self.max_rounds)
        mixes_splits = not {"extra_trees", "extra_tree"} & trees.keys()

        def leads(scores: np.ndarray, sample_weights: np.ndarray = data.sample_weights) -> Leads:
            return Leads.of(scores, data.targets, sample_weights)

        pilot = data.run(Rules(_default_table(0.3, 1), task, trees, 0.5, 1, mixes_splits))
        pilot.play(min(_PILOT_ROUNDS, most))
        self.noise_, error = label_noise(seen := leads(pilot.unseen_scores))[1], seen.error
        caution = float(np.interp(self.noise_, _CAUTIOUS_BETWEEN, (0, 1)))
        # The mean potential cannot fall below the share of mistakes. With caution, that is the share on unseen data.
        allowed = float(np.clip(self.noise_ + caution * (error - self.noise_) + 0.02, 0, 0.4))
        table = _default_table(allowed, 1.5 - caution / 2) if self.loss is None else _table_for(self.loss, allowed)
        rules = Rules(table, task, trees, 0.5 - 0.15 * caution, caution, mixes_splits)
        trial = data.trial(rules, lambda *held_out: temperature(leads(*held_out))[1], most, min(_LEAST_ROUNDS, most))
        run = trial.run or data.run(rules).play(trial.rounds)

        unseen = leads(run.unseen_scores if caution == 1 else pilot.unseen_scores)
        right, replaced = unseen.explanations(*label_noise(unseen, self.noise_))
        order = np.argsort(right / (right + replaced), kind="stable")
        objective = "binary sigmoid:1" if classes == 2 else f"multiclass num_class:{classes}"
        factor, _ = temperature(leads(trial.scores, trial.sample_weights))
        self._keep(run, data.rows[order[(replaced > right)[order]]], objective, factor)
        return self

    def decision_function(self, X: Examples) -> Float[np.ndarray, "examples *classes"]:
        """The log-odds of the second of two classes, or a score for each of more."""
        return self._scores(X)

    def predict_proba(self, X: Examples) -> Float[np.ndarray, "examples classes"]:
        """The probability of each class, calibrated on held-out training labels."""
        scores = self._scores(X)
        return softmax(scores, 1) if scores.ndim > 1 else expit(np.column_stack([-scores, scores]))

    def predict(self, X: Examples) -> np.ndarray:
        """The likeliest class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _default_table(allowed: float, margin: float) -> Table:
    """The zero-one game whose value is `allowed`. It runs on with no drift after the clock stops, which blurs the loss,
    as in RobustBoost."""
    last_time, drift = 1 / (1 + _BLUR), margin - ndtri(allowed) * (1 + _BLUR) ** 0.5
    with jax.enable_x64(True):
        game = Game(loss=ZeroOne(margin), delta=Schedule([last_time], [drift / last_time, 0]), diffusion=1 + _BLUR)
    return tabulate(game, last_time)


def _table_for(loss: LossLike, allowed: float) -> Table:
    """The game whose drift takes the value as far towards its least as `allowed` is from chance."""
    deltas = np.linspace(0, 4, 17)
    with jax.enable_x64(True):
        values = np.array([value(Game(loss=loss, delta=delta)) for delta in deltas])
        if not values[-1] < values[0] - 1e-9 * abs(values).max():
            raise ValueError(f"loss must fall as the margin grows, but no drift lowers the value of {loss!r}")
        wanted = values[-1] + 2 * allowed * (values[0] - values[-1])
        return tabulate(Game(loss=loss, delta=np.interp(-wanted, -values, deltas)))
