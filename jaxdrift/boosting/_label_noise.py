"""Reading probabilities, and the share of wrong labels, from scores that did not see those labels."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import minimize, minimize_scalar

from jaxdrift.boosting._table import PerSheep
from jaxdrift.boosting._tasks import Scores

# This many scores pin two parameters down.
_MOST_SCORES = 40_000


class Leads(NamedTuple):
    """Each class's score less the label's, for examples with these sample_weights."""

    behind: Float[np.ndarray, "sheep classes"]
    sample_weights: PerSheep

    @classmethod
    def of(cls, scores: Scores, labels: Int[np.ndarray, " sheep"], sample_weights: PerSheep) -> "Leads":
        scores = scores if scores.shape[1] > 1 else np.column_stack([0 * scores, scores])
        return cls(scores - scores[np.arange(len(labels)), labels][:, None], sample_weights)

    def sample(self) -> "Leads":
        rows = np.flatnonzero(self.sample_weights)
        most = max(2000, _MOST_SCORES // self.behind.shape[1])
        rows = rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)
        return Leads(self.behind[rows], self.sample_weights[rows])

    @property
    def error(self) -> float:
        return float(np.average(self.behind.max(1) > 0, weights=self.sample_weights))

    def log_chances(self, factor: float) -> PerSheep:
        """The log of each label's probability, by a softmax of `factor` times the scores."""
        top = self.behind.max(1)
        return -factor * top - np.log(np.exp(factor * (self.behind - top[:, None])).sum(1))

    def explanations(self, factor: float, noise: float) -> tuple[PerSheep, PerSheep]:
        """The chances that each label is right, and that it replaced the right one, if a share `noise` are replaced."""
        chances = np.exp(self.log_chances(factor))
        return (1 - noise) * chances, noise * (1 - chances) / (self.behind.shape[1] - 1)


def temperature(leads: Leads) -> tuple[float, float]:
    """The factor on the scores with the least log loss, and that loss."""
    leads = leads.sample()
    # One imagined mistake keeps the factor finite where the held-out examples have none.
    doubt = np.average(abs(leads.behind).max(1), weights=leads.sample_weights) / len(leads.sample_weights) / 4

    def loss(log_factor: float) -> float:
        factor = np.exp(log_factor)
        return doubt * factor - np.average(leads.log_chances(factor), weights=leads.sample_weights)

    best = minimize_scalar(loss, bounds=(-6, 6), method="bounded", options={"xatol": 1e-2})
    return float(np.exp(best.x)), float(best.fun)


def label_noise(leads: Leads, known: float | None = None) -> tuple[float, float]:
    """The likeliest factor, and share of replaced labels if not `known`. Only those explain sure mistakes."""
    leads = leads.sample()

    def loss(x: np.ndarray) -> float:
        return -np.average(np.log(sum(leads.explanations(*np.exp(x))) + 1e-300), weights=leads.sample_weights)

    # The likelihood is nearly flat in the log of a small share, so a search that begins there can stall.
    factor, bounds = temperature(leads)[0], [(-8, 8), np.log([known, known] if known else [1e-4, 0.45])]
    starts = [(2 * factor, known)] if known else [(1.2 * factor, 0.02), (2.5 * factor, 0.2)]
    fits = [minimize(loss, np.log(start), bounds=bounds) for start in starts]
    factor, noise = np.exp(min(fits, key=lambda fit: fit.fun).x)
    return float(factor), float(noise)
