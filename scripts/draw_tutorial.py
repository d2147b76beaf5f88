"""Runs the tutorial's code in docs/images, which redraws its pictures."""

import contextlib
import re
from pathlib import Path

import matplotlib

DOCS = Path(__file__).parents[1] / "docs"

matplotlib.rcParams.update({"backend": "agg", "figure.figsize": (6.5, 3.4), "figure.constrained_layout.use": True})
code = "".join(re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / "tutorial.md").read_text(encoding="utf-8")))
with contextlib.chdir(DOCS / "images"):
    exec(code, {"__name__": "tutorial"})
