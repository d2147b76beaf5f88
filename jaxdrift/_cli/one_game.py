"""The commands `solve` and `play`."""

import math
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
from jaxtyping import Array
from typer import Option

import jaxdrift as jd
from jaxdrift._cli import options
from jaxdrift._cli.notation import read_solver
from jaxdrift._cli.output import check_picture, picture, report
from jaxdrift._core.problem import lower
from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.modules import arguments
from jaxdrift._sweep.plain import is_own
from jaxdrift.games import _paths as paths
from jaxdrift.games._common import AbstractGame, rounds_of
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.losses._base import Loss
from jaxdrift.solvers._auto import choose_solver


@options.takes_game()
def solve(
    loss: options.Loss = None,
    delta: options.Delta = None,
    rounds: options.Rounds = math.inf,
    flags: options.Flags = options.NO_FLAGS,
    solver: options.Solver = None,
    tolerance: options.Tolerance = None,
    gradient: Annotated[
        list[str] | None,
        Option("--gradient", metavar="PATH", help="Differentiate in this.  [default: δ and a built-in loss's numbers]"),
    ] = None,
    plot: options.Plot = None,
    overwrite: options.Overwrite = False,
    float32: options.Float32 = False,
    json: options.Json = False,
) -> None:
    """Solve one game: its value, its first weights and its sensitivities.

    \b
    Example:
      jaxdrift solve --loss 'Interval(half_width=1)' --delta 1 --rounds 100
    """
    options.prepare_jax(float32)
    check_picture(plot, overwrite)
    game = options.read_game(flags, rounds, loss, delta)
    played = options.as_played(game, rounds)
    _check_plot(played, plot)
    wanted = gradient or [
        *(["delta.times", "delta.values"] if isinstance(game.delta, jd.Schedule) else []),
        *(
            name
            for name in ("delta", "running_cost", "stopping", "horizon")
            if isinstance(getattr(game, name, None), jax.Array)
        ),
        *_loss_paths(game.loss),
    ]
    chosen = choose_solver(lower(played), read_solver(solver))
    if tolerance is not None:
        chosen = jd.tune(played, chosen, atol=tolerance)
    solution = jd.solve(played, chosen, region=0)
    report(
        {
            "game": game,
            "rounds": None if rounds == math.inf else int(rounds),
            "solver": chosen,
            "value": solution.value,
            "error_estimate": solution.error_estimate,
            "weights": solution.weights(np.asarray(played.start)),
            "gradient": _sensitivities(game, wanted, rounds, chosen),
        },
        json,
    )
    if plot is not None:
        _draw_solution(played, read_solver(solver), plot, overwrite)


def _check_plot(game: AbstractGame, plot: Path | None) -> None:
    if plot is not None:
        from jaxdrift.plot._canvas import check_plottable

        check_plottable(lower(game, check=False))


def _loss_paths(loss: Loss) -> list[str]:
    if is_own(loss):
        return []
    free = {name: value for name, value in arguments(loss).items() if name not in paths.fixed_fields(loss)}
    return [f"loss.{name}" for name, value in free.items() if isinstance(value, jax.Array)]


def _sensitivities(game: AbstractGame, wanted: list[str], rounds: float, solver: Solver) -> dict[str, Array]:
    def value_after(moves: list[Array]) -> Scalar:
        return jd.value(options.as_played(paths.nudged(game, wanted, moves), rounds), solver)

    slopes = jax.grad(value_after)([0 * paths.read(game, path) for path in wanted]) if wanted else []
    return dict(zip(wanted, slopes, strict=True))


def _draw_solution(game: AbstractGame, solver: Solver | None, path: Path, overwrite: bool) -> None:
    from jaxdrift import plot

    fractions = [0, 0.5, 0.9] if game.dimension == 1 else [0]
    rounds = rounds_of(game)
    times = (
        lower(game).in_own_time(np.array(fractions))
        if rounds is None
        else np.unique(np.floor(np.multiply(fractions, rounds)))
    )
    stops = isinstance(game.stopping, str)
    solution = jd.solve(game, solver, times="all" if stops and game.dimension == 1 else times)
    with picture(path, overwrite, panels=2 + stops) as panels:
        plot.potential(solution, times, ax=panels[0])
        plot.weights(solution, times, ax=panels[1])
        if stops:
            plot.stopping(solution, ax=panels[2])


@options.takes_game(without=("drift",))
def play(
    loss: options.Loss = None,
    delta: options.Delta = None,
    rounds: options.Rounds = 100,
    sheep: Annotated[int, Option(help="How many sheep play.")] = 10_000,
    seed: Annotated[int, Option(help="The seed of the adversary's draws.")] = 0,
    flags: options.Flags = options.NO_FLAGS,
    solver: options.Solver = None,
    plot: options.Plot = None,
    overwrite: options.Overwrite = False,
    float32: options.Float32 = False,
    json: options.Json = False,
) -> None:
    """Let sheep play a game between the optimal shepherd and adversary.

    \b
    Example:
      jaxdrift play --loss 'Interval(half_width=1)' --rounds 100 --sheep 10000 --plot sheep.png
    """
    options.prepare_jax(float32)
    check_picture(plot, overwrite)
    game = options.read_game(flags, rounds, loss, delta)
    played, chosen = options.as_played(game, rounds), read_solver(solver)
    if not isinstance(played, jd.DiscreteGame | SymmetricGame) or played.rounds is None:
        raise ValueError("sheep play a finite number of rounds")
    _check_plot(played, plot)
    result = jd.play(played, sheep=sheep, key=jax.random.key(seed), trajectories=plot is not None, solver=chosen)
    facts = {"loss": result.loss, "bound": result.bound, "least_surplus": result.surplus.min()}
    report({"game": game, "rounds": played.rounds, "sheep": sheep} | facts, json)
    if plot is not None:
        from jaxdrift.plot import density, trajectories

        solution = jd.solve(played, chosen, times="all" if played.dimension == 1 else [played.rounds * 3 // 4])
        with picture(plot, overwrite, panels=2) as (left, right):
            trajectories(result, solution, ax=left)
            density(jd.density(played, chosen, times="all" if played.dimension == 1 else None), solution, ax=right)
