"""The scikit-learn estimator."""

import collections
import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from jaxdrift.boosting._frames import Examples
from jaxdrift.boosting._learners import estimator_learner, stump_learner
from jaxdrift.boosting._rounds import Run, TrainingSet, boost
from jaxdrift.boosting._settings import Settings, candidates, choose
from jaxdrift.boosting._shepherds import Shepherd
from jaxdrift.losses._base import LossLike


class DriftingBoostClassifier(ClassifierMixin, BaseEstimator):
    """A majority vote of weak learners, trained with the weights of a solved drifting game.

    Examples are sheep, and their margins over √T are positions. The default loss gives up on examples that are far on
    the wrong side, so flipped labels do little harm. Settings left at None are chosen on held-out examples.

    Args:
        estimator: The weak learner: any classifier whose `fit` takes `sample_weight`. The default is a fast stump.
        loss: Any loss in one dimension, of the scaled margin. With more than two classes it applies to the margin over
            each rival. The default is the zero-one loss, or the plurality loss, moved by `margin` and blurred by
            `variance`.
        delta: The drift δ; the game expects an edge of δ/√T. With the default loss it makes the value 0.25.
        rounds: The number of rounds T, which is the most weak learners there can be.
        margin: Where the default loss falls.
        variance: How much the default loss is blurred.
        subsample: The share of the examples, drawn afresh, that each weak learner sees.
        random_state: Seeds the draws, the hold-out split and the weak learners.

    Attributes:
        classes_: The labels.
        estimators_: The weak learners. They predict indices into `classes_`.
        settings_: The `rounds`, `delta`, `margin`, `variance` and `subsample` that were used.
        edges_: For each round played, Σ w·z / Σ‖w‖ on all the training examples.
        required_edge_: δ/√T, the least edge that meets constraint (1).
        constraint_held_: For each round played, whether (1) held.
        training_loss_: The average loss of the training examples' final margins.
        value_: The game's value.
        bound_: The bound (3) on `training_loss_`, which is `value_`; or None, unless (1) held to the end and the
            weights were those of the exact T-round potential.
        stop_reason_: "rounds", "weights vanished" or "no edge".
    """

    def __init__(
        self,
        estimator: BaseEstimator | None = None,
        *,
        loss: LossLike | None = None,
        delta: float | None = None,
        rounds: int | None = None,
        margin: float | None = None,
        variance: float | None = None,
        subsample: float | None = None,
        random_state: int | np.random.RandomState | None = None,
    ):
        self.estimator = estimator
        self.loss = loss
        self.delta = delta
        self.rounds = rounds
        self.margin = margin
        self.variance = variance
        self.subsample = subsample
        self.random_state = random_state

    def fit(
        self, X: Examples, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None
    ) -> "DriftingBoostClassifier":
        """Choose the settings that were left open, and play the game on all the examples."""
        X, y = validate_data(self, X, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]}; boosting needs at least 2")
        if self.estimator is not None and not has_fit_parameter(self.estimator, "sample_weight"):
            raise ValueError(f"estimator must take sample_weight in its fit, and {self.estimator!r} does not")
        weights = _as_weights(sample_weight, labels)
        X, labels, weights = X[weights > 0], labels[weights > 0], weights[weights > 0]
        cheap = self.estimator is None
        learner = stump_learner(X, labels) if cheap else estimator_learner(self.estimator, X)
        training = TrainingSet(X, labels, weights, len(classes), learner)
        given = Settings(self.rounds, self.delta, self.margin, self.variance, self.subsample)
        random = check_random_state(self.random_state)
        options = candidates(given, self.loss, len(classes), cheap=cheap)
        settings, make_shepherd = choose(options, training, random, cheap=cheap)
        run = boost(shepherd := make_shepherd(), training, settings.subsample, random)

        self.classes_, self.estimators_, self.settings_ = classes, run.learners, settings._asdict()
        self._commonest = int(np.bincount(labels, training.weights).argmax())
        self._report(run, shepherd, training.weights)
        return self

    def _report(self, run: Run, shepherd: Shepherd, weights: Float[np.ndarray, " examples"]) -> None:
        self.edges_, self.required_edge_ = np.array(run.edges), shepherd.delta / math.sqrt(shepherd.rounds)
        self.constraint_held_ = self.edges_ >= self.required_edge_
        self.training_loss_ = float(np.average(shepherd.losses(run.margins), weights=weights))
        self.value_, self.stop_reason_ = shepherd.value, run.stopped
        # Once the weights vanish the potential is level, but (3) bounds the loss only if that has levelled off too.
        decided = run.stopped == "weights vanished" and self.training_loss_ <= self.value_
        finished = run.stopped == "rounds" or decided
        self.bound_ = self.value_ if shepherd.is_exact and finished and self.constraint_held_.all() else None

    def _staged_votes(self, X: Examples) -> Iterator[Float[np.ndarray, "examples classes"]]:
        """Each class's share of the votes, before any round and after each."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        votes = np.zeros((len(X), len(self.classes_)))
        yield votes + (np.arange(len(self.classes_)) == self._commonest)
        for count, learner in enumerate(self.estimators_, 1):
            votes[np.arange(len(X)), np.asarray(learner.predict(X), int)] += 1
            yield votes / count

    def decision_function(self, X: Examples) -> np.ndarray:
        """Each class's share of the votes; for two classes, the second's share less the first's."""
        return _decision(collections.deque(self._staged_votes(X), maxlen=1).pop())

    def predict(self, X: Examples) -> np.ndarray:
        """The class with the most votes."""
        winners = _winners(self.decision_function(X))
        return self.classes_[winners]

    def staged_decision_function(self, X: Examples) -> Iterator[np.ndarray]:
        """`decision_function` after each round."""
        stages = self._staged_votes(X)
        next(stages)
        return map(_decision, stages)

    def staged_predict(self, X: Examples) -> Iterator[np.ndarray]:
        """`predict` after each round."""
        return (self.classes_[_winners(decision)] for decision in self.staged_decision_function(X))


def _decision(votes: Float[np.ndarray, "examples classes"]) -> np.ndarray:
    return votes[:, 1] - votes[:, 0] if votes.shape[1] == 2 else votes


def _winners(decision: np.ndarray) -> Int[np.ndarray, " examples"]:
    return (decision > 0).astype(int) if decision.ndim == 1 else decision.argmax(1)


def _as_weights(sample_weight: npt.ArrayLike | None, labels: np.ndarray) -> Float[np.ndarray, " examples"]:
    if sample_weight is None:
        return np.ones(len(labels))
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    check_consistent_length(weights, labels)
    if weights.ndim != 1 or (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must have one weight for each example, with none negative and not all zero")
    return weights / weights.max()
