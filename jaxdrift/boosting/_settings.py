"""Which game to play: the candidates for the settings that the user left open, and the choice among them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxdrift._numerics.checks import as_count, as_float, as_size, enforce, finite
from jaxdrift.boosting._rounds import TrainingSet, boost
from jaxdrift.boosting._shepherds import Pairwise, Plurality, Shepherd, delta_for_value, majority
from jaxdrift.losses._base import LossLike


class Settings(NamedTuple):
    rounds: Any
    delta: Any
    margin: Any
    variance: Any
    subsample: Any


Candidate = tuple[Settings, Callable[[], Shepherd]]

# The first stands unless another is clearly better. Gentle games resist noise, the plain zero-one game suits learners
# with a small edge, and the last keeps the weights spread out under a learner whose edge is far above δ.
_FOR_THE_DEFAULT_LOSS = (
    Settings(301, None, 1.0, 1.0, 0.3),
    Settings(101, None, 1.0, 1.0, 0.3),
    Settings(301, None, 0.0, 2.0, 0.3),
    Settings(301, None, 0.0, 2.0, 1.0),
    Settings(301, None, 0.0, 0.0, 1.0),
    Settings(301, None, 5.0, 10.0, 0.5),
)
# A curved boundary takes many stumps of equal weight. Only the built-in stump is cheap enough to try so many.
_FOR_CHEAP_LEARNERS = (*_FOR_THE_DEFAULT_LOSS, Settings(1001, None, 0.0, 0.5, 1.0))
_FOR_ANY_LOSS = tuple(Settings(301, delta, None, None, share) for share in (0.3, 1.0) for delta in (1.0, 0.5, 2.0))
_VALUE = 0.25
_FOLDS = 4
_ENOUGH_HELD_OUT = 2000
_FEWEST_TO_CHOOSE_BY = 100


def candidates(given: Settings, loss: LossLike | None, classes: int, *, cheap: bool) -> list[Candidate]:
    fixed = _checked(given, loss)
    found: dict[Settings, Callable[[], Shepherd]] = {}
    for usual in _FOR_ANY_LOSS if loss is not None else _FOR_CHEAP_LEARNERS if cheap else _FOR_THE_DEFAULT_LOSS:
        rounds, delta, margin, variance, _ = settings = usual._replace(**fixed)
        if "delta" not in fixed:
            wanted = delta if loss is not None else delta_for_value(_VALUE, margin, variance, classes)
            settings = settings._replace(delta=float(np.clip(wanted, 0, math.sqrt(rounds) / 2)))
        if settings.delta <= math.sqrt(rounds):
            found[settings] = lambda settings=settings: _shepherd(settings, loss, classes)  # type: ignore[misc]
    if not found:
        raise ValueError(f"delta = {given.delta:g} needs at least {math.ceil(given.delta**2)} rounds; raise rounds")
    return list(found.items())


def _checked(given: Settings, loss: LossLike | None) -> dict[str, Any]:
    fixed = {name: value for name, value in given._asdict().items() if value is not None}
    if loss is not None and fixed.keys() & {"margin", "variance"}:
        raise ValueError("margin and variance shape the default loss; leave them out when you give a loss")
    for name, value in fixed.items():
        if name == "margin":
            enforce(finite(margin=as_float(value, name, ndim=(0,))))
            fixed[name] = float(value)
        else:
            fixed[name] = as_count(value, name) if name == "rounds" else as_size(value, name, zero=name != "subsample")
    if fixed.get("subsample", 1) > 1:
        raise ValueError(f"subsample is a share of the examples, so it must be at most 1, not {given.subsample}")
    return fixed


def _shepherd(settings: Settings, loss: LossLike | None, classes: int) -> Shepherd:
    rounds, delta, margin, variance, _ = settings
    if loss is not None:
        return Pairwise(loss, delta, rounds, classes)
    return (
        majority(delta, rounds, margin, variance)
        if classes == 2
        else Plurality(delta, rounds, margin, variance, classes)
    )


def choose(options: list[Candidate], training: TrainingSet, random: np.random.RandomState, *, cheap: bool) -> Candidate:
    """The candidate with the fewest held-out errors. A quarter is held out, and with a `cheap` learner each in turn."""
    usable = random.permutation(np.flatnonzero(training.weights))
    if len(options) == 1 or len(usable) < _FEWEST_TO_CHOOSE_BY:
        return options[0]
    by_class = usable[np.argsort(training.labels[usable], kind="stable")]
    count = min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_HELD_OUT / len(usable))) if cheap else 1
    folds = [by_class[first::_FOLDS] for first in range(count)]

    def errors(settings: Settings, shepherd: Shepherd, fold: np.ndarray) -> np.ndarray:
        weights = training.weights.copy()
        weights[fold] = 0
        run = boost(shepherd, training._replace(weights=weights), settings.subsample, random)
        return training.weights[fold] * (1 - np.sign(run.margins[fold].min(1))) / 2

    shepherds = ((settings, make()) for settings, make in options)
    extra = np.array([np.concatenate([errors(*played, fold) for fold in folds]) for played in shepherds])
    extra -= extra[0].copy()
    # Held-out labels are noisy too, so a challenger has to win by half a standard error.
    return options[int(np.argmin(extra.mean(1) + extra.std(1) / math.sqrt(extra.shape[1]) / 2))]
