"""Why a game fails."""

import enum


class Status(enum.IntEnum):
    """Why a game has no value. `OK` is 0; the codes are stored in files and never change.

    - `BAD_INPUT`: a parameter is not finite or is out of range, or the solver does not apply.
    - `TOO_FEW_ROUNDS`: δ exceeds δ₀, so the recursion is not the value of any game.
    - `BAD_LOSS`: the loss is not finite where sheep can go, or grows too fast to have a mean.
    - `BAND_TOO_NARROW`: sheep leave the `band` of the lattice that `Recursion` keeps.
    - `GRID_TOO_COARSE`: the drift is too strong for the solver's `points`.
    - `NOT_CONVERGED`: an iteration ran out of steps.
    - `TOO_LARGE`: the game needs more than the solver's `memory_limit`.
    - `TOLERANCE_NOT_MET`: no affordable grid reaches the tolerance.
    - `ILLEGAL_MOVE`: a player broke the rules of the game.
    - `SPOILED_BY_ROUNDING`: the start is so far from the origin that the precision cannot hold the sheep's positions.
    """

    OK = 0
    BAD_INPUT = 1
    TOO_FEW_ROUNDS = 2
    BAD_LOSS = 3
    BAND_TOO_NARROW = 4
    GRID_TOO_COARSE = 5
    NOT_CONVERGED = 6
    TOO_LARGE = 7
    TOLERANCE_NOT_MET = 8
    ILLEGAL_MOVE = 9
    SPOILED_BY_ROUNDING = 10


class GameError(ValueError):
    """The `ValueError` of a bad game, with the status that it gets in a batch. No other error becomes a status."""

    def __init__(self, message: str, status: Status = Status.BAD_INPUT):
        super().__init__(message)
        self.status = status
