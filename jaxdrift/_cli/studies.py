"""The commands `design`, `calibrate` and `figures`."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from typer import Argument, Option

import jaxdrift as jd
from jaxdrift._cli import options
from jaxdrift._cli.notation import read_solver, read_values
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.modules import changed
from jaxdrift._sweep.files import checked_path, refuse_to_replace
from jaxdrift.losses._base import Loss

_TIMES = (0, 0.5, 0.9, 0.99)
# The paper's step size is 0.1.
_ROUNDS = 100


@options.takes_game("loss", "delta", "classes", "experts")
def design(
    flags: options.Flags,
    report: options.Report,
    *,
    loss: Annotated[str, Option("--loss", metavar="LOSS", help=f"Where to start. {options.LOSS_HELP}")] = (
        "ConvexMajorant(ZeroOne, knots=-4:4:161)"
    ),
    delta: Annotated[
        str,
        Option(metavar="VALUES", help="The drift δ. For several, minimise the worst ratio to the best loss for each."),
    ] = "1",
    rounds: options.Rounds = math.inf,
    solver: options.Solver = None,
    fixed: Annotated[list[str] | None, Option(metavar="PATH", help="Hold this parameter of the loss.")] = None,
    iterations: Annotated[int, Option(help="The most to take.")] = 1000,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Save the loss as FILE.json.")] = None,
) -> None:
    """Find the loss of a family that has the least value.

    \b
    Example:
      jaxdrift design --delta 0.5:2:7 --rounds 100 -o loss.json --plot loss.png
    """
    report.check()
    if output is not None:
        refuse_to_replace(checked_path(output, "loss"), report.overwrite)
    deltas, chosen = read_values(delta, "delta"), read_solver(solver)
    if isinstance(deltas, list) and len(deltas) > 1:
        raise ValueError("design takes one Schedule or function, or several numbers, as --delta")
    games = [options.read_game(flags | {"loss": loss, "delta": each}, rounds) for each in deltas]
    initial = games[0].loss
    if report.plot and games[0].dimension > 1:
        raise ValueError("only a loss in d=1 can be plotted")

    def value(loss: Loss, delta: PyTree) -> Scalar:
        return jd.value(options.as_played(changed(games[0], loss=loss, delta=delta), rounds), chosen)

    def minimise(objective: Callable[..., Scalar], delta: PyTree) -> jd.Design:
        # With δ held, rather than closed over, each design finds the last one's program in the compilation cache.
        held = ["delta", *(f"loss.{path.removeprefix('loss.')}" for path in fixed or ())]
        return jd.design(lambda x: objective(**x), {"loss": initial, "delta": delta}, iterations=iterations, fixed=held)

    for game in games:
        options.as_played(game, rounds)  # Too few rounds are refused here, with the cause.
    optima = [minimise(value, game.delta) for game in games]
    result, least = optima[0], jnp.stack([optimum.objective for optimum in optima])
    if len(games) > 1:
        if not (least > 0).all():
            raise ValueError(f"ratios need positive values, but the least for each delta are {least}")
        result = minimise(
            lambda loss, delta: (jax.vmap(value, (None, 0))(loss, delta) / least).max(), np.asarray(deltas)
        )
    converged = all(each.converged for each in [*optima, result])
    if not converged:
        print("Warning: the objective had not settled; raise --iterations, or constrain the loss", file=sys.stderr)
    designed = result.params["loss"]
    if output is not None:
        jd.save(designed, output, overwrite=report.overwrite)
    report.print(
        objective=result.objective,
        iterations=len(result.history),
        converged=converged,
        delta=deltas,
        least_value=least,
        loss=designed,
        output=output and str(output),
    )
    if report.plot:
        from jaxdrift import plot

        with report.picture(panels=2) as (left, right):
            if isinstance(initial, jd.losses.ConvexMajorant):
                plot.loss(initial.target, ax=left, label="target", color="grey")
            plot.loss(initial, ax=left, label="initial", linestyle="dashed")
            plot.loss(designed, ax=left, label="designed")
            plot.history(result, ax=right)


@options.takes_game("loss", "classes", "experts")
def calibrate(
    flags: options.Flags,
    report: options.Report,
    *,
    path: Annotated[str, Argument(metavar="PATH", help="The parameter to find, such as delta or loss.half_width.")],
    loss: Annotated[str, Option("--loss", metavar="LOSS", help=options.LOSS_HELP)],
    target: Annotated[float, Option(help="The value to reach.")],
    bracket: Annotated[str, Option(metavar="LOW,HIGH", help="Where to look.")],
    rounds: options.Rounds = math.inf,
    solver: options.Solver = None,
) -> None:
    """Find the parameter at which a game has a given value.

    \b
    Example:
      jaxdrift calibrate loss.half_width --loss 'Interval(1)' --target 0.05 --bracket 0.5,3
    """
    report.check()
    game = options.read_game(flags | {"loss": loss, "delta": 0 if path == "delta" else flags["delta"]}, rounds)
    game = changed(game, horizon=np.ones(())) if path == "horizon" and isinstance(game, jd.Game) else game
    ends, chosen = read_values(bracket, "bracket"), read_solver(solver)
    discretize = None if flags["unscaled"] or rounds == math.inf else rounds

    def root_at(delta: PyTree) -> Scalar:
        moved = changed(game, delta=delta)
        return jd.calibrate(moved, path, target=target, bracket=ends, rounds=discretize, solver=chosen)  # type: ignore[arg-type]

    has_slope = path != "delta" and not callable(game.delta)
    root, slope = jax.value_and_grad(root_at)(game.delta) if has_slope else (root_at(game.delta), None)
    report.print(path=path, result=root, target=target, d_delta=slope)
    if report.plot:
        from jaxdrift.plot import sweep

        axes = {path: np.linspace(ends[0], ends[1], 101)} | ({"rounds": [discretize]} if discretize else {})
        with report.picture() as ax:
            sweep(jd.sweep(game, axes, solver=chosen), ax=ax)
            ax.axhline(target, color="grey", linestyle="dashed", label="target")
            ax.plot(root, target, "o", label=f"{path} = {root:.6g}")
            ax.legend()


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
    files = {name: output / f"{name}.png" for name in ("figure1", "figure2", "figure3")}
    reports = [options.Report(plot=file, overwrite=overwrite) for file in files.values()]
    for report in reports:
        report.check()
    from jaxdrift.plot import potential

    for report, (formula, loss) in zip(reports, losses.items(), strict=True):
        game, title = jd.Game(loss=loss, delta=1), rf"{formula}, $\delta$ = 1"
        with report.picture() as ax:
            potential(jd.solve(game, times=_TIMES), ax=ax)
            if isinstance(loss, jd.losses.Interval):
                ax.set_prop_cycle(None)
                rounds = [round(time * _ROUNDS) for time in _TIMES]
                potential(jd.solve(game.discretize(_ROUNDS), times=rounds), ax=ax, label=None, linewidth=0.8)
                title += f"; steps: {_ROUNDS} rounds"
            ax.set_title(title)
    options.Report(json=json).print(**{name: str(file) for name, file in files.items()})
