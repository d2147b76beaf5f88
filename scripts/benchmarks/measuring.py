"""What the benchmarks share: the workloads' games, a clock, and the name of the machine."""

import os
import platform
import resource
import time
from pathlib import Path

import baselines
import jax

import jaxdrift as jd


def workload_game(dimension, edges=(baselines.LOW, baselines.HIGH)):
    if dimension == 2:
        return jd.Game(loss=jd.losses.Ball(baselines.RADIUS), delta=1, steps=jd.steps.triangle())
    costs = [baselines.LOW_COST, 0, baselines.HIGH_COST]
    return jd.Game(loss=jd.losses.PiecewiseConstant(edges, costs), delta=1)


def swept(game, solver=None, atol=None, **axes):
    """A function from an array of δ to the values, through `jd.sweep`."""

    def values(deltas):
        result = jd.sweep(game, {"delta": deltas} | axes, solver=solver, atol=atol, progress=False)
        return result["value"].values.ravel()

    return values


def seconds(function, *arguments, repeats=5):
    """The best of several runs, or of as many as begin within 20 seconds. The caller warms the function up."""
    times = []
    while len(times) < repeats and sum(times) < 20:
        began = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - began)
    return min(times)


def in_turns(ours, peer, *arguments):
    """The best time of each. They take turns for some seconds, so that a slow spell of the machine falls on both."""
    times, began = [], time.perf_counter()
    while time.perf_counter() - began < 8:
        times.append([seconds(ours, *arguments), seconds(peer, *arguments, repeats=1)])
    return tuple(map(min, zip(*times, strict=True)))


def peak_gigabytes():
    """The most memory that this process has held. Linux counts it in kB, and macOS in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if platform.system() == "Darwin" else 1e6)


def machine():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    device = jax.devices()[0]
    card = "" if device.platform == "cpu" else f"{device.device_kind}, "
    return f"{card}{processor}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}"
