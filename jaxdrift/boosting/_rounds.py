"""Playing a game against a weak learner: examples are the sheep, and the learner's votes move them."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxdrift.boosting._learners import Features, Learner, Voter
from jaxdrift.boosting._shepherds import Margins, Shepherd

# A learner that sees only some examples can miss by chance, so it gets this many tries at a round.
_TRIES = 10


class TrainingSet(NamedTuple):
    """The training examples, with labels from 0, and a learner that is bound to them."""

    X: Features
    labels: Int[np.ndarray, " examples"]
    weights: Float[np.ndarray, " examples"]
    classes: int
    learner: Learner


@dataclasses.dataclass
class Run:
    """`margins` are those of every example, whatever its weight."""

    learners: list[Voter]
    edges: list[float]
    margins: Margins
    stopped: Literal["rounds", "weights vanished", "no edge"] = "rounds"


def boost(shepherd: Shepherd, training: TrainingSet, subsample: float, random: np.random.RandomState) -> Run:
    X, labels, sample_weight, classes, learner = training
    examples = np.arange(len(labels))
    # Each row lists an example's label and then its rivals.
    order = (labels[:, None] + np.arange(classes)) % classes
    places = np.argsort(order, axis=1) + classes * examples[:, None]
    run = Run([], [], np.zeros((len(labels), classes - 1), int))
    for played in range(shepherd.rounds):
        weights = shepherd.weights(run.margins, played) * sample_weight[:, None]
        if not (size := abs(weights).sum()) > 0:
            return dataclasses.replace(run, stopped="weights vanished")
        gains = np.column_stack([weights.sum(1), -weights]).ravel()[places] / size
        for _ in range(_TRIES if subsample < 1 else 1):
            seen = gains if subsample == 1 else gains * (random.random_sample((len(gains), 1)) < subsample)
            fitted = learner(seen if seen.any() else gains, random)
            votes = np.asarray(fitted.predict(X), int)
            if (edge := gains[examples, votes].sum()) > 1e-12:
                break
        else:
            return dataclasses.replace(run, stopped="no edge")
        voted = votes[:, None] == order
        run.margins += voted[:, :1].astype(int) - voted[:, 1:]
        run.learners.append(fitted)
        run.edges.append(float(edge))
    return run
