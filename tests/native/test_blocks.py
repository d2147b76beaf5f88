"""Every one of a GPU's kernels on CPU threads, on the chip and off it. scripts/sanitize runs these under the
sanitizers, so they compile no loop in JAX; test_kernels.py compares them with that."""

import functools
import shutil

import jax
import numpy as np
import pytest

from jaxdrift._native import cuda
from jaxdrift._native.primitive import Kernel, LoopBounds, native_march
from jaxdrift._native.target import dimension_of
from tests.native.stand_in import on_threads

pytestmark = [pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler"), pytest.mark.usefixtures("on_cpu")]
FIELDS = {"line round": 2, "line stencil": 3, "softened line stencil": 4}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("rule", cuda.RULES)
def test_both_memories_give_one_answer_and_the_adjoint_is_the_tangents_transpose(rule, dtype):
    games, width, steps, dimension, random = 3, 13, 7, dimension_of(rule), np.random.default_rng(0)
    corner, cone = (-2, [0.4, 2, np.inf, np.inf]) if "round" in rule else (-6, [0, 6, 6, 0])
    bounds = LoopBounds(np.array([2, steps]), np.array([3, steps]), np.full((3, dimension), corner), [cone] * dimension)
    shapes = (games, *[width] * dimension), (games, 2, FIELDS.get(rule, 7))
    inputs, changes = ([random.uniform(0, 0.2, shape).astype(dtype) for shape in shapes] for _ in range(2))

    def everything(on_chip):
        loop = jax.vmap(functools.partial(native_march, Kernel(on_threads(on_chip), rule, steps, None), bounds))
        snapshots, linear = jax.linearize(loop, *inputs)
        return snapshots, linear(*changes), *jax.linear_transpose(linear, *inputs)(snapshots)

    on_chip, off_chip = jax.tree.map(np.asarray, jax.jit(lambda: (everything(True), everything(False)))())
    for one, other in zip(on_chip, off_chip, strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_array_equal(one, other)
    snapshots, tangent, *adjoint = on_chip
    expected = pytest.approx(np.vdot(snapshots, tangent), rel=1000 * float(np.finfo(dtype).eps))
    assert sum(map(np.vdot, adjoint, changes)) == expected
