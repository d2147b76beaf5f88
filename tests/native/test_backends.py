"""The choice of back end, through the public interface."""

import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses
from jaxdrift._cli.app import main
from jaxdrift._native import cpu
from jaxdrift.solvers import ExplicitUpwind, HighOrder, Recursion
from tests import oracles

pytestmark = [pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler"), pytest.mark.usefixtures("on_cpu")]

TWO_SIDED = jd.Game(loss=losses.PiecewiseConstant([-0.5, 1], [1, 0, 3]), delta=1, start=0.1)
TILTED = jd.Game(loss=losses.PiecewiseLinear([-1, 0.2, 2], [2, 0, 1]), delta=1.5, diffusion=0.8)
PLANE = jd.Game(loss=losses.ClippedSquare(1.3), delta=0.7, steps=jd.steps.triangle(), norm=1, start=[0.1, 0.3])
CHOICE = jd.Game(loss=TWO_SIDED.loss, delta=1.5, diffusion=[[[0.3]], [[1]]], start=0.2)
UNEVEN = jd.DiscreteGame(loss=losses.Exponential(0.02), delta=0.05, rounds=1201, steps=[-1, 3])


def flat(tree):
    return np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("game", "solver", "time"),
    [
        (UNEVEN, lambda backend: Recursion(backend=backend), 0),
        (TILTED.discretize(2501), lambda backend: Recursion(24, backend=backend), 1200),
        (PLANE.discretize(401), lambda backend: Recursion(6.5, backend=backend), 0),
        (TILTED, lambda backend: HighOrder(105, backend=backend), 0.37),
        (CHOICE, lambda backend: HighOrder(449, backend=backend), 0),
        (PLANE, lambda backend: ExplicitUpwind(23, backend=backend), 0.5),
    ],
    ids=["uneven steps", "later round", "plane", "HighOrder", "choice", "ExplicitUpwind"],
)
def test_queries_and_their_gradients_differ_only_by_rounding(game, solver, time):
    def answers(game, backend):
        solution = jd.solve(game, solver(backend), times=[time], region=0.5)
        result = solution.potential(game.start, time) + solution.weights(game.start, time).sum()
        return result, solution.value

    native, plain = (
        flat(jax.jit(jax.value_and_grad(answers, has_aux=True), static_argnums=1)(game, each))
        for each in ("native", "jax")
    )
    assert np.isfinite(plain).all()
    np.testing.assert_allclose(native, plain, rtol=1e-9, atol=1e-10)


@pytest.mark.exhaustive
def test_first_derivatives_are_native_and_the_second_goes_through_jax():
    def value(delta, backend="native"):
        return jd.value(jd.Game(loss=losses.Square(), delta=delta).discretize(50), Recursion(backend=backend))

    for derivative in (jax.grad, jax.jacfwd):
        text = jax.jit(jax.vmap(derivative(value))).lower(np.ones(3)).as_text()
        assert "jaxdrift_" in text
        assert "stablehlo.while" not in text
    assert jax.hessian(value)(0.7) == pytest.approx(oracles.central_difference(jax.grad(value), 0.7), rel=1e-7)


def test_interleaved_games_equal_games_alone():
    deltas = np.linspace(0, 3, 70)
    together = jax.vmap(lambda delta: jd.value(jd.Game(loss=TWO_SIDED.loss, delta=delta).discretize(801)))(deltas)
    expected = [oracles.line_recursion(lambda s: 1.0 * (s < -0.5) + 3 * (s > 1), delta, 801) for delta in deltas]
    np.testing.assert_allclose(together, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("game", "solver", "reason"),
    [
        (jd.DiscreteGame(loss=losses.ZeroOne(), delta=0, rounds=3, steps=[-1, 0, 1]), Recursion, "3 steps in d=1"),
        (jd.Game(loss=losses.Ball(1), delta=1, diffusion=np.eye(3)), HighOrder, "d=3"),
        (jd.Game(loss=losses.Ball(1), delta=1, diffusion=np.eye(2), norm=3), ExplicitUpwind, "norm is 3"),
    ],
)
def test_native_says_why_there_is_no_kernel(game, solver, reason):
    with pytest.raises(ValueError, match=reason):
        jd.value(game, solver(backend="native"))
    with pytest.raises(ValueError, match="backend must be"):
        solver(backend="gpu")


def test_with_no_kernels_everything_runs_on_jax(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "installed_builds", list)
    monkeypatch.setattr(cpu, "libraries", cpu.libraries.__wrapped__)
    game = jd.Game(loss=losses.Interval(1), delta=1).discretize(100)
    assert jd.value(game, Recursion()) == pytest.approx(0.0683816, abs=1e-7)
    with pytest.raises(ValueError, match=r"C\+\+ compiler"):
        jd.value(game, Recursion(backend="native"))
    with pytest.raises(SystemExit):
        main(["--version"])
    assert "native kernels: none" in capsys.readouterr().out


def test_a_cpu_kernel_is_left_out_of_a_program_for_a_gpu():
    traced = jax.jit(jax.grad(jd.value)).trace(TWO_SIDED.discretize(20))
    assert "jaxdrift_" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_back_end_is_no_part_of_a_sweeps_identity(tmp_path):
    call = {"game": TWO_SIDED, "axes": {"rounds": [9]}, "output": tmp_path / "result.nc"}
    assert jd.sweep(**call, solver=Recursion(backend="native")).identical(
        jd.sweep(**call, solver=Recursion(backend="jax"))
    )


def test_many_numbers_of_rounds_share_a_compilation(compilations):
    rounds = [*range(1, 40), 700]
    result = jd.sweep(jd.Game(loss=losses.Exponential(2), delta=1.5), {"rounds": rounds}, gradients="delta")
    assert len(compilations) <= 3
    assert result["status"].values.tolist() == [jd.Status.TOO_FEW_ROUNDS] * 2 + [0] * 38

    def exact(delta):
        steps = 2 / np.sqrt(rounds[2:])
        return (np.cosh(steps) - delta * steps / 2 * np.sinh(steps)) ** rounds[2:]

    np.testing.assert_allclose(result["value"][2:], exact(1.5), rtol=1e-12)
    np.testing.assert_allclose(result["d_delta"][2:], oracles.central_difference(exact, 1.5), rtol=1e-7)


@pytest.mark.parametrize("backend", ["native", "jax"])
def test_the_gradient_counts_against_the_memory_limit(backend):
    def value(delta):
        game = jd.Game(loss=losses.Square(), delta=delta).discretize(400)
        return jd.value(game, Recursion(np.inf, memory_limit=5e-5, backend=backend))

    assert jax.jvp(value, (1.0,), (1.0,))[1] == pytest.approx(oracles.central_difference(value, 1.0), rel=1e-7)
    with pytest.raises(ValueError, match="gradient needs at least .* memory_limit"):
        jax.grad(value)(1.0)


@pytest.mark.exhaustive
def test_a_failed_allocation_is_an_error(python):
    code = """
import re, resource, jax, jaxdrift as jd
game = jd.Game(loss=jd.losses.Ball(1), delta=1, steps=jd.steps.triangle()).discretize(1600)
gradient = jax.jit(jax.grad(lambda game: jd.value(game, jd.solvers.Recursion(float("inf"))))).lower(game).compile()
jd.value(jd.Game(loss=jd.losses.Interval(1), delta=1).discretize(9))
used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
room = gradient.memory_analysis().temp_size_in_bytes + 400_000_000
resource.setrlimit(resource.RLIMIT_AS, (used + room, used + room))
try:
    jax.block_until_ready(gradient(game))
except Exception as error:
    print(error)
"""
    assert "kernel could not allocate" in python(code)


def test_a_gradient_keeps_the_symmetry_of_the_loss():
    def tilted(slope):
        return jd.value(jd.Game(loss=losses.Custom(lambda s, t: s * s + t * s, slope), delta=1).discretize(101))

    assert abs(jax.grad(tilted)(jnp.zeros(()))) < 1e-14


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cause", ["this processor has no", "do not load here"])
def test_kernels_from_another_machine_give_way_to_jax(cause, monkeypatch, tmp_path):
    if "processor" in cause:
        monkeypatch.setattr(cpu, "_widest_vector", lambda: 8)
    else:
        monkeypatch.setattr(cpu, "FOLDER", tmp_path)
        for name in ("processor", "baseline"):
            (tmp_path / f"kernels-{name}.so").write_bytes(b"for another architecture")
    monkeypatch.setattr(cpu, "libraries", cpu.libraries.__wrapped__)
    game = jd.Game(loss=losses.Interval(1), delta=1).discretize(100)
    with pytest.warns(RuntimeWarning, match=f"{cause}.*JAXDRIFT_PORTABLE=ON"):
        jd.value(game)
    assert jd.value(game) == pytest.approx(0.0683816, abs=1e-7)
    with pytest.raises(ValueError, match=cause):
        jd.value(game, Recursion(backend="native"))


def test_export_needs_the_jax_back_end():
    game = TWO_SIDED.discretize(20)
    exported = jax.export.export(
        jax.jit(lambda delta: jd.value(eqx.tree_at(lambda game: game.delta, game, delta), Recursion(backend="jax")))
    )
    assert exported(game.delta).call(game.delta) == pytest.approx(float(jd.value(game)), rel=1e-13)


@pytest.mark.exhaustive
def test_each_device_solves_only_its_own_games(python):
    code = """
import jax, numpy as np, jaxdrift as jd
from jax.sharding import Mesh, NamedSharding, PartitionSpec
value = jax.value_and_grad(lambda delta: jd.value(jd.Game(loss=jd.losses.Exponential(1), delta=delta).discretize(16)))
for mesh in Mesh(jax.devices(), "games"), jax.make_mesh((2,), ("games",)):
    deltas = jax.device_put(np.arange(14) / 7, NamedSharding(mesh, PartitionSpec("games")))
    compiled = jax.jit(jax.vmap(value)).lower(deltas).compile()
    calls = [line for line in compiled.as_text().splitlines() if 'target="jaxdrift' in line]
    assert len(calls) == 2 and all("= (f64[7," in call for call in calls) and "all-gather" not in compiled.as_text()
    factors, (values, slopes) = np.cosh(0.25) - np.arange(14) / 28 * np.sinh(0.25), compiled(deltas)
    np.testing.assert_allclose([values, slopes], [factors**16, -4 * np.sinh(0.25) * factors**15])
    print(values.sharding.spec[0])
"""
    assert python(code, JAX_NUM_CPU_DEVICES="2").split() == ["games", "games"]
