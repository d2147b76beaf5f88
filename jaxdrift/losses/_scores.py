"""Losses of a score for each class or expert."""

from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Flag, Point, Scalar, eagerly, epsilon, float_type, peek
from jaxdrift._numerics.checks import Check
from jaxdrift.losses._base import Loss
from jaxdrift.losses._lowering import as_payoff
from jaxdrift.losses._payoff import Facts, Payoff, StructuredLoss, indicator


class NotLeading(StructuredLoss):
    """1 unless the first score leads outright."""

    _facts: ClassVar[Facts] = Facts(is_default=True)
    _dimension: ClassVar[None] = None

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return indicator(point[0] <= point[1:].max() + slack)

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        return [point[1:] - point[0]]


class BestScore(StructuredLoss):
    _facts: ClassVar[Facts] = Facts(is_default=True)
    _dimension: ClassVar[None] = None

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return point.max()


def symmetry_checks(
    loss: Loss, count: int, *, fixed: int, rise: int, alike: str, reach: float, deadline: int
) -> Iterator[Check]:
    """Whether the loss treats all but the first `fixed` scores alike, and rises by `rise`·c when all rise by c.
    It is tried on whole scores, with their ties, and on others of several sizes up to about `reach`."""
    if type(loss) in (NotLeading, BestScore):
        return
    random = np.random.default_rng(0)
    # Most are small, so that the typical loss is. All are exact in float32.
    sizes = np.append(2.0 ** random.integers(-1, 5, 256), np.geomspace(1, np.clip(reach, 1, 2048), 128))[:, None]
    scores = np.round(sizes * random.normal(size=(len(sizes), count)) * 1024) / 1024
    scores[::2] = scores[::2].round()
    shuffled = np.hstack([scores[:, :fixed], random.permuted(scores[:, fixed:], axis=1)])
    shifts = np.broadcast_to(random.integers(1, 6, sizes.shape), scores.shape)
    probes = np.stack([scores, shuffled, scores + shifts]).astype(float_type())
    times = np.round(random.uniform(0, 1, len(sizes)) * deadline * 1024) / 1024
    times = (times if deadline == 1 else times.round()).astype(float_type())
    losses = peek(eagerly(_sampled, jax.tree.map(peek, as_payoff(loss, count, deadline)), probes, times))
    rounding = 16 * epsilon() * abs(probes).max((0, 2))
    yield Check(
        _agree(losses[0], losses[1], rounding),
        lambda: f"loss must treat the {alike} alike, but changes with their order",
    )
    wanted = "rise by c when every score does" if rise else "ignore a constant that is added to every score"
    risen = losses[0] + rise * shifts[:, 0].astype(float_type())
    yield Check(_agree(risen, losses[2], rounding), lambda: f"loss must {wanted}")


@jax.jit
def _sampled(loss: Payoff, probes: Float[Array, "3 count d"], times: Float[Array, " count"]) -> Float[Array, "3 count"]:
    return jax.vmap(lambda probes, time: loss.at_time(time).sample(probes), (1, 0), 1)(probes, times)


def _agree(
    first: Float[Array, " count"], second: Float[Array, " count"], rounding: Float[np.ndarray, " count"]
) -> Flag:
    """Where a loss overflows it shows nothing, and fails only if sheep get there."""
    with np.errstate(all="ignore"):
        sizes = abs(first) + abs(second)
        typical = (np if isinstance(sizes, np.ndarray) else jnp).nanmedian(sizes)
        return ~(abs(first - second) > epsilon() ** 0.6 * (sizes + typical) + rounding).any()
