"""The commands `design` and `calibrate`."""

import dataclasses
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from typer import Argument, Option

import jaxdrift as jd
from jaxdrift._cli import options
from jaxdrift._cli.notation import read_deltas, read_numbers, read_solver
from jaxdrift._cli.output import check_picture, picture, report
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.modules import changed
from jaxdrift._sweep.files import checked_path, refuse_to_replace
from jaxdrift.losses._base import Loss


@options.takes_game(without=("classes", "experts"))
def design(
    loss: Annotated[str, Option("--loss", metavar="LOSS", help=f"Where to start. {options.LOSS_HELP}")] = (
        "ConvexMajorant(ZeroOne, knots=-4:4:161)"
    ),
    delta: Annotated[
        str,
        Option(metavar="VALUES", help="The drift δ. For several, minimise the worst ratio to the best loss for each."),
    ] = "1",
    rounds: options.Rounds = math.inf,
    flags: options.Flags = options.NO_FLAGS,
    solver: options.Solver = None,
    fixed: Annotated[list[str] | None, Option(metavar="PATH", help="Hold this parameter of the loss.")] = None,
    iterations: Annotated[int, Option(help="The most to take.")] = 1000,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Save the loss as FILE.json.")] = None,
    plot: options.Plot = None,
    overwrite: options.Overwrite = False,
    float32: options.Float32 = False,
    json: options.Json = False,
) -> None:
    """Find the loss of a family that has the least value.

    \b
    Example:
      jaxdrift design --delta 0.5:2:7 --rounds 100 -o loss.json --plot loss.png
    """
    options.prepare_jax(float32)
    check_picture(plot, overwrite)
    if output is not None:
        refuse_to_replace(checked_path(output, "loss"), overwrite)
    deltas, chosen = read_deltas(delta), read_solver(solver)
    if isinstance(deltas, list) and len(deltas) > 1:
        raise ValueError("design takes one Schedule or function, or several numbers, as --delta")
    games = [options.read_game(flags, rounds, loss, each) for each in deltas]
    initial = games[0].loss
    if plot is not None and games[0].dimension > 1:
        raise ValueError("only a loss in d=1 can be plotted")

    def value(loss: Loss, delta: PyTree) -> Scalar:
        game = eqx.tree_at(lambda game: (game.loss, game.delta), games[0], (loss, delta))
        return jd.value(options.as_played(game, rounds), chosen)

    def minimise(objective: Callable[..., Scalar], delta: PyTree) -> jd.Design:
        # With δ held, rather than closed over, each design finds the last one's program in the compilation cache.
        held = ["delta", *(f"loss.{path.removeprefix('loss.')}" for path in fixed or ())]
        found = jd.design(
            lambda x: objective(**x), {"loss": initial, "delta": delta}, iterations=iterations, fixed=held
        )
        return dataclasses.replace(found, params=found.params["loss"])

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
    if output is not None:
        jd.save(result.params, output, overwrite=overwrite)
    facts = {"objective": result.objective, "iterations": len(result.history), "converged": converged}
    report(
        facts | {"delta": deltas, "least_value": least, "loss": result.params, "output": output and str(output)}, json
    )
    if plot is not None:
        _draw_design(initial, result, plot, overwrite)


def _draw_design(initial: Loss, result: jd.Design, path: Path, overwrite: bool) -> None:
    from jaxdrift import plot

    with picture(path, overwrite, panels=2) as (left, right):
        if isinstance(initial, jd.losses.ConvexMajorant):
            plot.loss(initial.target, ax=left, label="target", color="grey")
        plot.loss(initial, ax=left, label="initial", linestyle="dashed")
        plot.loss(result.params, ax=left, label="designed")
        plot.history(result, ax=right)


@options.takes_game(without=("classes", "experts"))
def calibrate(
    path: Annotated[str, Argument(metavar="PATH", help="The parameter to find, such as delta or loss.half_width.")],
    loss: options.Loss,
    target: Annotated[float, Option(help="The value to reach.")],
    bracket: Annotated[str, Option(metavar="LOW,HIGH", help="Where to look.")],
    delta: options.Delta = None,
    rounds: options.Rounds = math.inf,
    flags: options.Flags = options.NO_FLAGS,
    solver: options.Solver = None,
    plot: options.Plot = None,
    overwrite: options.Overwrite = False,
    float32: options.Float32 = False,
    json: options.Json = False,
) -> None:
    """Find the parameter at which a game has a given value.

    \b
    Example:
      jaxdrift calibrate loss.half_width --loss 'Interval(1)' --target 0.05 --bracket 0.5,3
    """
    options.prepare_jax(float32)
    check_picture(plot, overwrite)
    game = options.read_game(flags, rounds, loss, 0 if path == "delta" else delta)
    game = changed(game, horizon=np.ones(())) if path == "horizon" and isinstance(game, jd.Game) else game
    ends, chosen = read_numbers(bracket, "bracket"), read_solver(solver)
    discretize = None if flags["unscaled"] or rounds == math.inf else rounds

    def root_at(delta: PyTree) -> Scalar:
        moved = changed(game, delta=delta)
        return jd.calibrate(moved, path, target=target, bracket=ends, rounds=discretize, solver=chosen)  # type: ignore[arg-type]

    has_slope = path != "delta" and not callable(game.delta)
    root, slope = jax.value_and_grad(root_at)(game.delta) if has_slope else (root_at(game.delta), None)
    report({"path": path, "result": root, "target": target, "d_delta": slope}, json)
    if plot is not None:
        from jaxdrift.plot import sweep

        axes = {path: np.linspace(ends[0], ends[1], 101)} | ({"rounds": [discretize]} if discretize else {})
        with picture(plot, overwrite) as ax:
            sweep(jd.sweep(game, axes, solver=chosen), ax=ax)
            ax.axhline(target, color="grey", linestyle="dashed", label="target")
            ax.plot(root, target, "o", label=f"{path} = {root:.6g}")
            ax.legend()
