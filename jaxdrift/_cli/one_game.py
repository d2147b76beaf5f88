"""The commands `solve` and `play`."""

import math
from typing import Annotated

import jax
import numpy as np
from jaxtyping import Array
from typer import Option

import jaxdrift as jd
from jaxdrift._cli import options
from jaxdrift._cli.notation import read_solver
from jaxdrift._core.problem import lower
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.modules import arguments
from jaxdrift._sweep.axes import TERMS
from jaxdrift._sweep.plain import is_own
from jaxdrift.games import _paths as paths
from jaxdrift.games._common import AbstractGame, rounds_of
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.solvers._auto import choose_solver


@options.takes_game()
def solve(
    flags: options.Flags,
    report: options.Report,
    *,
    rounds: options.Rounds = math.inf,
    solver: options.Solver = None,
    tolerance: options.Tolerance = None,
    gradient: Annotated[
        list[str] | None,
        Option("--gradient", metavar="PATH", help="Differentiate in this.  [default: δ and a built-in loss's numbers]"),
    ] = None,
) -> None:
    """Solve one game: its value, its first weights and its sensitivities.

    \b
    Example:
      jaxdrift solve --loss 'Interval(half_width=1)' --delta 1 --rounds 100
    """
    report.check()
    game = options.read_game(flags, rounds)
    played = options.as_played(game, rounds)
    _check_plot(played, report)
    given = read_solver(solver)
    chosen = choose_solver(lower(played), given)
    if tolerance is not None:
        chosen = jd.tune(played, chosen, atol=tolerance)
    solution, wanted = jd.solve(played, chosen, region=0), gradient or _free_paths(game)

    def value_after(moves: list[Array]) -> Scalar:
        return jd.value(options.as_played(paths.nudged(game, wanted, moves), rounds), chosen)

    slopes = jax.grad(value_after)([0 * paths.read(game, path) for path in wanted]) if wanted else []
    report.print(
        game=game,
        rounds=rounds_of(played),
        solver=chosen,
        value=solution.value,
        error_estimate=solution.error_estimate,
        weights=solution.weights(np.asarray(played.start)),
        gradient=dict(zip(wanted, slopes, strict=True)),
    )
    if report.plot:
        _draw_solution(played, given, report)


def _check_plot(game: AbstractGame, report: options.Report) -> None:
    if report.plot:
        from jaxdrift.plot._solutions import check_plottable

        check_plottable(lower(game, check=False))


def _free_paths(game: AbstractGame) -> list[str]:
    """What to differentiate in by default: the numbers of the game's terms, but for vectors, and of a built-in loss."""
    parts = {name: getattr(game, name, None) for name in TERMS if name not in options.VECTORS}
    if not is_own(game.loss):
        fixed = paths.fixed_fields(game.loss)
        parts |= {f"loss.{name}": part for name, part in arguments(game.loss).items() if name not in fixed}
    schedule = ["delta.times", "delta.values"] if isinstance(game.delta, jd.Schedule) else []
    return schedule + [path for path, part in parts.items() if isinstance(part, jax.Array)]


def _draw_solution(game: AbstractGame, solver: jd.solvers.Solver | None, report: options.Report) -> None:
    from jaxdrift import plot

    problem, shares = lower(game), np.array([0, 0.5, 0.9] if game.dimension == 1 else [0])
    times = np.unique(np.floor(shares * problem.rounds)) if problem.rounds else problem.in_own_time(shares)
    solution = jd.solve(game, solver, times="all" if problem.adversary_stops and game.dimension == 1 else times)
    with report.picture(panels=2 + problem.adversary_stops) as panels:
        plot.potential(solution, times, ax=panels[0])
        plot.weights(solution, times, ax=panels[1])
        if problem.adversary_stops:
            plot.stopping(solution, ax=panels[2])


@options.takes_game("drift")
def play(
    flags: options.Flags,
    report: options.Report,
    *,
    rounds: options.Rounds = 100,
    sheep: Annotated[int, Option(help="How many sheep play.")] = 10_000,
    seed: Annotated[int, Option(help="The seed of the adversary's draws.")] = 0,
    solver: options.Solver = None,
) -> None:
    """Let sheep play a game between the optimal shepherd and adversary.

    \b
    Example:
      jaxdrift play --loss 'Interval(half_width=1)' --rounds 100 --sheep 10000 --plot sheep.png
    """
    report.check()
    game = options.read_game(flags, rounds)
    played, chosen = options.as_played(game, rounds), read_solver(solver)
    if not isinstance(played, jd.DiscreteGame | SymmetricGame) or played.rounds is None:
        raise ValueError("sheep play a finite number of rounds")
    _check_plot(played, report)
    result = jd.play(played, sheep=sheep, key=jax.random.key(seed), trajectories=bool(report.plot), solver=chosen)
    report.print(
        game=game,
        rounds=played.rounds,
        sheep=sheep,
        loss=result.loss,
        bound=result.bound,
        least_surplus=result.surplus.min(),
    )
    if report.plot:
        from jaxdrift.plot import density, trajectories

        solution = jd.solve(played, chosen, times="all" if played.dimension == 1 else [played.rounds * 3 // 4])
        with report.picture(panels=2) as (left, right):
            trajectories(result, solution, ax=left)
            density(jd.density(played, chosen, times="all" if played.dimension == 1 else None), solution, ax=right)
