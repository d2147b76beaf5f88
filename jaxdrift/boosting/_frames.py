"""Data frames with categories, as the numbers that the trees split on."""

import numbers
from collections.abc import Hashable
from typing import TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import numpy.typing as npt
import pandas as pd
from jaxtyping import Float
from narwhals.stable.v2.typing import IntoDataFrame
from scipy import sparse

# Examples in rows, as scikit-learn takes them.
Examples: TypeAlias = npt.ArrayLike | IntoDataFrame | sparse.spmatrix | sparse.sparray
# The categories of each column that has them, by the column's place.
Categories = dict[int, pd.CategoricalDtype]


def _columns(X: Examples) -> list[nw.Series] | None:
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return None
    for name, kind in frame.schema.items():
        if kind.is_temporal() or kind.is_nested():
            raise ValueError(f"column {name!r} has the type {kind}; convert it to numbers or to categories")
    return [frame.get_column(name) for name in frame.columns]


def _distinct(column: nw.Series) -> tuple[np.ndarray, list[Hashable]]:
    """Each entry's place among the distinct values, or −1 where it is missing; and those values."""
    places, values = pd.factorize(np.fromiter(column.to_list(), object, len(column)))
    return places, values.tolist()


def find_categories(X: Examples) -> Categories:
    """Columns of text count as categories too."""
    found = {}
    for place, column in enumerate(_columns(X) or ()):
        if nw.is_ordered_categorical(column):
            found[place] = pd.CategoricalDtype(column.cat.get_categories().to_list(), ordered=True)
        elif not column.dtype.is_numeric():
            values = _distinct(column)[1]
            are_numbers = all(isinstance(value, numbers.Number | np.bool_) for value in values)
            if column.dtype in (nw.Categorical, nw.Enum) or not are_numbers:
                found[place] = pd.Categorical(values).dtype
    return found


def encoded(X: Examples, categories: Categories) -> Examples:
    """Categories become their codes, and one that was not seen in fitting becomes missing."""
    if (columns := _columns(X)) is None:
        if categories:
            raise ValueError("the model was fitted on a data frame with categories, so X must be a data frame too")
        return X
    return pd.DataFrame({each.name: _as_numbers(each, categories.get(place)) for place, each in enumerate(columns)})


def _as_numbers(column: nw.Series, kind: pd.CategoricalDtype | None) -> Float[np.ndarray, " examples"]:
    if kind is None and column.dtype.is_numeric():
        return column.cast(nw.Float64).to_numpy()
    places, values = _distinct(column)
    try:
        distinct = np.array(values, float) if kind is None else _codes(values, kind.categories.tolist())
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {column.name!r} has changed its type since fit: {error}") from error
    return np.append(distinct, np.nan)[places]


def _codes(values: list[Hashable], categories: list[Hashable]) -> Float[np.ndarray, " values"]:
    """A number and its text are one category."""
    known = {_text(each): code for code, each in enumerate(categories)}
    known |= {each: code for code, each in enumerate(categories)}
    codes = np.array([known.get(value, known.get(_text(value), np.nan)) for value in values], float)
    kinds = {isinstance(each, numbers.Number) for each in categories}
    for value in (values[place] for place in np.flatnonzero(np.isnan(codes))):
        if kinds and isinstance(value, numbers.Number) not in kinds:
            raise ValueError(f"it has {value!r}, where its categories were such as {categories[0]!r}")
    return codes


def _text(value: Hashable) -> Hashable:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
