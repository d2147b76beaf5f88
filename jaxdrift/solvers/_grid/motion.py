"""A step for sheep whose δ, drift or noise varies from cell to cell."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._native.chain import Stage
from jaxdrift._numerics.arrays import Flag, Scalar
from jaxdrift._numerics.kinks import magnitude
from jaxdrift._numerics.linear import dot, inverse, total
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._terms import Constant
from jaxdrift.norms._gauges import PNorm
from jaxdrift.solvers._grid.absorption import Ends
from jaxdrift.solvers._grid.choice_stencil import LineChoiceStencil, VaryingWidest
from jaxdrift.solvers._grid.euler import Inner, Stencil, VaryingChoice, VaryingHamiltonian, for_step
from jaxdrift.solvers._grid.grid import Grid


class Motion(NamedTuple):
    """In cells. `unit` is H with a δ of 1 and nothing else, and `rates` are half of each D. Where a line's cells widen,
    they do so by the share `skew`."""

    unit: Hamiltonian
    delta: Inner
    drift: Float[Array, "d *grid"]
    rates: Float[Array, "choices d d *grid"]
    skew: Inner
    diffusion_varies: bool

    @classmethod
    def of(
        cls, problem: LimitProblem, grid: Grid, ends: Ends | None, values: dict[str, Array], delta: Scalar
    ) -> "Motion":
        d, to_cells = problem.dimension, inverse(grid.axes)
        widths, skew = grid.widths() if ends is None else (ends.widths, ends.skew)
        constant = problem.drift.value if isinstance(problem.drift, Constant) else 0.0
        drift = jnp.broadcast_to(values.get("drift", constant), (*widths.shape, d))
        if "diffusion" in values:
            diffusions = values["diffusion"].reshape(*widths.shape, -1, d, d)
        else:
            diffusions = jnp.broadcast_to(problem.noise.matrices, widths.shape + problem.noise.matrices.shape)
        in_cells = dot(dot((diffusions + diffusions.mT) / 4, to_cells.T).mT, to_cells.T)
        return cls(
            Hamiltonian(jnp.zeros(d), jnp.ones(()), problem.norm, -to_cells.T),
            values.get("delta", delta) / widths,
            jnp.moveaxis(dot(drift, to_cells.T), -1, 0) / widths[None],
            jnp.moveaxis(in_cells, (-3, -2, -1), (0, 1, 2)) / widths[None, None, None] ** 2,
            skew,
            "diffusion" in values,
        )

    def step(
        self, plain: Stencil, grid: Grid, duration: Scalar, *, upwind: bool
    ) -> tuple[Stencil, tuple[Stage, ...], Flag, Flag]:
        """The stencil that finds the norm, the stages that follow it, and whether they are stable and monotone."""
        d, choices = len(self.drift), len(self.rates)
        by_axis = (d,) + (1,) * d
        along_axes = jnp.stack([self.rates[:, axis, axis] for axis in range(d)], 1)
        least, most = along_axes.min(0), along_axes.max(0)
        speeds = self.delta[None] * self.unit.top_speed().reshape(by_axis) + magnitude(self.drift)
        # Where the noise dies away, centred differences need a viscosity too. A stable step has room for this much.
        needed = jnp.minimum(speeds, 1 / grid.spacing.reshape(by_axis) ** 2) / 2
        # Centred differences bear a Péclet number of 2, and beyond that they need one anyway.
        needed = jnp.maximum(needed, speeds / 4) if self.diffusion_varies else speeds / 4
        viscosity = speeds / 2 if upwind else jnp.maximum(needed - most, 0)

        first = Stencil(plain.hamiltonian) if isinstance(plain, LineChoiceStencil) else plain
        first = dataclasses.replace(first, hamiltonian=for_step(self.unit, jnp.ones(())))
        stages: tuple[Stage, ...] = ()
        diffusivity, is_monotone = (least + most) / 2, jnp.ones((), bool)
        if isinstance(plain, LineChoiceStencil):
            stages = (VaryingChoice(plain.softening, duration * (most - least)[0] / 2, self.skew),)
        elif d > 1 and self.diffusion_varies:
            rates = _along_axes_and_diagonals(self.rates)
            stages, diffusivity = (VaryingWidest(duration * rates),), 0 * most
            is_monotone = is_monotone if choices == 1 else (rates >= -0.01 * most.max(0)[None, None]).all()
        elif choices > 1:
            diffusivity = 0 * most
        drift = self.drift - diffusivity * self.skew[None]
        own = Hamiltonian(diffusivity + viscosity, self.delta, PNorm(1.0), drift=drift).times(duration)
        is_stable = (duration * jnp.maximum(2 * (most + viscosity).sum(0), speeds.sum(0) / 4) <= 1.001).all()
        return first, (VaryingHamiltonian(own, d), *stages), is_stable, is_monotone


def _along_axes_and_diagonals(rates: Float[Array, "choices d d *grid"]) -> Float[Array, "choices pairs *grid"]:
    """In the order of `axes_and_diagonals`. A cross term goes along the diagonal of its own sign."""
    d = rates.shape[1]
    axes = [rates[:, i, i] - total(magnitude(rates[:, i, j]) for j in range(d) if j != i) for i in range(d)]
    crosses = [rates[:, i, j] for i, j in itertools.combinations(range(d), 2)]
    return jnp.stack(axes + [(magnitude(cross) + sign * cross) / 2 for cross in crosses for sign in (1, -1)], 1)
