"""What jaxdrift is measured against. Each baseline is a function from an array of δ to the values at the start."""

import ctypes
import itertools
import subprocess
import tempfile
from functools import cache, partial, reduce
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

TRIANGLE = np.array([[0, 1], [3**0.5 / 2, -0.5], [-(3**0.5) / 2, -0.5]])
LOW, HIGH, LOW_COST, HIGH_COST = -0.62, 1.24, 1.0, 3.0
RADIUS = 0.93

_C_FLAGS = "-O3 -march=native -mprefer-vector-width=512 -fno-math-errno -fopenmp -shared -fPIC"
_HALF_WIDTH = 4
_SMOOTHING_CELLS = 0.8


def lattice_loss(dimension, rounds):
    """The two-sided loss on the line, or the ball in the plane, at every point that sheep can reach."""
    if dimension == 1:
        s = (2 * np.arange(rounds + 1) - rounds) / np.sqrt(rounds)
        return LOW_COST * (s < LOW) + HIGH_COST * (s > HIGH)
    i, j = np.mgrid[: rounds + 1, : rounds + 1]
    return 1.0 * (np.linalg.norm(np.stack([rounds - i - j, i, j], -1) @ TRIANGLE / np.sqrt(rounds), axis=-1) > RADIUS)


def plain_vmap(final_loss):
    """Recursion (5) as one loop over the whole array, under vmap and jit."""
    rounds = len(final_loss) - 1

    def play_round(phi, pull):
        if phi.ndim == 1:
            up = jnp.roll(phi, -1)
            return (phi + up) / 2 - pull * jnp.abs(up - phi) / 2
        a, b = jnp.roll(phi, -1, 0) - phi, jnp.roll(phi, -1, 1) - phi
        return phi + (a + b) / 3 - pull * 2 / 3 * jnp.sqrt(a * a - a * b + b * b)

    def value(delta):
        pull = delta / rounds**0.5
        return jax.lax.fori_loop(0, rounds, lambda _, phi: play_round(phi, pull), jnp.asarray(final_loss)).ravel()[0]

    return jax.jit(jax.vmap(value))


@cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "recursion.so"
        subprocess.run(
            ["cc", *_C_FLAGS.split(), Path(__file__).with_name("recursion.c"), "-o", built, "-lm"], check=True
        )
        return ctypes.CDLL(str(built))


def compiled_c(final_loss):
    """Recursion (5) in vectorised C, on every core."""
    kernel = _library().line if final_loss.ndim == 1 else _library().plane

    def values(deltas):
        result = np.empty_like(deltas)
        kernel(len(deltas), len(final_loss) - 1, deltas.ctypes, final_loss.ctypes, result.ctypes)
        return result

    return values


def _smoothed_loss(dimension, n, edges):
    s, width = jnp.arange(-_HALF_WIDTH * n, _HALF_WIDTH * n + 1) / n, _SMOOTHING_CELLS / n
    if dimension == 1:
        return LOW_COST * ndtr((edges[0] - s) / width) + HIGH_COST * ndtr((s - edges[1]) / width)
    return ndtr((jnp.hypot(s[:, None], s) - RADIUS) / width)


def by_diffrax(dimension, n, delta, edges):
    """PDE (12) as an expert would tune it: centred differences, Euler steps at the stability limit, a tight domain."""
    import diffrax

    def rate(p):
        if dimension == 1:
            return n * n / 2 * (p[2:] - 2 * p[1:-1] + p[:-2]) - n / 2 * delta * jnp.abs(p[2:] - p[:-2])
        east, west, north, south = p[2:, 1:-1], p[:-2, 1:-1], p[1:-1, 2:], p[1:-1, :-2]
        spread = n * n / 4 * (east + west + north + south - 4 * p[1:-1, 1:-1])
        return spread - n / 2 * delta * jnp.sqrt((east - west) ** 2 + (north - south) ** 2)

    steps = 21 * n * n // 20
    term = diffrax.ODETerm(lambda t, phi, _: rate(jnp.pad(phi, 1, mode="edge")))
    solution = diffrax.diffeqsolve(
        term, diffrax.Euler(), 0, 1, 1 / steps, _smoothed_loss(dimension, n, edges), max_steps=steps + 1
    )
    return solution.ys[0][(_HALF_WIDTH * n,) * dimension]


def by_hj_reachability(dimension, n, delta, edges):
    """The same scheme in a library with no diffusion term: its Lax–Friedrichs viscosity is set to stand in for one."""
    import hj_reachability as hj

    class Drift:
        def hamiltonian(self, state, time, value, slope):
            return -delta * jnp.linalg.norm(slope)

        def partial_max_magnitudes(self, state, time, value, slope_box):
            return jnp.full(dimension, n / dimension)

    loss, corner = _smoothed_loss(dimension, n, edges), np.full(dimension, float(_HALF_WIDTH))
    walls = (lambda values, width: jnp.pad(values, width, mode="edge"),) * dimension
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(hj.sets.Box(-corner, corner), loss.shape, walls)
    settings = hj.SolverSettings.with_accuracy("low", CFL_number=20 / 21)
    return hj.step(settings, Drift(), grid, 0.0, loss, -1.0, progress_bar=False)[(_HALF_WIDTH * n,) * dimension]


@cache
def _batched(peer, dimension, n):
    return jax.jit(jax.vmap(partial(peer, dimension, n), (0, None)))


def extrapolated(peer, dimension, n, edges=(LOW, HIGH)):
    """Richardson extrapolation of a peer from n/2 and n cells to the unit."""
    fine, coarse = (_batched(peer, dimension, cells) for cells in (n, n // 2))
    return lambda deltas: (4 * fine(deltas, edges) - coarse(deltas, edges)) / 3


def numpy_experts(steps, rounds):
    """The regret in NumPy: each round takes the best vertex of the distributions on the steps that have mean 0."""
    d, vertices = steps.shape[1], set()
    for subset in map(list, itertools.combinations(range(len(steps)), d + 1)):
        matrix = np.vstack([np.ones(d + 1), steps[subset].T])
        if abs(np.linalg.det(matrix)) > 0.5 and (chances := np.linalg.inv(matrix)[:, 0]).min() > -1e-12:
            vertices.add(tuple((i, round(p, 14)) for i, p in zip(subset, chances, strict=True) if p > 1e-12))

    def value():
        phi = np.maximum(np.indices((2 * rounds + 1,) * d).max(0) - rounds, 0.0)
        for _ in range(rounds):
            moved = [phi[tuple(slice(1 + z, len(phi) - 1 + z) for z in step)] for step in steps]
            phi = reduce(np.maximum, (sum(p * moved[i] for i, p in vertex) for vertex in vertices))
        return phi.item()

    return value


def python_classes(classes, rounds, delta):
    """The plurality game with the 2-norm, by a memoised recursion on the sorted votes of the rivals."""

    @cache
    def potential(left, rivals):
        if left == 0:
            return float(rounds - sum(rivals) <= rivals[0])
        following = [(1, potential(left - 1, rivals))]
        for votes in set(rivals):
            first = rivals.index(votes)
            following.append(
                (rivals.count(votes), potential(left - 1, (*rivals[:first], votes + 1, *rivals[first + 1 :])))
            )
        mean = sum(count * each for count, each in following) / classes
        return mean - delta * (sum(count * (each - mean) ** 2 for count, each in following) * (1 - 1 / classes)) ** 0.5

    return potential(rounds, (0,) * (classes - 1))
