"""How a GPU's kernels are chosen, and checked before their first use. CPU threads play the card."""

import shutil

import jax
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._cli.app import main
from jaxdrift._native import backends, cuda, library, primitive, trials
from jaxdrift._numerics import platforms
from jaxdrift.solvers import HighOrder, Recursion
from tests.native import stand_in

pytestmark = [pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler"), pytest.mark.usefixtures("on_cpu")]
FACTOR = np.cosh(0.25) - np.sinh(0.25) / 4


def forget():
    """As a new process would."""
    jax.clear_caches()
    trials.fault_of.cache_clear()
    backends._say_once.cache_clear()
    backends.in_use.clear()


@pytest.fixture
def checked(monkeypatch, tmp_path):
    """Put every program on the card, and list the kernels that are checked."""
    seen, check = [], trials.error_of_every_launch

    def listed(library, case_of, kernel, mode):
        seen.append((kernel, mode))
        return check(library, case_of, kernel, mode)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cuda, "cards", lambda: jax.devices("cpu")[:1])
    monkeypatch.setattr(cuda, "library", lambda *_: library.load(stand_in.FILE, "cpu"))
    monkeypatch.setattr(cuda, "THREADS", (1, 2))
    monkeypatch.setattr(
        primitive, "choose_launch", lambda target, _, work: backends.choose_launch(target, "cuda", work)
    )
    monkeypatch.setattr(trials, "error_of_every_launch", listed)
    forget()
    yield seen
    forget()


def value(delta, solver=None):
    return jd.value(jd.Game(loss=jd.losses.Exponential(1), delta=delta).discretize(16), solver)


def kernel_calls(function, games=1):
    return jax.jit(jax.vmap(function)).lower(np.ones(games)).as_text().count("custom_call @jaxdrift_threads")


def spoil(monkeypatch, mode, is_spoiled):
    """Make the kernel's answers wrong in one mode, for some launches."""
    right = trials.in_mode

    def in_mode(its_mode, case, target, inputs):
        is_wrong = its_mode == mode and target is not None and is_spoiled(target.launch)
        return [part * (1.001 if is_wrong else 1) for part in right(its_mode, case, target, inputs)]

    monkeypatch.setattr(trials, "in_mode", in_mode)


@pytest.mark.filterwarnings("error")
def test_auto_takes_the_kernel_after_one_check_whose_verdict_is_cached(checked):
    assert jax.grad(value)(1.0) == pytest.approx(-4 * np.sinh(0.25) * FACTOR**15)
    assert (checked, backends.in_use) == ([("line round", "value"), ("line round", "adjoint")], {"jaxdrift_threads"})
    forget()
    assert kernel_calls(value) == kernel_calls(value, 300) == 1
    assert len(checked) == 2


def test_a_kernel_that_disagrees_in_one_launch_is_never_used_and_is_named_once(checked, monkeypatch):
    spoil(monkeypatch, "value", lambda launch: launch.threads == 2 and not launch.may_use_chip)
    with pytest.warns(
        RuntimeWarning, match="'line round' .float64, value. disagrees with JAX on cpu, by 1e-03"
    ) as said:
        assert (kernel_calls(value), kernel_calls(jax.grad(value))) == (0, 0)
    assert (len(said), len(checked)) == (1, 1)
    with pytest.raises(ValueError, match="disagrees with JAX"):
        value(1.0, Recursion(backend="native"))
    # Games of several lengths are planned for a kernel, and JAX must then end each at its own last round.
    result = jd.sweep(jd.Game(loss=jd.losses.Exponential(1), delta=1), {"rounds": [4, 16, 400]})
    steps = result["rounds"].values ** -0.5
    np.testing.assert_allclose(result["value"], (np.cosh(steps) - steps * np.sinh(steps)) ** (steps**-2), rtol=1e-12)


@pytest.mark.exhaustive
def test_a_wrong_adjoint_leaves_the_value_to_the_kernel(checked, monkeypatch):
    spoil(monkeypatch, "adjoint", lambda launch: True)
    with pytest.warns(RuntimeWarning, match="adjoint. disagrees"):
        assert jax.grad(value)(1.0) == pytest.approx(-4 * np.sinh(0.25) * FACTOR**15)
    assert backends.in_use == {"jaxdrift_threads"}


def test_a_launch_that_fails_is_named_and_is_tried_again_in_the_next_process(checked, monkeypatch, tmp_path):
    def failing(*_):
        raise jax.errors.JaxRuntimeError("out of memory")

    monkeypatch.setattr(trials, "error_of_every_launch", failing)
    with pytest.warns(RuntimeWarning, match="fails on cpu: out of memory"):
        assert value(1.0) == pytest.approx(FACTOR**16)
    assert not (tmp_path / "jaxdrift" / "checks").exists()


@pytest.mark.parametrize(("games", "rounds", "calls"), [(1, 600, 1), (4096, 600, 1), (15, 2500, 0), (16, 2500, 1)])
def test_only_a_few_large_games_go_to_jax(games, rounds, calls, checked, monkeypatch):
    monkeypatch.setattr(backends, "fault_of", lambda *_: None)

    def plane(delta):
        game = jd.Game(loss=jd.losses.Ball(1), delta=delta, steps=jd.steps.triangle())
        return jd.value(game.discretize(rounds), Recursion(6))

    assert kernel_calls(plane, games) == calls


def test_the_kernels_adjoint_can_follow_a_value_from_jax(checked, monkeypatch):
    monkeypatch.setattr(backends, "fault_of", lambda *_: None)
    monkeypatch.setattr(backends, "MANY_CELLS", 0)

    def weights(delta):
        game = jd.Game(loss=jd.losses.Exponential(1), delta=delta).discretize(16)
        return jd.solve(game, region=0).value * np.arange(16.0)

    np.testing.assert_allclose(jax.jit(jax.jacrev(weights))(1.0), -4 * np.sinh(0.25) * FACTOR**15 * np.arange(16))
    assert backends.in_use == {"jaxdrift_threads"}


def test_a_sweep_over_rounds_compiles_once_and_the_command_says_what_it_ran_on(checked, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(backends, "fault_of", lambda *call: calls.append(call))
    with pytest.raises(SystemExit, match="^0$"):
        main(["sweep", "--loss", "ZeroOne", "--rounds", "1:20:20"])
    assert len(calls) == 1
    assert "Ran on the CPU, with the native kernels (threads)." in capsys.readouterr().out


@pytest.mark.exhaustive
def test_every_size_of_block_that_a_card_uses_agrees_with_jax():
    from jaxdrift.solvers._lattice.cases import case_of

    threads = library.load(stand_in.FILE, "cpu")
    assert trials.error_of_every_launch(threads, case_of, "plane round 2", "adjoint") < 1e-12
    assert {cuda.threads_for(cells) for cells in range(1, 5000)} == set(cuda.THREADS)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "solved",
    [
        lambda delta: (
            jd.solve(
                jd.Game(loss=jd.losses.Hinge(), delta=delta).discretize(400), Recursion(12, backend="jax"), times=[37]
            ).value
        ),
        lambda delta: jd.value(
            jd.Game(loss=jd.losses.Box(1), delta=delta, diffusion=np.eye(2)), HighOrder(25, backend="jax")
        ),
        lambda delta: jd.value(jd.games.experts(4, rounds=50, stopping=delta / 9)),
    ],
    ids=["rounds", "grid", "experts"],
)
def test_the_loops_that_a_gpu_gets_in_jax_give_the_same_numbers(solved, monkeypatch):
    expected = jax.jit(jax.value_and_grad(solved))(0.5)
    jax.clear_caches()
    monkeypatch.setattr(platforms, "_has_plugins", lambda: True)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(solved))(0.5), expected, rtol=1e-11)
    jax.clear_caches()
