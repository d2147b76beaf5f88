"""Boosting by a solved drifting game."""

from jaxdrift._numerics.checks import require_extra

require_extra("boosting", "sklearn")

from jaxdrift.boosting._adaptive_classifier import AdaptiveDriftClassifier  # noqa: E402
from jaxdrift.boosting._adaptive_regressor import AdaptiveDriftRegressor  # noqa: E402
from jaxdrift.boosting._classifier import DriftingBoostClassifier  # noqa: E402
from jaxdrift.boosting._objective import objective  # noqa: E402

__all__ = ["AdaptiveDriftClassifier", "AdaptiveDriftRegressor", "DriftingBoostClassifier", "objective"]
