"""What the samples in tests/data/release_3 hold. Their pickles name this module for the user's own code."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxdrift as jd
from jaxdrift.solvers import Auto, ClosedForm, ExplicitUpwind, HighOrder, ImplicitUpwind, Radial, Recursion, Sampled

TABLE = np.array([0.5, 1.5])


class Ramp(jd.losses.Loss):
    width: jax.Array

    def __call__(self, s):
        return jnp.clip(1 - s / self.width, 0, 1)

    def breakpoints(self):
        return [0, self.width]


class Cost(eqx.Module):
    height: jax.Array

    def __call__(self, s, t):
        return self.height * t * jnp.cos(s)


class Constant(jd.solvers.Solver):
    level: float = 1.0

    def potential(self, game):
        return lambda s, t: self.level * game.delta * (1 - t) + game.loss(s)


def waves(s):
    return jax.nn.softplus(s) + (TABLE * jnp.sin(s * TABLE)).sum()


def edge(s, t):
    return 0.5 / (1 + s * s)


def widths(s, t):
    return jnp.eye(2) * (1 + t)


def outside(s, radius):
    return (s * s).sum() - radius**2


def weighted(w, scale):
    return scale * abs(w).sum()


def games(scale=1.0):
    losses, knots = jd.losses, np.linspace(-2, 2, 5)
    terms = jd.Game(loss=Ramp(scale), delta=edge, running_cost=Cost(jnp.asarray(scale)), stopping="adversary")
    families = losses.ConvexMajorant(losses.ZeroOne(), knots) + scale * losses.Monotone(knots) + losses.Lipschitz(knots)
    return [
        terms.discretize(12),
        jd.Game(loss=families + waves, delta=jd.Schedule([0.5], [scale, 0.5]), stopping=scale).discretize(12),
        jd.Game(
            loss=losses.Region(outside, scale), delta=0.2, steps=jd.steps.triangle(), norm=jd.norms.Custom(weighted, 1)
        ).discretize(6),
        jd.games.multiclass(3, delta=0.1 * scale, rounds=5, norm=2),
        jd.games.experts(3, rounds=4, stopping=0.1 * scale),
        jd.games.multiclass(4, delta=scale),
        terms,
        jd.Game(loss=losses.Radial(Ramp(scale)), delta=0, diffusion=widths, drift=[scale, 0], running_cost=2),
        jd.Game(loss=eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0)), delta=scale),
    ]


def solvers():
    grids = HighOrder(81), Radial(97), ExplicitUpwind(41), ImplicitUpwind(41, 7)
    return [Auto(), ClosedForm(), Recursion(9, backend="jax"), *grids, Sampled(seed=3), Constant(2.0)]


def sweeps():
    """The arguments of each stored sweep, by the name of its file."""
    own = jd.Game(loss=waves, delta=edge, running_cost=Cost(jnp.asarray(1.0)), norm=jd.norms.Custom(weighted, 1))
    plain = jd.Game(loss=jd.losses.Interval(1), delta=1)
    return {
        "plain.csv": {"game": plain, "axes": {"delta": [0.5, 1], "rounds": [9]}, "solver": Recursion(9)},
        "own.nc": {"game": own, "axes": {"rounds": [9], "loss": [waves, Ramp(1)]}, "gradients": "start"},
        "solver.nc": {"game": plain, "axes": {"delta": [0.5, 1]}, "solver": Constant(2.0)},
    }
