"""Queries on a sampled game."""

from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._core.potential import LimitPotential
from jaxdrift._numerics.arrays import Flag, Point, Scalar, real, show
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import without_derivative
from jaxdrift._numerics.linear import dot
from jaxdrift.solvers._sampled.control import Control, as_float32, times_of
from jaxdrift.solvers._sampled.evaluation import STEPS, Evaluation
from jaxdrift.solvers._sampled.network import Fit
from jaxdrift.solvers._sampled.sensitivities import hidden_jumps


class NetworkPotential(LimitPotential):
    """Only the value has derivatives in the game, which are those of the zero `sensitivity`."""

    control: Control
    fit: Fit
    evaluation: Evaluation
    sensitivity: Scalar

    def value(self) -> Scalar:
        return self.evaluation.value + self.sensitivity

    def _place(self, point: Point) -> Float[Array, " axes"]:
        return dot(self.control.inverse, as_float32(point - self.control.problem.origin))

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        def fitted(place: Float[Array, " axes"], theta: Scalar) -> Scalar:
            return self.fit.level + self.fit.scale * real(self.fit.standardised(self.control, place[:, None], theta)[0])

        place = self._place(point)
        correction = self.evaluation.value - fitted(jnp.zeros_like(place), jnp.ones(()))
        return fitted(place, theta) + theta * correction + without_derivative(self.problem)

    def drift(self, point: Point, time: Scalar) -> Point:
        return self.problem.delta(point, time) * self.problem.norm.gradient(self.weights(point, time))

    def error(self, point: Point, time: Scalar) -> Scalar:
        """Away from the start there is only the network, whose error is within the residual."""
        is_start = (point == self.problem.origin).all() & (time == 0)
        return self.evaluation.error + jnp.where(is_start, 0, self.evaluation.residual)

    def tolerance(self, potential: Scalar) -> Scalar:
        """A tenth of the value, or a share of the payoffs' deviation, which is small for a loss that may grow."""
        share = 0.1 if self.problem.payments.facts.is_flat_far_away else 0.01
        return jnp.maximum(0.1 * abs(potential), share * self.fit.scale)

    def region_check(self, point: Point, time: Scalar) -> Check:
        is_visited = self.evaluation.visited.holds(self._place(point), time, times_of(STEPS))
        return Check(
            is_visited | ((time >= 1) & jnp.isfinite(point).all()),
            lambda: (
                f"s = {show(point.squeeze())} is far from where the sheep went at t = {show(time)}, so Sampled knows "
                "nothing of it; solve a game that starts there"
            ),
        )

    def nodes(self, time: Scalar) -> Float[Array, "1 d"]:
        if self.request.region:
            raise ValueError("Sampled answers only where the sheep went, and not on a grid over a region")
        return self.problem.origin[None]

    def extent(self) -> Float[Array, "2 d"]:
        return jnp.tile(self.nodes(jnp.zeros(())), (2, 1))

    def checks(self) -> Iterator[Check]:
        yield Check(
            self.evaluation.is_finite | ~jnp.isfinite(self.fit.level + self.fit.scale),
            "where the sheep go, delta is negative, or delta, the drift or the loss is not finite or too stiff",
        )
        is_constant = "s" not in self.problem.payments.traced(self.problem.dimension).reads
        yield Check(
            self.evaluation.is_varied | jnp.isnan(self.evaluation.value) | is_constant,
            (
                "every sampled path met the same loss, so Sampled cannot tell where a better drift would lead; start "
                "nearer to where the loss changes, or give it a slope"
            ),
            Status.BAD_LOSS,
        )

    def differentiable_in_loss(self) -> Flag:
        return jnp.asarray(not hidden_jumps(self.control.problem)[1])
