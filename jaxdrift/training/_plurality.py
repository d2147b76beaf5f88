"""The default training loss: the potential of the plurality game with the edge norm, at a cost that suits a step.

It is `ClosedForm`'s formula with few nodes, and so with an absolute error of about 10⁻⁴.
"""

import math
from statistics import NormalDist

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._numerics.arrays import Scalar

# Examples lie along the last axis, which the compiler vectorises.
Scores = Float[Array, "classes examples"]
Labels = Bool[Array, "classes examples"]
# One time for all the examples, or one for each.
Times = Float[Array, "*#examples"]
Losses = Float[Array, " examples"]
AtNodes = Float[Array, "nodes classes examples"]

# In deviations, a lead that nothing overturns.
_SURE = 12.0
# The game's time goes with t to this power. It begins with all examples far on the safe side, where the potential is
# convex, so that a rare class is learnt. It moves on quickly, before wrong labels are learnt too.
_POWER_OF_TIME = 0.2


class Plurality(eqx.Module):
    """It takes any number of classes. Scores and the `drift` are in deviations of a final lead. The drift gains this
    `share_of_luck` of the best rival's median luck, which grows with the classes."""

    drift: Float[Array, ""]
    share_of_luck: float = eqx.field(static=True)
    classes = None

    def __call__(self, behind: Scores, is_label: Labels, t: Times, last_time: Scalar) -> Losses:
        """`behind` is how far each class's score lies behind that of the label."""
        theta = jnp.maximum(1 - t**_POWER_OF_TIME * last_time, 1e-12).reshape(1, -1)
        luck = NormalDist().inv_cdf(0.5 ** (1 / (len(behind) - 1))) / math.sqrt(2)
        drift = self.drift.astype(behind.dtype) + self.share_of_luck * luck
        leads = (behind + drift * theta) * jnp.sqrt(2 / theta)
        return chance_of_losing(jnp.where(is_label, _SURE, jnp.clip(leads, -_SURE, _SURE)))


def _nodes(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The best of many rivals has a narrow law, which takes closer nodes."""
    spacing = min(1.0, 1.25 / math.sqrt(math.log(classes) + 0.25))
    nodes = spacing * (np.arange(count := 2 * math.ceil(3.7 / spacing)) - (count - 1) / 2)
    return nodes, np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()


def _at_nodes(leads: Scores) -> tuple[AtNodes, AtNodes, Float[Array, "nodes examples"]]:
    """For each noise of the true class: its leads, its chance against each rival, and its share of the wins."""
    nodes, weights = (jnp.asarray(each, leads.dtype) for each in _nodes(len(leads)))
    noisy = leads[None] + nodes[:, None, None]
    ahead = 0.5 + 0.5 * jax.lax.erf(noisy * 0.5**0.5)
    return noisy, ahead, weights[:, None] * ahead.prod(1)


@jax.custom_jvp
def chance_of_losing(leads: Scores) -> Losses:
    """The leads are in deviations of one score, and the label's own entry is `_SURE`."""
    return 1 - _at_nodes(leads)[2].sum(0)


@chance_of_losing.defjvp
def _tangent(primals: tuple[Scores], tangents: tuple[Scores]) -> tuple[Losses, Losses]:
    # JAX's own rule for a product is a tree of partial products, which takes several times as long.
    noisy, ahead, wins = _at_nodes(*primals)
    slopes = (wins[:, None] * jnp.exp(-noisy * noisy / 2) / jnp.maximum(ahead, 1e-7)).sum(0)
    return 1 - wins.sum(0), (slopes * tangents[0]).sum(0) * -((2 * math.pi) ** -0.5)
