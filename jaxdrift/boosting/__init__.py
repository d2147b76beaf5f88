"""Boosting by a solved drifting game."""

from jaxdrift._validation.extras import require_extra

require_extra("boosting", "sklearn")

from jaxdrift.boosting._classifier import DriftingBoostClassifier  # noqa: E402

__all__ = ["DriftingBoostClassifier"]
