"""What the adaptive classifier and regressor share: their input, their trials on held-out examples, and their model."""

import copy
import dataclasses
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from jaxtyping import Bool, Int
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxdrift._validation.arrays import as_count
from jaxdrift._validation.extras import require_extra
from jaxdrift.boosting._export import plain_model
from jaxdrift.boosting._frames import Examples, encoded, find_categories
from jaxdrift.boosting._run import Rules, Run
from jaxdrift.boosting._table import PerSheep
from jaxdrift.boosting._tasks import Scores
from jaxdrift.losses._base import LossLike

if TYPE_CHECKING:
    import lightgbm

_INPUT: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
_FOLDS = 5
# Trials run on as many of the folds as it takes to hold out this many examples.
_ENOUGH_HELD_OUT = 1500
# From this many examples on, a twentieth is enough to hold out, and too little to be worth a second fit.
_MANY, _FOLDS_OF_MANY = 50_000, 20
# With up to this many examples, the least size of a leaf binds, and so a whole weight must count as that many rows.
_FEW = 200
# Below this many entries, threads cost more than they save.
_WORTH_THREADS = 200_000
_ROUNDS_BETWEEN_LOOKS = 10


@dataclasses.dataclass(frozen=True)
class Training:
    """The examples that have a weight. `rows` are their places in the user's data. The weights have a mean of 1."""

    dataset: "lightgbm.Dataset"
    rows: Int[np.ndarray, " sheep"]
    targets: np.ndarray
    sample_weights: PerSheep
    held_out: list[Bool[np.ndarray, " sheep"]]
    seed: int

    def run(self, rules: Rules) -> Run:
        return Run(rules, self.dataset, self.sample_weights, self.seed)

    def trial(
        self, rules: Rules, held_out_loss: Callable[[Scores, PerSheep], float], most: int, least: int = 0
    ) -> "Trial":
        """Play on the folds, until the `held_out_loss` of held-out scores has long seen no gain."""
        runs = [
            Run(rules, self.dataset, self.sample_weights * ~out, self.seed + k) for k, out in enumerate(self.held_out)
        ]
        sample_weights = self.sample_weights * np.any(self.held_out, 0)
        best, played, last_gain, mark = Trial(0, np.inf, runs[0].scores, sample_weights), 0, 0, np.inf
        while played < most and played < last_gain + 60 + last_gain // 10 + (least if played < least else 0):
            played += (rounds := min(_ROUNDS_BETWEEN_LOOKS if played >= least else least, most - played))
            scores: Any = sum(
                run.play(rounds).scores * out[:, None] for run, out in zip(runs, self.held_out, strict=True)
            )
            if (loss := held_out_loss(scores, sample_weights)) < best.loss or not best.rounds:
                best = Trial(played, loss, scores, sample_weights)
            if loss < mark - 0.002 * abs(loss):
                last_gain, mark = played, loss
        return Trial(played, loss, scores, sample_weights, runs[0]) if len(self.rows) >= _MANY else best


@dataclasses.dataclass(frozen=True)
class Trial:
    """The best number of rounds, and the held-out examples' loss, scores and weights then. Its `run`, if it has one,
    saw nearly all the examples, and serves as the model."""

    rounds: int
    loss: float
    scores: Scores
    sample_weights: PerSheep
    run: Run | None = None


class AdaptiveDrift(BaseEstimator):
    def __init__(
        self,
        *,
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        loss: LossLike | None = None,
        max_rounds: int = 2000,
        tree_params: dict[str, Any] | None = None,
    ):
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.loss = loss
        self.max_rounds = max_rounds
        self.tree_params = tree_params

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def to_lightgbm(self) -> "lightgbm.Booster":
        """A plain `lightgbm.Booster` with the same predictions, which are probabilities for a classifier.

        Its `save_model` writes a file that needs no jaxdrift. Give it columns of text as the type `category`.
        """
        check_is_fitted(self)
        return copy.deepcopy(self._model)

    def _read(
        self, X: Examples, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None, **target: bool
    ) -> tuple[Any, np.ndarray, PerSheep]:
        require_extra("boosting", "lightgbm")
        as_count(self.max_rounds, "max_rounds")
        self._categories = find_categories(X)
        X, targets = validate_data(self, encoded(X, self._categories), y, **_INPUT, **target)
        weights = (
            np.ones(len(targets))
            if sample_weight is None
            else check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
        )
        if weights.shape != targets.shape or (weights < 0).any():
            raise ValueError(f"sample_weight must be {len(targets)} numbers, one for each example, and none negative")
        if not weights.any():
            raise ValueError("sample_weight is zero for every example")
        return X, targets, weights

    def _threads(self, entries: int) -> int:
        return 1 if entries < _WORTH_THREADS else effective_n_jobs(-1 if self.n_jobs is None else self.n_jobs)

    def _training(self, X: Any, targets: np.ndarray, weights: PerSheep) -> Training:
        import lightgbm

        rows = np.flatnonzero(weights)
        if weights.sum() <= _FEW and (weights % 1 == 0).all() and X.shape[1] <= 10_000:
            X = X.toarray() if sparse.issparse(X) else X
            rows = rows[np.lexsort([*X[rows].T, targets[rows]])]
            rows, weights = np.repeat(rows, weights[rows].astype(int)), np.ones(len(weights))
        if len(rows) < 2:
            raise ValueError("boosting needs at least 2 examples with a weight, but got 1 sample")
        X = X if np.array_equal(rows, np.arange(len(targets))) else X[rows]
        names = [str(name) for name in getattr(self, "feature_names_in_", ())]
        params = {
            "verbose": -1,
            "max_bin": 255,
            "min_data_in_bin": 1,
            "feature_pre_filter": False,
            "deterministic": True,
        }
        params |= {"force_col_wise": True, "num_threads": self._threads(X.shape[0] * X.shape[1])}
        # LightGBM's own least size of a leaf is a guess from the Hessians, and a leaf of few is most of a small set.
        params |= {"min_data_in_leaf": min(5, 1 + len(rows) // 20), "min_data_per_group": 20}
        seed = int(check_random_state(self.random_state).randint(2**30))
        dataset = lightgbm.Dataset(
            sparse.csr_matrix(X) if sparse.issparse(X) else X,
            np.zeros(len(rows)),
            feature_name=names if names and all(re.fullmatch(r"\w+", name) for name in names) else "auto",
            categorical_feature=[place for place, kind in self._categories.items() if not kind.ordered],
            params=params | {"data_random_seed": seed} | (self.tree_params or {}),
        ).construct()
        # Dealing the examples out in the order of their targets gives every fold its share of each.
        order = np.lexsort([np.random.default_rng(seed).random(len(rows)), targets[rows]])
        count = _FOLDS if len(rows) < _MANY else _FOLDS_OF_MANY
        folds = np.argsort(order) % count
        used = min(count, len(rows), math.ceil(count * _ENOUGH_HELD_OUT / len(rows)))
        sample_weights = weights[rows] / weights[rows].mean()
        return Training(dataset, rows, targets[rows], sample_weights, [folds == fold for fold in range(used)], seed)

    def _trees(self, **defaults: float) -> dict[str, Any]:
        return {"num_leaves": 31, "feature_fraction_bynode": 0.5} | defaults | (self.tree_params or {})

    def _keep(self, run: Run, given_up: np.ndarray, objective: str, factor: float, offset: float = 0.0) -> None:
        self._model = plain_model(run.booster, objective, factor, offset)
        self._model.pandas_categorical = [kind.categories.tolist() for kind in self._categories.values()] or None
        self.clock_, self.potential_, self.n_iter_ = np.array(run.clock), np.array(run.potential), len(run.clock)
        self.given_up_ = given_up[np.sort(np.unique(given_up, return_index=True)[1])]
        gains = self._model.feature_importance("gain")
        self.feature_importances_ = gains / (gains.sum() or 1)

    def _scores(self, X: Examples) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, encoded(X, self._categories), reset=False, **_INPUT)
        threads = self._threads(X.shape[0] * self._model.num_trees())
        X = sparse.csr_matrix(X) if sparse.issparse(X) else X
        return np.asarray(self._model.predict(X, raw_score=True, num_threads=threads))
