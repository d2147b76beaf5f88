"""An eager call sees a change in whatever the user's code reads."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift import losses, norms, solvers
from jaxdrift._numerics import functions


def one_round(**parts):
    return jd.DiscreteGame(**{"loss": losses.ZeroOne(), "delta": 0.25, "rounds": 1} | parts)


@pytest.mark.exhaustive
def test_a_loss_a_level_a_norm_and_a_solver_that_read_a_variable():
    class Constant(solvers.Solver):
        solves = jd.DiscreteGame

        def potential(self, game):
            return lambda s, t: size

    size = 1.0
    region = losses.Region(lambda s, _: 1.5 * size - 2 - s)
    square, norm = one_round(loss=lambda s: size * s * s), one_round(norm=norms.Custom(lambda w, _: size * abs(w[0])))
    found = []
    for size in (1.0, 2.5):  # noqa: B007
        found.append([*map(jd.value, [square, one_round(loss=region), norm]), region(1.0), jd.value(norm, Constant())])
    np.testing.assert_allclose(found, [[1, 0.375, 0.375, 0, 1], [2.5, 1, 0.1875, 1, 2.5]])


def test_an_unchanged_function_compiles_once(compilations):
    game = one_round(loss=lambda s: np.arange(3.0) @ jnp.array([1, s, s * s]))
    jd.value(game)
    compilations.clear()
    assert jd.value(game) == pytest.approx(1.75)
    assert not compilations


@pytest.mark.exhaustive
def test_modules_that_differ_in_an_integer_arrays_shape_or_a_key():
    class Rows(eqx.Module):
        table: jax.Array
        key: jax.Array

        def __call__(self, s):
            return len(self.table) + jax.random.uniform(self.key) + 0 * s

    for shape, seed in [((2, 2), 0), ((4, 1), 0), ((4, 1), 1)]:
        module = Rows(jnp.arange(4).reshape(shape), jax.random.key(seed))
        assert jd.value(one_round(loss=module)) == pytest.approx(module(0.0))


def test_an_override_that_a_solver_would_ignore_is_refused():
    class Doubled(jd.Game):
        def hamiltonian(self, t, gradient, hessian):
            return 2 * super().hamiltonian(t, gradient, hessian)

    game = Doubled(loss=losses.ZeroOne(), delta=1)
    for call in (jd.value, lambda game: game.discretize(9)):
        with pytest.raises(ValueError, match="Doubled overrides hamiltonian"):
            call(game)


def test_ever_new_code_keeps_a_bounded_number_of_programs(monkeypatch, compilations):
    def value(power):
        return jd.value(jd.DiscreteGame(loss=lambda s: s**power, delta=0, rounds=2))

    monkeypatch.setattr(functions, "_codes", set())
    assert value(2) == 2
    compilations.clear()
    assert value(2) == 2
    assert not compilations
    monkeypatch.setattr(functions, "_MOST_CODES", 1)
    assert value(4) == 8
    assert max(function._cache_size() for function in functions._compiled) == 1


def test_a_mean_reads_what_its_function_closes_over_afresh():
    density, scale = jd.density(jd.DiscreteGame(loss=losses.Square(), delta=0, rounds=2)), [1.0]

    def scaled(s):
        return scale[0] * s * s

    assert density.expect(scaled) == 2
    scale[0] = 3.0
    assert density.expect(scaled) == 6
