"""Weak learners. Each is handed the gain w·z of voting for each class on each example, and returns a fitted rule."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from sklearn.base import BaseEstimator, clone

Features = Float[np.ndarray, "examples features"]
Gains = Float[np.ndarray, "examples classes"]


class Voter(Protocol):
    def predict(self, X: Features) -> Int[np.ndarray, " examples"]: ...


Learner = Callable[[Gains, np.random.RandomState], Voter]

# Cuts at evenly spaced ranks, and as many again at the ends of the longest runs of one class.
_RANKS = 64
_BINS = 2 * _RANKS


class Stump(NamedTuple):
    """Votes for class number `below` where the feature is at most the threshold, and for `above` elsewhere."""

    feature: int
    threshold: float
    below: int
    above: int

    def predict(self, X: Features) -> Int[np.ndarray, " examples"]:
        return np.where(X[:, self.feature] <= np.float64(self.threshold), self.below, self.above)


def _thresholds(
    column: Float[np.ndarray, " examples"], labels: Int[np.ndarray, " examples"]
) -> Float[np.ndarray, " bins"]:
    """Midpoints between neighbouring values, of which some are chosen if there are too many, and then infinity."""
    values, places, counts = np.unique(column.astype(float), return_inverse=True, return_counts=True)
    gaps = np.arange(len(values) - 1)
    if len(values) > _BINS:
        ranks = np.searchsorted(np.cumsum(counts), np.arange(1, _RANKS) * len(column) / _RANKS)
        # Ranks alone would step over a rare class that has a range of values to itself.
        votes = np.bincount(places * (labels.max() + 1) + labels, minlength=len(values) * (labels.max() + 1))
        ends = np.flatnonzero(np.diff(votes.reshape(len(values), -1).argmax(1)))
        runs = np.diff(np.cumsum(counts)[ends], prepend=0, append=len(column))
        longest = ends[np.argsort(-runs[1:] * runs[:-1], kind="stable")[:_RANKS]]
        gaps = np.unique(np.minimum(np.append(ranks, longest), gaps[-1]))
    middles = np.minimum(values[gaps] / 2 + values[gaps + 1] / 2, np.nextafter(values[gaps + 1], -np.inf))
    return np.pad(middles, (0, _BINS - len(gaps)), constant_values=np.inf)


def stump_learner(X: Features, labels: Int[np.ndarray, " examples"]) -> Learner:
    """The stump with the largest total gain. Features are binned once, so a round is one compiled sparse product."""
    thresholds = np.stack([_thresholds(column, labels) for column in X.T])
    bins = np.stack([np.searchsorted(cuts, column) for cuts, column in zip(thresholds, X.T, strict=True)], 1)
    examples, features = X.shape
    entries = np.ones(bins.size), (bins + _BINS * np.arange(features)).ravel(), features * np.arange(examples + 1)
    membership = sparse.csc_array(entries, shape=(features * _BINS, examples))

    def fit(gains: Gains, _: np.random.RandomState) -> Stump:
        # Only differences between classes matter, which saves a column.
        sums = (membership @ (gains[:, 1:] - gains[:, :1])).reshape(features, _BINS, -1)
        below = np.concatenate([np.zeros((1, features, _BINS)), np.moveaxis(sums.cumsum(1), -1, 0)])
        above = below[..., -1:] - below
        feature, cut = np.unravel_index(np.argmax(below.max(0) + above.max(0)), (features, _BINS))
        sides = (int(side[:, feature, cut].argmax()) for side in (below, above))
        return Stump(int(feature), float(thresholds[feature, cut]), *sides)

    return fit


def estimator_learner(estimator: BaseEstimator, X: Features) -> Learner:
    """A scikit-learn classifier, taught each example's best class with the weight that separates it from the worst."""

    def fit(gains: Gains, random: np.random.RandomState) -> Voter:
        learner = clone(estimator)
        seeds = [name for name in learner.get_params() if name.endswith("random_state")]
        learner.set_params(**{name: random.randint(2**31 - 1) for name in seeds})
        weights, labels = np.ptp(gains, axis=1), gains.argmax(1)
        used = weights > 0
        if len(classes := np.unique(labels[used])) == 1:
            return Stump(0, np.inf, classes[0], classes[0])
        # A mean weight of 1 keeps the strength of a learner's own regularisation.
        return learner.fit(X[used], labels[used], sample_weight=weights[used] / weights[used].mean())

    return fit
