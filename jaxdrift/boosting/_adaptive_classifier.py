"""The adaptive classifier."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import jax
import numpy as np
import numpy.typing as npt
import pandas as pd
from jaxtyping import Float
from scipy.special import expit, ndtri, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxdrift.boosting._adaptive import AdaptiveDrift, EvalSet
from jaxdrift.boosting._calibration import Calibration, Evidence, calibrate, per_class
from jaxdrift.boosting._export import plain_model
from jaxdrift.boosting._frames import Examples
from jaxdrift.boosting._label_noise import estimate_noise, judge_labels
from jaxdrift.boosting._run import Rules
from jaxdrift.boosting._table import PerSheep, Table, tabulate
from jaxdrift.boosting._tasks import Margins, Scores
from jaxdrift.boosting._training import Labelled, Training
from jaxdrift.boosting._tree_params import TreeParams
from jaxdrift.games._coefficients import Schedule
from jaxdrift.games._continuous import Game
from jaxdrift.losses import ZeroOne
from jaxdrift.losses._base import LossLike
from jaxdrift.solvers._solve import value

MOST_CLASSES = 100

# These constants were chosen by trials on the data that scripts/benchmarks/real_data.py lists as seen.
_SCORE_PER_DEVIATION = 1.5
_BLUR = 3.0
_PILOT_ROUNDS = 150
# Noisy labels are slow to show the gain from more rounds.
_LEAST_ROUNDS, _LEAST_IF_TRUSTED = 300, 50
# Caution costs accuracy on clean data. It rises from 0 to 1 between these shares of wrong labels.
_CAUTIOUS_BETWEEN = (0.03, 0.06)


class AdaptiveDriftClassifier(ClassifierMixin, AdaptiveDrift):
    """Boosted trees for 2 to 100 classes, weighted by a continuous game whose clock follows the data.

    It estimates how labels go wrong, solves the game that allows for that many mistakes, and chooses its rounds on
    held-out examples. `X` may be a data frame with categories, a sparse matrix, and have missing values.

    Args:
        random_state: A seed, for the same model on every fit.
        n_jobs: LightGBM's threads. None and −1 use every core that the caller allows.
        loss: A loss of the margin, in one dimension. The default is a blurred zero-one loss.
        max_rounds: The most rounds that it may choose.
        tree_params: LightGBM's parameters for the trees, such as `{"num_leaves": 63}`.
        class_weight: A weight for each class, or "balanced", as in scikit-learn.

    Attributes:
        noise_: The estimated share of wrong training labels. It counts the rows in `given_up_`, even where they may
            only be hard.
        noise_matrix_: Entry (i, j) is the estimated chance that true class i is labelled j, as far as the data
            shows a floor of such mistakes. Predictions are corrected for it.
        label_quality_: For each training row, a score from 0 to 1 that is low where its label is likely wrong. It is
            NaN for a row of weight 0.
        unclear_pairs_: The pairs of classes whose mixing may be overlap or noise. `fit` warns if there are any.
        suspects_: A frame of the rows in `given_up_`, with the `given` label, the `likely` one and its `probability`.
        given_up_: The rows whose labels look wrong, from the lowest quality up.
        clock_: For each round, the game's time, from 0 to 1.
        potential_: For each round, the examples' mean potential. It stays level while the clock runs.
    """

    # For models that were pickled before this existed.
    class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None

    def __init__(
        self,
        *,
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        loss: LossLike | None = None,
        max_rounds: int = 2000,
        tree_params: TreeParams | None = None,
        class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None,
    ):
        super().__init__(
            random_state=random_state, n_jobs=n_jobs, loss=loss, max_rounds=max_rounds, tree_params=tree_params
        )
        self.class_weight = class_weight

    def fit(
        self, X: Examples, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None = None, eval_set: EvalSet | None = None
    ) -> "AdaptiveDriftClassifier":
        """Fit the trees. A row of weight 0 is as if it were not there.

        `eval_set` is a pair `(X, y)` with trusted labels. No tree learns from it. It chooses the rounds, and tells
        noise from overlap.
        """
        examples = self._read(X, y, sample_weight)
        data, class_weights = self._by_class(examples, self._read_trusted(eval_set))
        task = Margins(data.targets, 1 if len(self.classes_) == 2 else len(self.classes_), _SCORE_PER_DEVIATION)
        trees, most = self._trees(learning_rate=0.2 if data.are_many else 0.1), int(self.max_rounds)
        # The noise is that of the labels as they come, whatever each class is worth.
        plain_weights = data.sample_weights / np.where(data.is_trusted, 1, class_weights[data.targets])

        def evidence(scores: Scores, held_out: PerSheep = plain_weights, whole: PerSheep = plain_weights) -> Evidence:
            return Evidence(per_class(scores), data.targets, whole, data.is_trusted).reweighted(held_out, whole)

        mixes = "extra_trees" not in trees
        pilot = data.run(Rules(_default_table(0.3, 1), task, trees, subsample=0.5, caution=1, mixes_splits=mixes))
        unseen = evidence(pilot.play(min(_PILOT_ROUNDS, most)).unseen_scores)
        calibration, unclear = estimate_noise(unseen)
        noise, given = calibration.noise, unseen.where(~unseen.is_trusted)
        shares = np.average(calibration.probabilities(given.scores), 0, given.sample_weights)
        self.noise_, self.noise_matrix_ = float(shares @ (1 - noise.diagonal())), noise
        caution = 1.0 if unclear else float(np.interp(self.noise_, _CAUTIOUS_BETWEEN, (0, 1)))
        table = self._table(given, caution)
        rules = Rules(table, task, trees, subsample=0.5 - 0.15 * caution, caution=caution, mixes_splits=mixes)

        def held_out_loss(scores: Scores, sample_weights: PerSheep) -> float:
            held_out = evidence(scores, sample_weights).sample()
            judged = held_out if eval_set is None else held_out.where(held_out.is_trusted)
            return float(calibrate(held_out, noise).losses(judged).mean())

        least = _LEAST_ROUNDS if eval_set is None else _LEAST_IF_TRUSTED
        trial = data.trial(rules, held_out_loss, most, min(least, most))
        run = trial.run or data.run(rules).play(trial.rounds)

        if self.noise_:
            final = calibrate(evidence(trial.scores, trial.sample_weights), noise)
            final = final._replace(offsets=final.offsets + np.log(class_weights))
        else:
            final = calibrate(evidence(trial.scores, trial.sample_weights * ~data.is_trusted, data.sample_weights))
        self._report(data, evidence(run.unseen_scores) if caution == 1 else unseen, unclear, len(examples.targets))
        self._keep(run, *_as_plain_model(final))
        return self

    def _table(self, unseen: Evidence, caution: float) -> Table:
        """The game allows for a share of mistakes: the noise at a caution of 0, and the held-out error at 1."""
        error = np.average(unseen.scores.argmax(1) != unseen.labels, weights=unseen.sample_weights)
        allowed = float(np.clip(self.noise_ + caution * (error - self.noise_) + 0.02, 0, 0.4))
        return _default_table(allowed, 1.5 - caution / 2) if self.loss is None else _table_for(self.loss, allowed)

    def _by_class(self, given: Labelled, trusted: Labelled | None) -> tuple[Training, Float[np.ndarray, " classes"]]:
        """The examples, with their classes' places for targets and their classes' weights; and those weights."""
        check_classification_targets(given.targets)
        has_weight = given.sample_weights > 0
        classes, weights = np.unique(given.targets[has_weight]), given.sample_weights[has_weight]
        labels = np.searchsorted(classes, given.targets).clip(0, len(classes) - 1)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            worth = weights.sum() / len(classes) / np.bincount(labels[has_weight], weights)
        elif isinstance(self.class_weight, Mapping | None):
            worth = compute_class_weight(self.class_weight, classes=classes, y=classes)
        else:
            raise ValueError(f"class_weight must be a dict, 'balanced' or None, not {self.class_weight!r}")
        if not (np.isfinite(worth) & (worth >= 0)).all():
            raise ValueError(f"class_weight must be finite, and not negative, but is {self.class_weight}")
        self.classes_ = classes[worth > 0]
        if not 2 <= (count := len(self.classes_)) <= MOST_CLASSES:
            raise ValueError(f"y must have 2 to {MOST_CLASSES} classes with a weight, but has {count} class(es)")
        given = Labelled(given.X, np.searchsorted(self.classes_, given.targets), given.sample_weights * worth[labels])
        if trusted is not None:
            if ((places := pd.Index(self.classes_, object).get_indexer(trusted.targets.astype(object))) < 0).any():
                label = trusted.targets.tolist()[places.argmin()]
                raise ValueError(f"eval_set has the label {label!r}, which y does not, or only with a weight of 0")
            trusted = trusted._replace(targets=places)
        return self._training(given, trusted), worth[worth > 0]

    def _report(self, data: Training, unseen: Evidence, unclear: list[tuple[int, int]], rows: int) -> None:
        verdict = judge_labels(unseen, self.noise_matrix_)
        self.label_quality_ = np.full(rows, np.nan)
        self.label_quality_[data.rows] = verdict.quality[data.sheep]
        self.given_up_, sheep = data.rows_of(verdict.is_suspect, verdict.quality)
        listed = np.average(verdict.is_suspect, weights=unseen.sample_weights * ~unseen.is_trusted)
        self.noise_, chances = max(self.noise_, float(listed)), verdict.chances[sheep]
        columns = {"given": self.classes_[data.targets[sheep]], "likely": self.classes_[chances.argmax(1)]}
        self.suspects_ = pd.DataFrame(columns | {"probability": chances.max(1)}, pd.Index(self.given_up_, name="row"))
        self.unclear_pairs_ = [tuple(self.classes_[list(pair)].tolist()) for pair in unclear]
        if unclear:
            warnings.warn(
                "the data cannot tell whether some classes overlap or have wrong labels (see unclear_pairs_), so "
                "noise_matrix_ may be too low; trusted labels decide, as fit(..., eval_set=(X, y))",
                stacklevel=3,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 kept the correction for noise beside the trees.
        if (correction := state.pop("_true_class", None)) is not None:
            state["_model"] = plain_model(state["_model"], *_as_plain_model(correction))
        super().__setstate__(state)

    def decision_function(self, X: Examples) -> Float[np.ndarray, "examples *classes"]:
        """The log-odds of the second of two true classes, or a score for each of more."""
        return self._scores(X)

    def predict_proba(self, X: Examples) -> Float[np.ndarray, "examples classes"]:
        """The probability of each true class. Without `class_weight`, that times `noise_matrix_` is the probability of
        each label as it would be given."""
        scores = self._scores(X)
        return softmax(scores, 1) if scores.ndim > 1 else expit(np.column_stack([-scores, scores]))

    predict_true_proba = predict_proba

    def predict(self, X: Examples) -> np.ndarray:
        """The likeliest true class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _as_plain_model(calibration: Calibration) -> tuple[str, float, np.ndarray]:
    """LightGBM's objective, and the factor and offsets of its scores."""
    factor, offsets, _ = calibration
    if len(offsets) == 2:
        return "binary sigmoid:1", factor, np.diff(offsets)
    return f"multiclass num_class:{len(offsets)}", factor, offsets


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
