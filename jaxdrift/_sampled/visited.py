"""Where the sheep went. A network knows nothing of other places."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrift._sampled.control import AlongPaths, Times
from jaxdrift._validation.arrays import Scalar

# The paths of the fit begin about this far from the start.
SCATTER = 0.15
_MARGIN, _MOST_ALONG_AXIS = 1.5, 7.0


class VisitedRegion(NamedTuple):
    """At each time: the sheep's mean and deviations, and their least and greatest distance from it in those units.
    In many dimensions they fill a shell, and none is near the centre."""

    centres: Float[Array, "*batches times axes"]
    deviations: Float[Array, "*batches times axes"]
    nearest: Float[Array, "*batches times"]
    furthest: Float[Array, "*batches times"]

    def merged(self) -> "VisitedRegion":
        return VisitedRegion(self.centres.mean(0), self.deviations.mean(0), self.nearest.min(0), self.furthest.max(0))

    def holds(self, place: Float[Array, " axes"], time: Scalar, times: Times) -> Bool[Array, ""]:
        centre, deviations, nearest, furthest = jax.tree.map(lambda each: each[abs(time - times).argmin()], self)
        distance = jnp.linalg.norm(offsets := (place - centre) / deviations)
        is_in_shell = (distance >= nearest - _MARGIN) & (distance <= furthest + _MARGIN)
        return is_in_shell & (abs(offsets).max() <= _MOST_ALONG_AXIS)


def visited_by(places: AlongPaths) -> VisitedRegion:
    centres, deviations = places.mean(-1), jnp.sqrt(places.var(-1) + SCATTER**2)
    distances = jnp.linalg.norm((places - centres[..., None]) / deviations[..., None], axis=1)
    return VisitedRegion(centres, deviations, distances.min(-1), distances.max(-1))
