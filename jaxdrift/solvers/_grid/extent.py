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
from jaxdrift._numerics.arrays import Flag, Matrix, Point, Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import beside, dot, inverse, mesh
from jaxdrift.games._noise import TYPING_ERROR
from jaxdrift.games._terms import Constant
from jaxdrift.solvers._grid.noise_ends import no_ends, noise_ends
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
    """Coefficients are asked only within a box and a ball about the `origin`, and keep their values beyond. Lengths are
    in columns of the `frame`, and the box has a length to each side of each axis."""

    origin: Point
    frame: Matrix
    box: Float[Array, "2 d"]
    radius: Scalar

    def within(self, points: Points) -> Points:
        origin, frame, box, radius = jax.lax.stop_gradient(
            (beside(self.origin, points), self.frame, self.box, self.radius)
        )
        if len(frame) == 1:
            return jnp.clip(points, origin - box[0, 0] * frame[0, 0], origin + box[1, 0] * frame[0, 0])
        offsets = dot(jax.lax.stop_gradient(points) - origin, inverse(frame).T)
        in_box = jnp.clip(offsets, -beside(box[0], offsets), beside(box[1], offsets))
        in_ball = in_box * jnp.minimum(1, radius / jnp.linalg.norm(in_box, axis=-1, keepdims=True))
        return points + dot(in_ball - offsets, frame.T)


class VaryingReach(Reach):
    """Lengths are in deviations that are `widening` times as long as those at the start, along the `stretch` if there
    is one. The `drift` is how much further the sheep get than their noise alone would take them.

    Attributes:
        holds_grid: Whether the grid must not move with the start or the noise. Where the noise ends, the error depends
            on where that falls between two nodes. It is small, but its derivative is not.
        top_speed: The fastest that they drift along each axis.
        sound: For each function, whether it has a legal value wherever it was probed.
    """

    extent: CoefficientLimits
    stretch: Stretch | None
    holds_grid: Flag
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
            (self.extent.box.max() < _FURTHEST if self.stretch is None else ~(furthest > LONGEST_STRETCH))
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
    problem: LimitProblem, forms: Float[Array, "*forms d"], points: Points, time: Scalar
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


def _bounds(problem: LimitProblem, ends: Float[Array, " 2"], region: Scalar) -> Float[Array, " 2"]:
    """On a line, the positions beyond the region that no sheep can pass: there is no noise, and no drift outwards."""
    origin, deviation = problem.origin[0], problem.noise.deviations[0]
    places, outwards = jnp.where(jnp.isfinite(ends), ends, origin), np.array([[-1.0], [1]]) / deviation
    times = jnp.asarray(_PROBE_TIMES, float_type())
    drifts, added, _ = jax.vmap(lambda time: motion_along(problem, outwards, places[:, None], time))(times)
    is_bound = ((drifts + added).max(0) <= epsilon() ** 0.6) & (abs(places - origin) > region * deviation)
    # The loss at the very end counts, unless it is not finite, as log s is not.
    inwards = jnp.where(jnp.isfinite(problem.loss.sample(places[:, None])), 0, epsilon() ** 0.75)
    return jnp.where(is_bound, places + inwards * (origin - places), no_ends())


def _measure_limits(
    problem: LimitProblem, spread: Matrix, region: Point, deviations: float, bounds: Float[Array, " 2"] | None
) -> tuple[CoefficientLimits, Reach]:
    """Follow the furthest paths that matter. A ball holds them well if the drift turns them, and a box if it shears."""
    d, to_axes, least = problem.dimension, inverse(spread), jnp.linalg.norm(region)
    corners = np.array([each for each in itertools.product([-1.0, 0, 1], repeat=d) if any(each)])
    directions = corners / np.linalg.norm(corners, axis=1, keepdims=True)

    def speed_at(offsets: Array, forms: Array, time: Scalar) -> tuple[Array, Array]:
        points = beside(problem.origin, offsets) + dot(offsets, spread.T)
        drift, added, variance = motion_along(problem, forms, points, time)
        return drift + added, jnp.sqrt(variance)

    def on_rays(distances: Array, time: Scalar) -> tuple[Array, Array]:
        return speed_at(distances[..., None] * directions[None], dot(directions, to_axes), time)

    def on_faces(half_widths: Array, time: Scalar) -> tuple[Array, Array]:
        """For each axis, the most at the middles and the corners of the box's two faces."""
        on_face = np.stack([corners[corners[:, axis] != 0] for axis in range(d)])
        forms = np.einsum("aca->ac", on_face)[..., None] * to_axes[:, None]
        speeds, noises = speed_at(half_widths[:, None, None] * on_face[None], forms, time)
        return speeds.max(-1), noises.max(-1)

    def excursion(growth: Scalar, _: None) -> tuple[Scalar, tuple[CoefficientLimits, Reach]]:
        # The loss's growth decides how rare a path can matter, and those paths decide where the growth is measured.
        distances = furthest_excursion(on_rays, jnp.full(len(directions), least), deviations + growth)
        distances = jnp.minimum(distances, _FURTHEST)
        box = distances[:, None]
        if d > 1:
            box = jnp.tile(jnp.fmin(furthest_excursion(on_faces, region, deviations + growth), distances.max()), (2, 1))
        scales = jnp.maximum((box.max(0) - least) / (deviations + growth), 1)
        reach = measure_reach(
            problem,
            to_axes=to_axes,
            rays=scales[:, None] * spread.T,
            total_drift=jnp.zeros(()),
            deviations=deviations,
            flat=False,
            bounds=bounds,
        )
        return jnp.clip(reach.growth, 1, 16), (CoefficientLimits(problem.origin, spread, box, distances.max()), reach)

    extent, reach = jax.tree.map(lambda rounds: rounds[-1], jax.lax.scan(excursion, 1 + 0 * least, length=2)[1])
    return extent, dataclasses.replace(reach, growth=jnp.maximum(reach.growth, 1))


def measure_varying(
    problem: LimitProblem, spread: Matrix, region: Point, deviations: float, *, holds_speed: bool
) -> VaryingReach:
    """`region` is its half-width in columns of `spread`. If the domain `holds_speed`, it is wider than the fastest
    drift, as an upwind scheme's time step needs."""
    d, to_axes = problem.dimension, inverse(spread)
    bounds, holds_grid = None, jnp.zeros((), bool)
    if d == 1 and "diffusion" in problem.functions:
        ends = noise_ends(problem)
        bounds, nearest = _bounds(problem, ends, region[0]), abs(ends - problem.origin).min() / spread[0, 0]
        # A grid that is held takes differences about the start, which must not cross an end or a place to stop.
        holds_grid = (nearest > 0.03) & (nearest < np.inf) & (not problem.adversary_stops)
    extent, reach = _measure_limits(problem, spread, region, deviations, bounds)

    # The probes are closest where most sheep are.
    even = np.linspace(-1, 1, _PROBES[d])[None]
    lines = jnp.sinh(even * jnp.arcsinh(jnp.where(even < 0, extent.box[0, :, None], extent.box[1, :, None]) / 2)) * 2
    probes = extent.within(problem.origin[None] + dot(mesh(list(lines)).reshape(-1, d), spread.T))
    times = jnp.asarray(_PROBE_TIMES if problem.varies_in("t") else [0.5])
    along_axes = jnp.broadcast_to(probes[:, None], (len(probes), d, d))
    drifts, added, variances = jax.vmap(lambda time: motion_along(problem, to_axes, along_axes, time))(times)
    speeds, widths = (abs(drifts) + added).max(0), jnp.sqrt(variances.max(0))
    sound = {
        name: is_sound(name, jax.vmap(each.sample, (None, 0))(probes, times))
        for name, each in problem.functions.items()
    }

    stretch, widening, distances = None, jnp.ones(()), extent.box
    if bounds is not None:
        # Where the noise dies away, cells must still be wide enough for the drift, and of some width.
        widths = jnp.maximum(jnp.maximum(widths, speeds / 8), 0.03)[:, 0]
        stretch, widening = fit_stretch(problem.origin[0], spread[0, 0], probes[:, 0], widths * spread[0, 0], bounds)
        coordinates = (stretch.roughly(probes[:, 0]) - problem.origin[0]) / spread[0, 0]
        speeds = speeds[1:] * (jnp.diff(coordinates) / jnp.maximum(jnp.diff(lines[0]), epsilon()))[:, None]
        distances, widening = abs(coordinates), 1.03 * widening
    elif "diffusion" in sound:
        widening = 1.03 * widths.max()
    top_speed = speeds.max(0) / widening
    drift = jnp.maximum(
        distances.max(0) / widening - region - deviations - reach.growth, top_speed if holds_speed else 0
    )
    return VaryingReach(
        **vars(dataclasses.replace(reach, drift=drift, deviations=deviations)),
        extent=extent,
        stretch=stretch,
        holds_grid=holds_grid,
        widening=widening,
        top_speed=top_speed,
        sound=sound,
    )
