import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom

import jaxdrift as jd
from jaxdrift import losses, plot, solvers


class Quadrature(solvers.Solver):
    nodes: int = 24

    def refusal(self, game):
        return None if game.dimension == 1 else "Quadrature is for a line"

    def potential(self, game):
        z, weights = np.polynomial.hermite_e.hermegauss(self.nodes)

        def phi(s, t):
            ends = s + game.delta * (1 - t) + jnp.sqrt(2 * game.hamiltonian(0, 0, 1) * (1 - t)) * z
            return jax.vmap(game.loss)(ends) @ weights / weights.sum()

        return phi


class Refining(Quadrature):
    def error(self, game):
        coarse, fine = self.potential(game), Quadrature(2 * self.nodes).potential(game)
        return lambda s, t: 2 * abs(coarse(s, t) - fine(s, t))

    def refined(self, game, factor):
        return Refining(int(np.ceil(self.nodes * factor)))


class Binomial(solvers.Solver):
    """Steps of ±1, and a loss that falls."""

    solves = jd.DiscreteGame

    def potential(self, game):
        def phi(s, t):
            ups, left = jnp.arange(game.rounds + 1.0), game.rounds - t
            chances = jax.scipy.stats.binom.pmf(ups, left, (1 + game.delta) / 2)
            return chances @ jax.vmap(game.loss)(s + 2 * ups - left)

        return phi


GAME = jd.Game(loss=losses.Exponential(-1.5), delta=0.5)


def exact(delta, s=0.0, t=0.0):
    return np.exp(-1.5 * s + (1.5**2 / 2 - 1.5 * np.asarray(delta)) * (1 - t))


def test_values_weights_and_gradients():
    solution, s = jd.solve(GAME, Quadrature(), times="all"), np.array([-0.5, 0.7])
    assert solution.error_estimate is None
    for t in (0.3, 1.0):
        np.testing.assert_allclose(solution.potential(s, t), exact(0.5, s, t), rtol=1e-12)
    np.testing.assert_allclose(solution.weights(s, 0.3), 1.5 * exact(0.5, s, 0.3), rtol=1e-12)
    value, gradient = jax.value_and_grad(jd.value)(GAME, Quadrature())
    np.testing.assert_allclose([value, gradient.delta], [exact(0.5), -1.5 * exact(0.5)], rtol=1e-12)


def test_a_discrete_game():
    solution = jd.solve(jd.DiscreteGame(loss=losses.ZeroOne(), delta=0.2, rounds=9), Binomial())
    assert solution.value == pytest.approx(binom.cdf(4, 9, 0.6), abs=1e-12)
    assert solution.weights(0, 0) == pytest.approx(binom.pmf(4, 8, 0.6) / 2, abs=1e-12)


def test_a_sweep_resumes_and_notices_an_edit(tmp_path, monkeypatch):
    def sweep():
        return jd.sweep(GAME, {"delta": [0.0, 1.0]}, solver=Quadrature(), output=tmp_path / "a.nc")

    first = sweep()
    np.testing.assert_allclose(first.value, exact([0, 1]), rtol=1e-12)
    assert sweep().identical(first)
    assert jd.load(tmp_path / "a.nc").identical(first)
    monkeypatch.setattr(Quadrature, "potential", lambda self, game: lambda s, t: game.loss(s))
    with pytest.raises(FileExistsError):
        sweep()


@pytest.mark.exhaustive
def test_the_optional_methods_give_refinement():
    with pytest.raises(ValueError, match="no finer `refined`"):
        jd.tune(GAME, Quadrature(3), atol=1e-4)
    tuned = jd.tune(GAME, Refining(3), atol=1e-9)
    assert abs(jd.value(GAME, Refining(3)) - exact(0.5)) > 1e-9 > abs(jd.value(GAME, tuned) - exact(0.5))


def test_plots():
    axes = plot.potential(jd.solve(GAME, Quadrature(), times=[0.5]), times=[0.5])
    s, phi = axes.lines[0].get_data()
    np.testing.assert_allclose(phi, exact(0.5, s, 0.5), rtol=1e-10)


def test_design():
    found = jd.design(lambda loss: jd.value(jd.Game(loss=loss, delta=0.5), Quadrature()), GAME.loss)
    # The value is exp(rate²/2 + rate·δ), which is least at rate = −δ.
    assert found.params.rate == pytest.approx(-0.5, abs=1e-4)


def test_mistakes_are_named():
    class Vector(solvers.Solver):
        def potential(self, game):
            return lambda s, t: jnp.ones(3)

    with pytest.raises(ValueError, match="must return a scalar"):
        jd.value(GAME, Vector())
    with pytest.raises(ValueError, match="Quadrature is for a line"):
        jd.value(jd.Game(loss=losses.Ball(1), delta=0, diffusion=np.eye(2)), Quadrature())
    with pytest.raises(ValueError, match="is for a DiscreteGame"):
        jd.value(GAME, Binomial())


def test_a_subclass_of_a_built_in_solver_is_solved_by_its_own_potential():
    class Mine(solvers.HighOrder):
        def potential(self, game):
            return lambda s, t: 7.0

    assert jd.value(GAME, Mine()) == 7


def test_a_built_in_solver_has_the_same_interface():
    game = eqx.tree_at(lambda game: game.delta, GAME, 1.0)
    assert solvers.Auto().potential(game)(0.3, 0.5) == pytest.approx(exact(1, 0.3, 0.5), rel=1e-12)
