"""One run of adaptive boosting. LightGBM grows the trees, and a game's table weighs the examples."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxdrift.boosting._table import PerSheep, Table, advance
from jaxdrift.boosting._tasks import Margins, Residuals, Scores, normalised
from jaxdrift.boosting._tree_params import TreeParams

if TYPE_CHECKING:
    import lightgbm

# Changing one of LightGBM's settings costs about as much as a small tree.
_SPELL = 5


@dataclasses.dataclass(frozen=True)
class Rules:
    """Each tree sees a fresh `subsample` of the examples. `caution` is the share of an example's position that comes
    only from the trees that did not see it: at 1, no tree can move an example by learning its wrong label by heart.
    With `mixes_splits`, spells of trees with the best thresholds alternate with spells of trees with random ones."""

    table: Table
    task: Margins | Residuals
    trees: TreeParams
    subsample: float
    caution: float = 0.0
    mixes_splits: bool = False


class Run:
    """Examples with a weight of 0 are held out. They follow the trees, but pull on none of them."""

    def __init__(self, rules: Rules, dataset: "lightgbm.Dataset", sample_weights: PerSheep, seed: int):
        import lightgbm

        options = {"objective": "none", "num_class": rules.task.outputs, "seed": seed}
        self.rules, self.sample_weights, self._random = rules, sample_weights, np.random.default_rng(seed)
        self.booster = lightgbm.Booster(rules.trees | (dataset.params or {}) | options, dataset)
        self.scores, self.unseen_scores = np.zeros((2, len(sample_weights), rules.task.outputs))
        self._seen: Bool[np.ndarray, " sheep"] = np.zeros(len(sample_weights), bool)
        self.clock: list[float] = []
        self.potential: list[float] = []
        self._level = -np.inf

    def play(self, rounds: int) -> "Run":
        """Play this many more rounds. `scores` are then those that the last round began with."""
        for _ in range(rounds):
            spell, into = divmod(len(self.clock), _SPELL)
            if self.rules.mixes_splits and not into:
                # LightGBM seeds the thresholds anew whenever a setting changes.
                seed = int(self._random.integers(2**30))
                self.booster.reset_parameter({"extra_trees": spell % 2 == 1, "extra_seed": seed})
            self.booster.update(fobj=self._gradients)
        return self

    def _gradients(self, scores: np.ndarray, _: "lightgbm.Dataset") -> tuple[Scores, Scores]:
        rules, table, scores = self.rules, self.rules.table, scores.reshape(len(self.sample_weights), -1)
        self.unseen_scores += (scores - self.scores) * (~self._seen / (1 - rules.subsample))[:, None]
        self.scores = scores.copy()
        moves, pull = rules.task.place(
            scores + rules.caution * (self.unseen_scores - scores) if rules.caution else scores
        )
        cells = table.locate(moves)
        means = table.mean_potentials(*cells, self.sample_weights)
        # As in BrownBoost, the clock spends what the last tree gained, so the mean potential stays where it began.
        self._level = self._level if self.clock else float(means[0])
        clock, potential = advance(self.clock[-1], means, self._level) if self.clock else (0.0, self._level)
        self.clock.append(clock)
        self.potential.append(potential)
        self._seen = self._random.random(len(scores), np.float32) < rules.subsample
        pulls = normalised(*pull(table, clock, cells, self.sample_weights * self._seen), rules.subsample * len(scores))
        gradients, hessians = pulls or (np.zeros_like(scores), np.ones_like(scores))
        return (gradients, hessians) if scores.shape[1] > 1 else (gradients[:, 0], hessians[:, 0])
