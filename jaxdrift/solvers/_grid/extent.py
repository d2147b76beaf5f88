"""Where the sheep can go, if their motion varies with position or time, and what the coefficients are like there."""

import dataclasses
import itertools
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach, furthest_excursion, measure_reach
from jaxdrift._numerics.arrays import Flag, Matrix, Point, Scalar, epsilon
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import beside, dot, inverse, mesh
from jaxdrift.games._noise import TYPING_ERROR
from jaxdrift.games._terms import Constant
from jaxdrift.solvers._grid.stretch import LONGEST_STRETCH, Stretch, fit_stretch

Points = Float[Array, "*batch d"]

# By dimension: the probes along each axis.
_PROBES = {1: 257, 2: 25, 3: 9}
_PROBE_TIMES = np.arange(0.5, 32) / 32
# Beyond this many deviations, a grid's cells would be wider than the sheep's spread.
_FURTHEST = 1e4
# The noise may be this many times as wide elsewhere as at the start, unless cells can follow it.
_WIDEST_NOISE = 12.0


class CoefficientLimits(eqx.Module):
    """Coefficients are asked only within `limits` of the `origin`, and keep their values beyond. The limits are in
    columns of the `frame`: one to each side on a line, and otherwise a radius, twice."""

    origin: Point
    frame: Matrix
    limits: Float[Array, " 2"]

    def within(self, points: Points) -> Points:
        origin, frame, limits = jax.lax.stop_gradient((beside(self.origin, points), self.frame, self.limits))
        if len(frame) == 1:
            return jnp.clip(points, origin - limits[0] * frame[0, 0], origin + limits[1] * frame[0, 0])
        radii = jnp.linalg.norm(dot(jax.lax.stop_gradient(points) - origin, inverse(frame).T), axis=-1, keepdims=True)
        return jnp.where(radii > limits[1], origin + (points - origin) * limits[1] / jnp.maximum(radii, 1), points)


class VaryingReach(Reach):
    """Lengths are in deviations that are `widening` times as long as those at the start, along the `stretch` if there
    is one. The `drift` is how much further the sheep get than their noise alone would take them.

    Attributes:
        top_speed: The fastest that they drift along each axis.
        sound: For each function, whether it has a legal value wherever it was probed.
    """

    extent: CoefficientLimits
    stretch: Stretch | None
    widening: Scalar
    top_speed: Point
    sound: dict[str, Flag]

    @property
    def speed(self) -> Point:
        return self.top_speed

    def checks(self) -> Iterator[Check]:
        is_degenerate = "diffusion" in self.sound and not_definite(self.extent.frame)
        yield Check(
            ~jnp.asarray(is_degenerate),
            "diffusion must be finite and positive definite at the start, or have such a sum if it is a list",
        )
        yield from soundness_checks(self.sound)
        furthest = self.half_width(0.0).max()
        yield Check(
            (self.extent.limits.max() < _FURTHEST if self.stretch is None else ~(furthest > LONGEST_STRETCH))
            | (self.growth == np.inf),
            (
                "the drift or the diffusion grows so fast that sheep get too far for any grid; bound it, or solve in "
                "other coordinates, such as the logarithm of s"
            ),
        )
        yield Check(
            self.widening <= _WIDEST_NOISE,
            "diffusion is too stiff: where the sheep can go, its deviation is {:.3g} times that at the start, and the "
            f"limit is {_WIDEST_NOISE:g}; bound it, or solve in other coordinates",
            numbers=(self.widening,),
        )
        yield from super().checks()


def not_definite(frame: Matrix) -> Flag:
    return ~((jnp.diagonal(frame) > 0).all() & jnp.isfinite(frame).all())


def is_sound(name: str, values: Array) -> Flag:
    """Whether these values of the named coefficient are legal."""
    is_legal = jnp.isfinite(values := jax.lax.stop_gradient(values))
    if name == "delta" or (name == "diffusion" and values.shape[-1] == 1):
        return (is_legal & (values >= 0)).all()
    if name != "diffusion":
        return is_legal.all()
    # A symmetric matrix has no negative eigenvalue if none of its principal minors is negative.
    d, size = values.shape[-1], abs(values).max((-2, -1), keepdims=True)
    scaled, slack = values / jnp.where(size > 0, size, 1), max(TYPING_ERROR, 64 * epsilon())
    minors = [scaled[..., i, i] for i in range(d)]
    minors += [minors[i] * minors[j] - scaled[..., i, j] ** 2 for i, j in itertools.combinations(range(d), 2)]
    minors += [(scaled[..., 0, :] * jnp.cross(scaled[..., 1, :], scaled[..., 2, :])).sum(-1)] if d == 3 else []
    return (is_legal & (abs(scaled - scaled.mT) <= slack)).all() & (jnp.stack(minors) >= -slack).all()


def soundness_checks(sound: dict[str, Flag]) -> Iterator[Check]:
    faults = {"delta": "negative, ", "diffusion": "negative, asymmetric, "}
    for name, passed in sound.items():
        fault = f"{faults.get(name, '')}NaN or infinite"
        yield Check(passed, f"{name} is {fault} at a point that sheep can reach; define it there too")


def motion_along(
    problem: LimitProblem, forms: Float[Array, "count d"], points: Points, time: Scalar
) -> tuple[Array, Array, Array]:
    """For linear `forms` that broadcast against the points: the known drift of each, the most that δ adds to that, and
    the greatest variance."""
    delta = problem.delta if problem.delta.is_function else Constant(problem.scheduled_delta.peak())
    deltas = delta.sample(points, time)
    drifts = (problem.drift or Constant(0 * problem.origin)).sample(points, time).reshape(points.shape)
    diffusions = problem.functions.get("diffusion", Constant(problem.noise.matrices)).sample(points, time)
    diffusions = diffusions.reshape(*points.shape[:-1], -1, problem.dimension, problem.dimension)
    forms = jnp.broadcast_to(forms, points.shape)
    variances = (diffusions * forms[..., None, :, None] * forms[..., None, None, :]).sum((-2, -1)).max(-1)
    return (forms * drifts).sum(-1), deltas * problem.norm.either_way(forms), variances


def measure_varying(
    problem: LimitProblem, spread: Matrix, region: Point, deviations: float, *, holds_speed: bool
) -> VaryingReach:
    """`region` is its half-width in columns of `spread`. If the domain `holds_speed`, it is wider than the fastest
    drift, as an upwind scheme's time step needs."""
    d, to_axes = problem.dimension, inverse(spread)
    directions = np.array([each for each in itertools.product([-1.0, 0, 1], repeat=d) if any(each)])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    rays, forms, least = dot(directions, spread.T), dot(directions, to_axes), jnp.linalg.norm(region)

    def speed(distances: Array, time: Scalar) -> tuple[Array, Array]:
        drift, added, variance = motion_along(
            problem, forms, problem.origin[None, None] + distances[..., None] * rays[None], time
        )
        return drift + added, jnp.sqrt(variance)

    def excursion(growth: Scalar, _: None) -> tuple[Scalar, tuple[Array, Reach]]:
        # The loss's growth decides how rare a path can matter, and those paths decide where the growth is measured.
        distances = furthest_excursion(speed, jnp.full(len(rays), least), deviations + growth)
        scale = jnp.clip((distances.max() - least) / (deviations + growth), 1, _FURTHEST)
        reach = measure_reach(
            problem,
            to_axes=to_axes,
            rays=scale * spread.T,
            total_drift=jnp.zeros(()),
            deviations=deviations,
            flat=False,
        )
        return jnp.clip(reach.growth, 1, 16), (distances if d == 1 else jnp.full(2, distances.max()), reach)

    limits, reach = jax.tree.map(lambda rounds: rounds[-1], jax.lax.scan(excursion, 1 + 0 * least, length=2)[1])
    reach = dataclasses.replace(reach, growth=jnp.maximum(reach.growth, 1))
    extent = CoefficientLimits(problem.origin, spread, jnp.minimum(limits, _FURTHEST))

    # The probes are closest where most sheep are.
    even = np.linspace(-1, 1, _PROBES[d])
    line = jnp.sinh(even * jnp.arcsinh(jnp.where(even < 0, extent.limits[0], extent.limits[1]) / 2)) * 2
    probes = extent.within(problem.origin[None] + dot(mesh([line] * d).reshape(-1, d), spread.T))
    times = jnp.asarray(_PROBE_TIMES if problem.varies_in("t") else [0.5])
    along_axes = jnp.broadcast_to(probes[:, None], (len(probes), d, d))
    drifts, added, variances = jax.vmap(lambda time: motion_along(problem, to_axes, along_axes, time))(times)
    speeds, widths = (abs(drifts) + added).max(0), jnp.sqrt(variances.max(0))
    sound = {
        name: is_sound(name, jax.vmap(each.sample, (None, 0))(probes, times))
        for name, each in problem.functions.items()
    }

    stretch, widening, distances = None, jnp.ones(()), extent.limits
    if "diffusion" in sound and d == 1:
        # Where the noise dies away, cells must still be wide enough for the drift, and of some width.
        widths = jnp.maximum(jnp.maximum(widths, speeds / 8), 0.03)[:, 0]
        stretch, widening = fit_stretch(problem.origin[0], spread[0, 0], probes[:, 0], widths * spread[0, 0])
        coordinates = (stretch.roughly(probes[:, 0]) - problem.origin[0]) / spread[0, 0]
        speeds = speeds[1:] * (jnp.diff(coordinates) / jnp.maximum(jnp.diff(line), epsilon()))[:, None]
        distances, widening = abs(coordinates), 1.03 * widening
    elif "diffusion" in sound:
        widening = 1.03 * widths.max()
    top_speed = speeds.max(0) / widening
    drift = jnp.maximum(
        distances.max() / widening - region - deviations - reach.growth, top_speed if holds_speed else 0
    )
    return VaryingReach(
        **vars(reach) | {"drift": drift, "deviations": deviations},
        extent=extent,
        stretch=stretch,
        widening=widening,
        top_speed=top_speed,
        sound=sound,
    )
