"""Sums and multiples of losses."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Matrix, Numbers, Point, Scalar, float_type
from jaxdrift._numerics.checks import as_float, enforce, finite
from jaxdrift._numerics.linear import combine, total
from jaxdrift._numerics.modules import unchecked
from jaxdrift.losses._base import Drifts, Loss, Shape, StructuredLoss, Term, structured
from jaxdrift.losses._custom import as_loss


class Sum(StructuredLoss):
    """`constant` plus the `terms` times their `weights`. Arithmetic on losses makes it."""

    terms: tuple[Loss, ...]
    weights: Float[Array, " terms"]
    constant: Scalar

    def __init__(self, terms: Sequence[Loss], weights: Numbers, constant: ArrayLike = 0.0):
        self.terms = tuple(terms)
        self.weights, self.constant = as_float(weights, "weights", ndim=(1,)), as_float(constant, "constant", ndim=(0,))
        if len(self.weights) != len(self.terms) or not all(isinstance(term, Loss) for term in self.terms):
            raise ValueError("a sum of losses needs a loss for each of its weights")
        _check_dimensions(self.terms)

    @property
    def _structured_terms(self) -> list[StructuredLoss]:
        return [structured(term) for term in self.terms]

    @property
    def _dimension(self) -> int | None:
        return next((term._dimension for term in self.terms if term._dimension), None)

    @property
    def _shape(self) -> Shape:  # type: ignore[override]
        # A weight may have either sign, which only this shape survives.
        return self._structured_terms[0]._shape & Shape.MONOTONE if len(self.terms) == 1 else Shape.UNKNOWN

    @property
    def _is_staircase(self) -> bool:  # type: ignore[override]
        return all(term._is_staircase for term in self._structured_terms)

    @property
    def _may_hide_breaks(self) -> bool:  # type: ignore[override]
        return any(term._may_hide_breaks for term in self._structured_terms)

    @property
    def _may_be_thin(self) -> bool:  # type: ignore[override]
        return any(term._may_be_thin for term in self._structured_terms)

    @property
    def _is_flat_far_away(self) -> bool:
        return all(term._is_flat_far_away for term in self._structured_terms)

    def _flat_radius(self, dimension: int) -> Scalar | None:
        radii = [radius for term in self._structured_terms if (radius := term._flat_radius(dimension)) is not None]
        return functools.reduce(jnp.maximum, radii) if self._is_flat_far_away else None

    @property
    def _has_straight_tails(self) -> bool:
        return all(term._has_straight_tails for term in self._structured_terms)

    def _tail_radius(self, dimension: int) -> Scalar:
        return jnp.stack([term._tail_radius(dimension) for term in self._structured_terms]).max()

    def _rising(self) -> Scalar:
        return self.weights[0] * self._structured_terms[0]._rising()

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jnp.concatenate([term._breakpoints() for term in self._structured_terms])

    def _seen_from(self, origin: Point) -> StructuredLoss | None:
        terms = tuple(term._seen_from(origin) for term in self._structured_terms)
        return None if any(term is None for term in terms) else self._with(terms=terms)

    @property
    def _along_ray(self) -> StructuredLoss | None:
        terms = tuple(term._along_ray for term in self._structured_terms)
        return None if any(term is None for term in terms) else self._with(terms=terms)

    def _parts(self) -> list[StructuredLoss]:
        constants = [self.constant] + [jnp.zeros_like(self.constant)] * (len(self.terms) - 1)
        return [
            unchecked(Sum, terms=(term,), weights=self.weights[place : place + 1], constant=constants[place])
            for place, term in enumerate(self.terms)
        ]

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return self.constant + combine(self.weights, [term._at(point, slack) for term in self._structured_terms])

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        return [sides for term in self._structured_terms for sides in term._sides(point)]

    def _blurred_sample(
        self, points: Float[Array, "count d"], spread: Matrix, drifts: Drifts = None
    ) -> Float[Array, " count"]:
        def blurred(term: StructuredLoss, weight: Scalar) -> Array:
            # A negative weight turns the term's downhill round.
            return term._blurred_sample(
                points, spread, None if drifts is None else jnp.where(weight < 0, drifts[::-1], drifts)
            )

        return self.constant + combine(self.weights, list(map(blurred, self._structured_terms, self.weights)))

    def _without_closure(self, dimension: int) -> Loss:
        terms = tuple(term._without_closure(dimension) for term in self.terms)
        return self if all(map(operator.is_, terms, self.terms)) else self._with(terms=terms)


def _as_sum(term: Term) -> Sum:
    if type(term) is Sum:
        return term
    if callable(term):
        return unchecked(Sum, terms=(as_loss(term),), weights=np.ones(1), constant=np.zeros(()))
    return unchecked(Sum, terms=(), weights=np.ones(0), constant=as_float(term, "a constant", ndim=(0,)))


def _combined(terms: Sequence[Term], factors: Sequence[ArrayLike]) -> Sum:
    """The terms were checked when they were made, and known weights stay in NumPy. Otherwise each of the additions in a
    long sum would check and compile anew."""
    sums = [_as_sum(term) for term in terms]
    numbers = [(each.weights, each.constant, factor) for each, factor in zip(sums, factors, strict=True)]
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(numbers))
    xp = jnp if is_traced else np
    numbers = jax.tree.map(lambda leaf: xp.asarray(leaf, float_type()), numbers)
    weights = as_float(xp.concatenate([factor * weights for weights, _, factor in numbers]), "weights")
    constant = as_float(total(factor * constant for _, constant, factor in numbers), "constant")
    enforce(finite(weights=weights, constant=constant))
    _check_dimensions(sums)
    return unchecked(Sum, terms=sum((each.terms for each in sums), ()), weights=weights, constant=constant)


def _check_dimensions(terms: Sequence[Loss]) -> None:
    if len({term._dimension for term in terms} - {None}) > 1:
        raise ValueError(f"losses for different dimensions cannot be added: {tuple(terms)}")


Loss._combined = _combined
