"""Data frames with categories, as the numbers that the trees split on."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd
from scipy import sparse

# Examples in rows, and their targets or weights, as scikit-learn takes them.
Examples: TypeAlias = npt.ArrayLike | pd.DataFrame | sparse.spmatrix | sparse.sparray
# The categories of each column that has them, by the column's place.
Categories = dict[int, pd.CategoricalDtype]


def find_categories(X: Examples) -> Categories:
    """Columns of text count as categories too."""
    if not isinstance(X, pd.DataFrame):
        return {}
    found = {}
    for place, (name, column) in enumerate(X.infer_objects().items()):
        if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_string_dtype(column.dtype):
            found[place] = column.astype("category").dtype
        elif not pd.api.types.is_numeric_dtype(column):
            raise ValueError(f"column {name!r} has the type {column.dtype}; convert it to numbers or to categories")
    return found


def encoded(X: Examples, categories: Categories) -> Examples:
    """Categories become their codes, and one that was not seen in fitting becomes missing."""
    if not isinstance(X, pd.DataFrame):
        if categories:
            raise ValueError("the model was fitted on a data frame with categories, so X must be a data frame too")
        return X
    frame = X.copy(deep=False)
    for place, (_, column) in enumerate(list(frame.items())):
        if place in categories:
            codes = categories[place].categories.get_indexer(column.astype(object))
            frame.isetitem(place, np.where(codes < 0, np.nan, codes))
        else:
            frame.isetitem(place, column.to_numpy(float, na_value=np.nan))
    return frame
