"""What commands print, and the pictures that they save."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdrift._numerics.arrays import show
from jaxdrift._numerics.checks import require_extra
from jaxdrift._sweep.files import refuse_to_replace, replacing
from jaxdrift._sweep.plain import to_plain


def report(facts: dict[str, Any], as_json: bool) -> None:
    """Print a line for each fact that is not None, or all of them as JSON."""
    if as_json:
        print(json.dumps(to_plain(facts), allow_nan=False))
        return
    lines: dict[str, Any] = {}
    for name, fact in facts.items():
        lines |= {f"{name} {key}": entry for key, entry in fact.items()} if isinstance(fact, dict) else {name: fact}
    width = max(map(len, lines))
    for name, fact in lines.items():
        if fact is not None:
            print(f"{name:<{width}}  {show(fact) if isinstance(fact, jax.Array | np.ndarray | float) else fact}")


def check_picture(path: Path | None, overwrite: bool) -> None:
    """Refuse now, rather than after the work, a picture that cannot be saved."""
    if path is None:
        return
    require_extra("plot", "matplotlib")
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"a picture's name must end in .png, .pdf or .svg, not {str(path)!r}")
    refuse_to_replace(path, overwrite)


@contextlib.contextmanager
def picture(path: Path, overwrite: bool, panels: int = 1) -> Iterator[Any]:
    """Axes to draw on, side by side, which are then saved."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 5 * panels, 4.2), layout="constrained")
    yield figure.subplots(1, panels)
    with replacing(path, overwrite=overwrite) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=120)
