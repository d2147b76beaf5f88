"""The examples as the trees see them, and trials on held-out ones."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from jaxdrift.boosting._copies import Features, originals
from jaxdrift.boosting._run import Rules, Run
from jaxdrift.boosting._table import PerSheep
from jaxdrift.boosting._tasks import Scores
from jaxdrift.boosting._tree_params import TreeParams

if TYPE_CHECKING:
    import lightgbm

Places = Int[np.ndarray, " places"]
Chosen = Bool[np.ndarray, " sheep"]

_FOLDS = 5
# Trials run on as many of the folds as it takes to hold out this many examples.
_ENOUGH_HELD_OUT = 1000
# From this many examples on, a twentieth is enough to hold out, and too little to be worth a second fit.
_MANY, _FOLDS_OF_MANY = 50_000, 20
# With up to this many examples, the least size of a leaf binds, and so a whole weight must count as that many rows.
_FEW = 200
_ROUNDS_BETWEEN_LOOKS = 10


class Labelled(NamedTuple):
    X: Features
    targets: np.ndarray
    sample_weights: PerSheep


@dataclasses.dataclass(frozen=True)
class Trial:
    """The best number of rounds, and the held-out examples' loss, scores and weights then. Its `run`, if it has one,
    saw nearly all the examples, and serves as the model."""

    rounds: int
    loss: float
    scores: Scores
    sample_weights: PerSheep
    run: Run | None = None


@dataclasses.dataclass(frozen=True)
class Training:
    """A sheep is an example that has a weight, together with its copies: `sheep[i]` stands for the user's `rows[i]`.
    The weights have a mean of 1. Trusted examples come last, and every run holds them out."""

    dataset: "lightgbm.Dataset"
    rows: Places
    sheep: Places
    targets: np.ndarray
    sample_weights: PerSheep
    is_trusted: Chosen
    held_out: list[Chosen]
    seed: int

    @property
    def are_many(self) -> bool:
        return len(self.targets) >= _MANY

    def run(self, rules: Rules, held_out: Chosen | bool = False, offset: int = 0) -> Run:
        return Run(rules, self.dataset, self.sample_weights * ~(self.is_trusted | held_out), self.seed + offset)

    def rows_of(self, chosen: Chosen, ranks: PerSheep) -> tuple[Places, Places]:
        """The user's rows among these sheep, in order of rank, and the sheep of each."""
        once = np.unique(self.rows, return_index=True)[1]
        once = once[chosen[self.sheep[once]]]
        once = once[np.argsort(ranks[self.sheep[once]], kind="stable")]
        return self.rows[once], self.sheep[once]

    def trial(
        self, rules: Rules, held_out_loss: Callable[[Scores, PerSheep], float], most: int, least: int = 0
    ) -> Trial:
        """Play on the folds, until the `held_out_loss` of held-out scores has long seen no gain."""
        runs = [self.run(rules, out, offset) for offset, out in enumerate(self.held_out)]
        sample_weights = self.sample_weights * np.any(self.held_out, 0)
        best, played, last_gain, mark = Trial(0, np.inf, runs[0].scores, sample_weights), 0, 0, np.inf
        while played < most and played < last_gain + 60 + last_gain // 10 + (least if played < least else 0):
            played += (rounds := min(_ROUNDS_BETWEEN_LOOKS if played >= least else least, most - played))
            scores = np.sum(
                [run.play(rounds).scores * out[:, None] for run, out in zip(runs, self.held_out, strict=True)], 0
            )
            if (loss := held_out_loss(scores, sample_weights)) < best.loss or not best.rounds:
                best = Trial(played, loss, scores, sample_weights)
            if loss < mark - 0.002 * abs(loss):
                last_gain, mark = played, loss
        return Trial(played, loss, scores, sample_weights, runs[0]) if self.are_many else best


def prepare(
    given: Labelled,
    trusted: Labelled | None,
    make_dataset: Callable[[Features, TreeParams], "lightgbm.Dataset"],
    seed: int,
) -> Training:
    X, targets, weights = given
    rows = np.flatnonzero(weights)
    if weights.sum() <= _FEW and (weights % 1 == 0).all() and X.shape[1] <= 10_000:
        X = sparse.csr_matrix(X).toarray()
        rows = rows[np.lexsort([*X[rows].T, targets[rows]])]
        rows, weights = np.repeat(rows, weights[rows].astype(int)), np.ones(len(weights))
    if len(rows) < 2:
        raise ValueError("boosting needs at least 2 examples with a weight, but got 1 sample")
    kept, sheep = np.unique(originals(X[rows], targets[rows]), return_inverse=True)
    kept, sheep = (kept, sheep) if len(kept) > 1 else (np.arange(len(rows)),) * 2
    X, targets, weights = X[rows[kept]], targets[rows[kept]], np.bincount(sheep, weights[rows])
    weights, held_out = weights / weights.mean(), _folds(targets, seed)
    if trusted is not None:
        is_dense = isinstance(X, np.ndarray) and isinstance(trusted.X, np.ndarray)
        X = np.vstack([X, trusted.X]) if is_dense else sparse.vstack(list(map(sparse.csr_matrix, (X, trusted.X))))
        targets, weights = np.r_[targets, trusted.targets], np.r_[weights, trusted.sample_weights]
        shares = np.arange(len(trusted.targets)) % len(held_out)
        held_out = [np.r_[out, shares == fold] for fold, out in enumerate(held_out)]

    # LightGBM's own least size of a leaf is a guess from the Hessians, and a leaf of few is most of a small set.
    defaults: TreeParams = {"min_data_in_leaf": min(5, 1 + len(kept) // 20)}
    # Unless the examples are many, a tree's time goes in searching the bins.
    dataset = make_dataset(X, defaults | {"max_bin": 127 if len(kept) < _MANY else 255})
    return Training(dataset, rows, sheep, targets, weights, np.arange(len(targets)) >= len(kept), held_out, seed)


def _folds(targets: np.ndarray, seed: int) -> list[Chosen]:
    # Dealing the examples out in the order of their targets gives every fold its share of each.
    order = np.lexsort([np.random.default_rng(seed).random(len(targets)), targets])
    count = _FOLDS if len(targets) < _MANY else _FOLDS_OF_MANY
    folds = np.argsort(order) % count
    used = min(count, len(targets), math.ceil(count * _ENOUGH_HELD_OUT / len(targets)))
    if targets.dtype.kind == "i":
        # The probability of a class can be calibrated only if one of its examples is held out.
        classes, first = np.unique(targets, return_index=True)
        folds[first[~np.isin(classes, targets[folds < used])]] = 0
    return [folds == fold for fold in range(used)]
