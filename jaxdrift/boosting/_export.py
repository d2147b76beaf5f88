"""Turning a run's trees into a plain LightGBM model."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import lightgbm


def plain_model(
    booster: "lightgbm.Booster", objective: str, factor: float, offsets: Iterable[float]
) -> "lightgbm.Booster":
    """The same trees under one of LightGBM's own objectives, with scores of `factor` × theirs + `offsets`.

    LightGBM can set leaves only one call at a time, so this edits the model's text.
    """
    import lightgbm

    shifts = iter(offsets)

    def rescaled(line: re.Match[str]) -> str:
        shift = next(shifts, 0.0) if line[1] == "leaf_value" else 0.0
        return f"{line[1]}={' '.join(repr(float(factor * float(number) + shift)) for number in line[2].split())}"

    text = re.sub(r"(?m)^(leaf_value|internal_value)=(.*)$", rescaled, booster.model_to_string())
    # The sizes count the bytes of each tree's text, and are optional.
    text = re.sub(r"(?m)^(tree_sizes|objective)=.*\n", "", text)
    text = re.sub(r"(?m)^feature_names=", f"objective={objective}\nfeature_names=", text, count=1)
    return lightgbm.Booster(model_str=text.replace("[objective: custom]", f"[objective: {objective.split()[0]}]"))
