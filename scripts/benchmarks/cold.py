"""Measurements in a new process with no compilation cache."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

_TIMED = """
import time, jax, jax.numpy as jnp, jaxdrift as jd
jnp.ones(1).block_until_ready()
began = time.perf_counter()
two_sided = lambda: jd.Game(loss=jd.losses.PiecewiseConstant([-0.7, 1.1], [1.0, 0.0, 2.0]), delta=1.0)
own = lambda: jd.Game(loss=lambda s: jnp.sin(3 * s) + 0.2 * s**2, delta=1.0)
ball = lambda: jd.Game(loss=jd.losses.Ball(0.93), delta=1.0, diffusion=[[0.5, 0], [0, 0.5]])
jax.block_until_ready({})
print(time.perf_counter() - began)
"""
FIRST_CALLS = {
    "recursion, gradient": "jax.grad(jd.value)(two_sided().discretize(1001))",
    "two-sided, value": "jd.value(two_sided())",
    "two-sided, gradient": "jax.grad(jd.value)(two_sided())",
    "own loss, weights": "jd.solve(own(), times=[0.5]).weights(0.3, 0.5)",
    "own loss, gradient": "jax.grad(jd.value)(own())",
    "ball, value": "jd.value(ball(), jd.solvers.HighOrder())",
    "ball, gradient": "jax.grad(jd.value)(ball(), jd.solvers.HighOrder())",
    "a million sheep": "jd.play(two_sided().discretize(100), sheep=10**6, key=jax.random.key(0))",
}

_WARM = """
import os
if {cores}:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
import time, jax, jaxdrift as jd
plane = jd.Game(loss=jd.losses.Ball(0.93), delta=1.0, steps=jd.steps.triangle())
line = jd.Game(loss=jd.losses.Interval(1.0), delta=1.0)
choice = jd.Game(loss=jd.losses.Interval(1.0), delta=1.0, diffusion=[[[0.25]], [[1.0]]])
times = []
while len(times) < 2 or sum(times[1:]) < 2:
    began = time.perf_counter()
    jax.block_until_ready({call})
    times.append(time.perf_counter() - began)
print(min(times))
"""
LARGE_GAMES = {
    "a plane of 5,000 rounds": "jd.value(plane.discretize(5000))",
    "the gradient for 2,000": "jax.grad(jd.value)(plane.discretize(2000))",
    "a line of 300,000 rounds": "jd.value(line.discretize(300_000))",
}
CHOICES_OF_VARIANCE = {"value": "jd.value(choice)", "gradient": "jax.grad(jd.value)(choice)"}

_GRADIENT = """
import timeit, jax, numpy as np, jaxdrift as jd
knots = np.linspace(-4, 4, 64)
game = lambda x: jd.Game(loss=jd.losses.PiecewiseLinear(knots, x[1:]), delta=x[0]).discretize(20_001)
value = jax.jit(lambda x: jd.value(game(x)))
slopes = jax.jit(jax.grad(value))
x, direction = np.append(1, np.minimum(knots**2, 2) + 0.1 * knots), np.random.default_rng(0).normal(size=65)
difference = (value(x + 1e-7 * direction) - value(x - 1e-7 * direction)) / 2e-7
np.testing.assert_allclose(slopes(x) @ direction, difference, rtol=1e-5)
times = [[timeit.timeit(lambda: f(x).block_until_ready(), number=1) for f in (value, slopes)] for _ in range(30)]
print(*np.min(times, 0))
"""


def _python(*arguments):
    settings = {"JAX_ENABLE_X64": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    done = subprocess.run([sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def first_call(call):
    """Seconds to the answer, without the import."""
    return float(_python("-c", _TIMED.format(call)))


def warm_call(call, cores=None):
    return float(_python("-c", _WARM.format(call=call, cores=cores)))


def gradient_seconds():
    """The warm value and gradient at 20,001 rounds."""
    return tuple(map(float, _python("-c", _GRADIENT).split()))


def main_job():
    began = time.perf_counter()
    _python("-m", "jaxdrift", "sweep", ROOT / "scripts" / "main_job.toml")
    return time.perf_counter() - began
