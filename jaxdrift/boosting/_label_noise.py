"""Telling wrong labels from classes that overlap.

Both put two labels in one place. But as a score grows surer, overlap thins out to nothing, while noise leaves a floor
under the share of the other label. So noise is believed only as far as such a floor explains the labels better.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxdrift.boosting._calibration import Calibration, Evidence, NoiseMatrix, PerClass, calibrate
from jaxdrift.boosting._table import PerSheep

# These constants were chosen by trials on the data that scripts/benchmarks/real_data.py lists as seen, and the
# last three on the sets of real_noise.py too.
# The gain in log-likelihood that shows a floor: at least, for each example, and from trusted examples.
_LEAST_GAIN, _GAIN_PER_EXAMPLE, _TRUSTED_GAIN = 4.0, 0.004, 2.0
# Belief in a confusion rises from 0 to 1 between these multiples of that gain.
_BELIEVED_BETWEEN = (0.6, 1.3)
# Uniform noise needs only `_ANY_SUPPORT` times that gain, if it flips more than `_PLAIN_NOISE` of the labels and leaves
# more than `_LEAST_SHARE_CORRECT` of each label right.
_ANY_SUPPORT, _PLAIN_NOISE, _LEAST_SHARE_CORRECT = 0.05, 0.05, 0.45
# A confusion is looked for where a class's examples have another label this often.
_WORTH_TESTING = 0.03
# The share of a label that may be wrong unnoticed before the user is told.
_WORTH_TELLING = 0.15
# People err on the hard rows, which leaves no floor. So a label's quality allows for this share of further mistakes.
_UNSEEN_NOISE = 0.1
# Scores may contradict this share of the labels by overlap. Beyond it, labels with less than this chance are listed.
_USUAL_OVERLAP, _UNLIKELY = 0.08, 0.25


class LabelNoise(NamedTuple):
    """`unclear` are the pairs of classes whose mixing may be overlap or noise."""

    calibration: Calibration
    unclear: list[tuple[int, int]]


def estimate_noise(evidence: Evidence) -> LabelNoise:
    evidence, classes = evidence.sample(), evidence.scores.shape[1]
    clean, evenly = calibrate(evidence), (1 - classes * np.eye(classes)) / (classes - 1)
    even = calibrate(evidence, kinds=[evenly])
    for_even = _support(clean, even, evidence, per_example=0)
    is_even = for_even > 1 or (for_even > _ANY_SUPPORT and _is_plain(even, evidence))
    simplest = even if is_even else clean
    likeliest = simplest.probabilities(evidence.scores)
    beliefs: dict[tuple[int, int], float] = {}
    unclear = []
    for pair in _mixed_pairs(evidence, likeliest):
        near = evidence.where(np.isin(evidence.labels, pair) & np.isin(likeliest.argmax(1), pair))
        belief, floors = _confusion(near, pair, is_even)
        if belief:
            beliefs[pair] = beliefs[pair[::-1]] = belief
        if belief < 1 and floors.max() > _WORTH_TELLING and not (is_even and classes == 2):
            unclear.append(pair)
    if not beliefs:
        return LabelNoise(simplest, unclear)
    kinds = [_one_way(classes, *way) for way in beliefs]
    noise = calibrate(evidence, kinds=[*kinds, evenly] if is_even and classes > 2 else kinds).noise
    doubted = simplest.noise
    for (way, belief), kind in zip(beliefs.items(), kinds, strict=True):
        noise = noise + (1 - belief) * (doubted[way] - noise[way]) * kind
    return LabelNoise(calibrate(evidence, noise), unclear)


class LabelVerdict(NamedTuple):
    """`chances` are those of each true class, in the light of the label."""

    quality: PerSheep
    is_suspect: Bool[np.ndarray, " sheep"]
    chances: PerClass


def judge_labels(evidence: Evidence, noise: NoiseMatrix) -> LabelVerdict:
    calibration, own = calibrate(evidence.sample(), noise), (np.arange(len(evidence.labels)), evidence.labels)

    def posterior(noise: NoiseMatrix) -> PerClass:
        joint = calibration._replace(noise=noise).joint(evidence) + 1e-300 * np.eye(len(noise))[evidence.labels]
        return joint / joint.sum(1, keepdims=True)

    chances, before = posterior(noise), calibration.probabilities(evidence.scores)
    quality = posterior((1 - _UNSEEN_NOISE) * noise + _UNSEEN_NOISE / len(noise))[own]
    is_noise = (chances[own] < 0.5) & (chances.argmax(1) != evidence.labels)
    is_contradicted = (before.argmax(1) != evidence.labels) & ~is_noise
    doubted = _beyond_overlap(is_contradicted, evidence.is_trusted, quality)
    doubted = doubted[before[own][doubted] < _UNLIKELY]
    # No model says how these labels arose, so the scores alone speak of their class.
    chances[doubted] = before[doubted]
    return LabelVerdict(quality, is_noise | np.isin(own[0], doubted), chances)


def _beyond_overlap(is_contradicted: np.ndarray, is_trusted: np.ndarray, quality: PerSheep) -> np.ndarray:
    """The worst of the rows whose scores contradict their label: as many as overlap cannot explain."""
    # Trusted labels show how much overlap there really is.
    overlap = is_contradicted[is_trusted].mean() if is_trusted.any() else _USUAL_OVERLAP
    rows = np.flatnonzero(is_contradicted & ~is_trusted)
    excess = max(len(rows) - round(overlap * np.count_nonzero(~is_trusted)), 0)
    return rows[np.argsort(quality[rows], kind="stable")[:excess]]


def _one_way(classes: int, true: int, given: int) -> NoiseMatrix:
    change = np.zeros((classes, classes))
    change[true, [given, true]] = 1, -1
    return change


def _support(simple: Calibration, richer: Calibration, evidence: Evidence, per_example: float) -> float:
    """Above 1 the richer one is better. With many examples any misfit gains something, so it must gain more."""
    gains, trusted = simple.losses(evidence) - richer.losses(evidence), evidence.is_trusted
    needed = max(_LEAST_GAIN, per_example * np.count_nonzero(~trusted))
    return float(gains[~trusted].sum() / needed + gains[trusted].sum() / _TRUSTED_GAIN)


def _is_plain(even: Calibration, evidence: Evidence) -> bool:
    """Even noise flattens both ends of the scores alike, which overlap hardly ever does."""
    flows = np.average(even.probabilities(evidence.scores), 0, evidence.sample_weights)[:, None] * even.noise
    return bool(1 - even.noise[0, 0] > _PLAIN_NOISE and (flows.diagonal() > _LEAST_SHARE_CORRECT * flows.sum(0)).all())


def _mixed_pairs(evidence: Evidence, probabilities: np.ndarray) -> list[tuple[int, int]]:
    """For each class, the two other labels that its examples most often have, unless that is seldom."""
    classes = probabilities.shape[1]
    counts = np.zeros((classes, classes))
    np.add.at(counts, (probabilities.argmax(1), evidence.labels), evidence.sample_weights)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1e-9) * (1 - np.eye(classes))
    ways = [(true, int(given)) for true in range(classes) for given in np.argsort(-shares[true])[:2]]
    return sorted({(min(way), max(way)) for way in ways if shares[way] > _WORTH_TESTING})


def _confusion(near: Evidence, pair: tuple[int, int], is_even: bool) -> tuple[float, np.ndarray]:
    """The belief that two classes are taken for each other beyond even noise, and the two floors. The pair has a
    factor of its own, since one that overlaps needs a smaller factor than the rest."""
    two = dataclasses.replace(near, scores=near.scores[:, pair], labels=(near.labels == pair[1]).astype(int))
    ways = [_one_way(2, 0, 1), _one_way(2, 1, 0)]
    simple, richer = calibrate(two, kinds=[ways[0] + ways[1]] if is_even else []), calibrate(two, kinds=ways)
    belief = np.interp(_support(simple, richer, two, _GAIN_PER_EXAMPLE), _BELIEVED_BETWEEN, (0, 1))
    return float(belief), 1 - richer.noise.diagonal()
