"""What the adaptive classifier and regressor share: their settings, their input and their model."""

import copy
import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt
import pandas as pd
from joblib import effective_n_jobs
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from threadpoolctl import ThreadpoolController

from jaxdrift._numerics.checks import as_count, require_extra
from jaxdrift.boosting._copies import Features
from jaxdrift.boosting._export import plain_model
from jaxdrift.boosting._frames import Examples, encoded, find_categories
from jaxdrift.boosting._run import Run
from jaxdrift.boosting._training import Labelled, Training, prepare
from jaxdrift.boosting._tree_params import TreeParams, as_tree_params
from jaxdrift.losses._base import LossLike

if TYPE_CHECKING:
    import lightgbm

EvalSet = tuple[Examples, npt.ArrayLike]

_INPUT = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
# Below this many entries, threads cost more than they save.
_WORTH_THREADS = 200_000


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


class AdaptiveDrift(BaseEstimator):
    # For models that were pickled before this existed.
    _is_from_pandas = True

    def __init__(
        self,
        *,
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        loss: LossLike | None = None,
        max_rounds: int = 2000,
        tree_params: TreeParams | None = None,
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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A name such as `tree_params__num_leaves` sets one of the `tree_params`."""
        trees = {name: params.pop(name) for name in list(params) if name.startswith("tree_params__")}
        super().set_params(**params)
        if trees:
            changes = as_tree_params({name.partition("__")[2]: value for name, value in trees.items()})
            self.tree_params = as_tree_params(self.tree_params) | changes
        return self

    def to_lightgbm(self) -> "lightgbm.Booster":
        """A plain `lightgbm.Booster` with the same predictions, which are probabilities for a classifier.

        Its `save_model` writes a file that needs no jaxdrift. Give it columns of text as pandas' type `category`.
        """
        check_is_fitted(self)
        for place, kind in self._categories.items():
            name = getattr(self, "feature_names_in_", range(place + 1))[place]
            if not self._is_from_pandas:
                raise ValueError(
                    f"LightGBM reads the categories of column {name!r} only from pandas; fit on X.to_pandas()"
                )
            if not all(isinstance(each, str | int | float) for each in kind.categories.tolist()):
                raise ValueError(
                    f"LightGBM cannot save the categories of column {name!r}; rename them to text or numbers"
                )
        model = copy.deepcopy(self._model)
        model.pandas_categorical = [kind.categories.tolist() for kind in self._categories.values()] or None
        return model

    def _read(self, X: Examples, y: npt.ArrayLike, sample_weight: npt.ArrayLike | None, **target: bool) -> Labelled:
        # A fit that fails must not leave the trees of the last one beside its own columns and classes.
        self.__dict__.pop("_model", None)
        require_extra("boosting", "lightgbm")
        as_count(self.max_rounds, "max_rounds")
        self._categories, self._is_from_pandas = find_categories(X), isinstance(X, pd.DataFrame)
        features, targets = validate_data(self, encoded(X, self._categories), y, **_INPUT, **target)
        weights = (
            np.ones(len(targets))
            if sample_weight is None
            else check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
        )
        if weights.shape != targets.shape or (weights < 0).any():
            raise ValueError(f"sample_weight must be {len(targets)} numbers, one for each example, and none negative")
        if not weights.any():
            raise ValueError("sample_weight is zero for every example")
        return Labelled(_as_rows(features), targets, weights)

    def _read_trusted(self, eval_set: EvalSet | None) -> Labelled | None:
        if eval_set is None:
            return None
        # LightGBM's users put the pair in a list.
        pair = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
        if not isinstance(pair, Sequence) or len(pair) != 2 or isinstance(pair[0], tuple):
            raise ValueError("eval_set must be one pair (X, y) of examples and their trusted labels")
        X, targets = validate_data(self, encoded(pair[0], self._categories), pair[1], reset=False, **_INPUT)
        return Labelled(_as_rows(X), targets, np.ones(len(targets)))

    def _threads(self, entries: int) -> int:
        if entries < _WORTH_THREADS:
            return 1
        # This is how joblib's workers, threadpoolctl and OMP_NUM_THREADS state their limits.
        limits = [pool["num_threads"] for pool in _openmp().info()] if (self.n_jobs or -1) < 0 else []
        return min([effective_n_jobs(self.n_jobs or -1), *limits])

    def _training(self, given: Labelled, trusted: Labelled | None) -> Training:
        seed = int(check_random_state(self.random_state).randint(2**30))
        return prepare(given, trusted, functools.partial(self._dataset, seed=seed), seed)

    def _dataset(self, X: Features, defaults: TreeParams, seed: int) -> "lightgbm.Dataset":
        import lightgbm

        names = [str(name) for name in getattr(self, "feature_names_in_", ())]
        params = defaults | {"verbosity": -1, "min_data_in_bin": 1, "min_data_per_group": 20}
        params |= {"feature_pre_filter": False, "deterministic": True, "force_col_wise": True, "data_random_seed": seed}
        params |= {"num_threads": self._threads(X.shape[0] * X.shape[1])} | as_tree_params(self.tree_params)
        make = functools.partial(
            lightgbm.Dataset,
            label=np.zeros(X.shape[0]),
            feature_name=names if names and all(re.fullmatch(r"\w+", name) for name in names) else "auto",
            categorical_feature=[place for place, kind in self._categories.items() if not kind.ordered],
        )
        dataset = make(X, params=params).construct()
        if any(dataset.feature_num_bin(column) > 1 for column in range(X.shape[1])):
            return dataset
        # LightGBM needs a feature that varies. It gets one, and may not split on it.
        return make(sparse.eye(*X.shape, format="csr"), params=params | {"min_data_in_leaf": X.shape[0]}).construct()

    def _trees(self, **defaults: float) -> TreeParams:
        # LightGBM ignores a `bagging_fraction` that has no frequency.
        return (
            {"num_leaves": 31, "feature_fraction_bynode": 0.5, "bagging_freq": 1}
            | defaults
            | as_tree_params(self.tree_params)
        )

    def _keep(self, run: Run, objective: str, factor: float, offsets: Iterable[float]) -> None:
        self._model = plain_model(run.booster, objective, factor, offsets)
        self.clock_, self.potential_, self.n_iter_ = np.array(run.clock), np.array(run.potential), len(run.clock)
        gains = self._model.feature_importance("gain")
        self.feature_importances_ = gains / (gains.sum() or 1)

    def _scores(self, X: Examples) -> np.ndarray:
        check_is_fitted(self)
        rows = _as_rows(validate_data(self, encoded(X, self._categories), reset=False, **_INPUT))
        threads = self._threads(rows.shape[0] * self._model.num_trees())
        return np.asarray(self._model.predict(rows, raw_score=True, num_threads=threads))


def _as_rows(X: Features | sparse.csr_array) -> Features:
    return sparse.csr_matrix(X) if sparse.issparse(X) else X
