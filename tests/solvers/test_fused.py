import jax
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift.solvers import Recursion


def value(delta, fused, rounds=1301):
    game = jd.Game(loss=jd.losses.PiecewiseConstant([-0.5, 1], [1, 0, 3]), delta=delta)
    return jd.value(game.discretize(rounds), Recursion(band=np.inf, fused=fused))


def test_the_interpreted_kernel_equals_the_plain_path_over_several_tiles():
    deltas = np.array([0, 0.7, 3])
    fused, plain = (jax.vmap(lambda delta, on=on: value(delta, on))(deltas) for on in (True, False))
    np.testing.assert_allclose(fused, plain, rtol=1e-13)


def test_gradients_work_with_the_kernel_on():
    assert jax.grad(value)(0.7, True, 41) == pytest.approx(float(jax.grad(value)(0.7, False, 41)), rel=1e-13)


@pytest.mark.parametrize("x64", [False, True])
def test_the_kernel_lowers_for_cuda(x64):
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
    with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        traced = jax.jit(jax.vmap(lambda delta: value(delta, True))).trace(np.ones(4))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
