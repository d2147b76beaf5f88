"""The command `figures`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import jaxdrift as jd
from jaxdrift._cli import options
from jaxdrift._cli.output import check_picture, picture, report

_TIMES = (0, 0.5, 0.9, 0.99)
# The paper's step size is 0.1.
_ROUNDS = 100


def figures(
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where to save them.")] = Path("figures"),
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Draw Figures 1 to 3 of Freund and Opper's paper.

    \b
    Example:
      jaxdrift figures -o figures
    """
    options.prepare_jax(float32=False)
    losses = {
        r"$L(s) = 1[|s| > 1]$": jd.losses.Interval(half_width=1),
        r"$L(s) = s^2$": jd.losses.Square(),
        r"$L(s) = \min(s^2, 1)$": jd.losses.ClippedSquare(),
    }
    files = [output / f"figure{number}.png" for number in (1, 2, 3)]
    for file in files:
        check_picture(file, overwrite)
    from jaxdrift.plot import potential

    for file, (formula, loss) in zip(files, losses.items(), strict=True):
        game, title = jd.Game(loss=loss, delta=1), rf"{formula}, $\delta$ = 1"
        with picture(file, overwrite) as ax:
            potential(jd.solve(game, times=_TIMES), ax=ax)
            if isinstance(loss, jd.losses.Interval):
                ax.set_prop_cycle(None)
                rounds = [round(time * _ROUNDS) for time in _TIMES]
                potential(jd.solve(game.discretize(_ROUNDS), times=rounds), ax=ax, label=None, linewidth=0.8)
                title += f"; steps: {_ROUNDS} rounds"
            ax.set_title(title)
    report({file.stem: str(file) for file in files}, json)
