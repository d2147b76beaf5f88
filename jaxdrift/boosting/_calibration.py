"""Probabilities from scores that did not see their labels, where the labels may be noisy."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import minimize
from scipy.special import softmax

from jaxdrift.boosting._table import PerSheep
from jaxdrift.boosting._tasks import Scores

PerClass = Float[np.ndarray, "sheep classes"]
# Entry (i, j) is the chance that true class i is labelled j.
NoiseMatrix = Float[np.ndarray, "classes classes"]

# This many scores pin the parameters down.
_MOST_SCORES = 40_000
# The most that one kind of noise may take from a class.
_MOST_NOISE = 0.45


def per_class(scores: Scores) -> PerClass:
    """Two classes have one score, the second's lead."""
    return scores if scores.shape[1] > 1 else np.column_stack([0 * scores, scores])


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Examples whose scores did not see their labels. The trusted ones have their true class."""

    scores: PerClass
    labels: Int[np.ndarray, " sheep"]
    sample_weights: PerSheep
    is_trusted: Bool[np.ndarray, " sheep"]

    def where(self, chosen: np.ndarray) -> "Evidence":
        return Evidence(*(each[chosen] for each in vars(self).values()))

    def sample(self) -> "Evidence":
        """Fewer examples, in which each class keeps its share of the weight, and a small one all its examples."""
        groups = 2 * self.labels + self.is_trusted
        counts = np.bincount(groups, self.sample_weights > 0)
        quota = max(2000, _MOST_SCORES // self.scores.shape[1]) / np.count_nonzero(counts)
        kept = np.random.default_rng(0).random(len(groups)) * counts[groups] < quota
        return self.reweighted(self.sample_weights * kept, self.sample_weights)

    def reweighted(self, some: PerSheep, whole: PerSheep) -> "Evidence":
        """Those that have `some` weight, scaled so that each class has the share that it has of the `whole`."""
        groups = 2 * self.labels + self.is_trusted
        weights = some * (np.bincount(groups, whole) / np.maximum(np.bincount(groups, some), 1e-300))[groups]
        if (noisy := (some > 0) & ~self.is_trusted).any():
            weights[noisy] /= weights[noisy].mean()
        return dataclasses.replace(self, sample_weights=weights).where(some > 0)


class Calibration(NamedTuple):
    """The true class has the probabilities softmax(factor·scores + offsets), and the `noise` then gives the label."""

    factor: float
    offsets: Float[np.ndarray, " classes"]
    noise: NoiseMatrix

    def probabilities(self, scores: PerClass) -> PerClass:
        return softmax(self.factor * scores + self.offsets, 1)

    def joint(self, evidence: Evidence) -> PerClass:
        """For each true class, the chance of it and of the label."""
        classes = len(self.noise)
        channels = np.concatenate([self.noise.T, np.eye(classes)])[evidence.labels + classes * evidence.is_trusted]
        return self.probabilities(evidence.scores) * channels

    def losses(self, evidence: Evidence) -> PerSheep:
        return -evidence.sample_weights * np.log(self.joint(evidence).sum(1) + 1e-12)


def calibrate(evidence: Evidence, noise: NoiseMatrix | None = None, kinds: Sequence[NoiseMatrix] = ()) -> Calibration:
    """The likeliest, whose noise is that given, or none, plus an amount of each of the `kinds`, whose rows sum to 0."""
    scores, weights, classes = evidence.scores, evidence.sample_weights, evidence.scores.shape[1]
    fixed, changes = np.eye(classes) if noise is None else noise, np.reshape(kinds, (-1, classes, classes))
    # Centred scores of one size leave the factor and the offsets nearly independent.
    centre = np.average(scores, 0, weights)
    size = np.average(np.ptp(scores - centre, axis=1), weights=weights) + 1e-6 * abs(centre).max() or 1.0
    standard = dataclasses.replace(evidence, scores=(scores - centre) / size)
    noisy_labels = np.eye(classes)[evidence.labels] * ~evidence.is_trusted[:, None]

    def model(x: np.ndarray) -> Calibration:
        matrix = np.maximum(fixed + np.einsum("k,kij->ij", x[classes + 1 :], changes), 0)
        return Calibration(np.exp(x[0]), x[1 : classes + 1], matrix)

    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        chances, joint = (now := model(x)).probabilities(standard.scores), now.joint(standard)
        shares = (weights / (likelihoods := joint.sum(1) + 1e-12))[:, None]
        slopes = (chances * likelihoods[:, None] - joint) * shares
        in_noise = -np.einsum("kij,ij->k", changes, (chances * shares).T @ noisy_labels) if len(changes) else []
        # A quarter of an imagined mistake keeps the factor finite where the examples have none.
        loss = now.factor / 4 + 1e-3 * (now.offsets**2).sum() - (weights * np.log(likelihoods)).sum()
        in_factor = now.factor * (1 / 4 + (slopes * standard.scores).sum())
        return loss / len(weights), np.r_[in_factor, slopes.sum(0) + 2e-3 * now.offsets, in_noise] / len(weights)

    counts = np.log(np.bincount(evidence.labels, weights, classes) + 0.5)
    start = np.r_[1.0, counts - counts.mean(), np.full(len(changes), 0.1)]
    bounds = [(-8, 8)] + [(-30, 30)] * classes + [(0, _MOST_NOISE)] * len(changes)
    best = model(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds).x)
    factor = float(best.factor / size)
    return Calibration(factor, best.offsets - factor * centre, best.noise / best.noise.sum(1, keepdims=True))
