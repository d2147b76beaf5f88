"""The notation of flags and sweep files: numbers, ranges, and calls such as `Interval(half_width=1)`.

Text is parsed and never evaluated. The one thing that runs the user's code is a name such as `module:name`.
"""

import ast
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np

from jaxdrift import losses, norms, solvers, steps
from jaxdrift._native.backends import Backend
from jaxdrift._numerics.checks import as_count
from jaxdrift._sweep.axes import MOST_GAMES
from jaxdrift._sweep.files import load
from jaxdrift._sweep.plain import call
from jaxdrift.games._coefficients import Schedule
from jaxdrift.games._paths import suggestion
from jaxdrift.losses._base import Loss, as_loss

Names = Mapping[str, Callable[..., Any]]

_NUMBER = r"[-+]?[\d._]+(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\s*:\s*({_NUMBER})\s*:\s*({_NUMBER})")
_IMPORT_PATH = re.compile(r"([A-Za-z_][\w.]*:[A-Za-z_][\w.]*)\s*(\(.*\))?")


def _evenly(first: float, last: float, count: int) -> np.ndarray:
    if as_count(count, "the count in first:last:count", least=1 if first == last else 2) > MOST_GAMES:
        raise ValueError(f"a range of {count:,.0f} values is over the limit of {MOST_GAMES:,}")
    return np.linspace(first, last, int(count))


_LOSSES: Names = {name: getattr(losses, name) for name in losses.__all__ if name not in ("Custom", "Loss", "Region")}
_STEPS: Names = {"regular": steps.regular, "triangle": steps.triangle}
# What the value of each setting may call, beside a range; and what the arguments of any call may.
_CALLS: dict[str, Names] = {
    "loss": _LOSSES,
    "steps": _STEPS,
    "norm": {"Polytope": norms.Polytope},
    "delta": {"Schedule": Schedule},
    "solver": {name: getattr(solvers, name) for name in solvers.__all__ if name != "Solver"},
}
_ARGUMENTS: Names = {**_LOSSES, **_STEPS}
_CONSTANTS: dict[str, Any] = {"inf": math.inf, "infinity": math.inf, "nan": math.nan, "true": True, "false": False}
_WORDS = (*get_args(Backend), "adversary", "edge")
_CONSTANTS |= {word: word for word in _WORDS}


def folded(word: str) -> str:
    """A name without its letter case or its separators."""
    return re.sub(r"[-_ ]", "", word).lower()


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def names_code(value: object) -> bool:
    return isinstance(value, str) and _IMPORT_PATH.fullmatch(value.strip()) is not None


def read(value: Any, what: str, folder: Path = Path()) -> Any:
    """What a text, or a value from a TOML file, stands for in the setting `what`.

    That is numbers, lists and objects; or the user's own `module:name`, which is looked for in `folder` too; or the
    result of the call `module:name(arguments)`.
    """
    if names_code(value):
        return _imported(value.strip(), what, folder)
    found = _parsed(value, what, _CALLS.get(what, {}))
    if isinstance(found, bool):
        raise ValueError(f"{what} must be something other than true or false, but is {value!r}")
    return found


def _imported(text: str, what: str, folder: Path) -> Any:
    path, _, arguments = text.partition("(")
    sys.path.extend(place for place in (str(folder.resolve()), str(Path.cwd())) if place not in sys.path)
    try:
        found = pkgutil.resolve_name(path.strip())
    except Exception as error:
        raise ValueError(f"{what}: cannot import {path!r}: {type(error).__name__}: {error}") from error
    return _parsed(f"own({arguments}", what, {"own": found}) if arguments else found


def _parsed(value: Any, what: str, names: Names) -> Any:
    if isinstance(value, list):
        return _joined([_parsed(entry, what, names) for entry in value])
    if isinstance(value, dict):
        fields = {key.lower(): entry for key, entry in value.items()}
        if not isinstance(name := fields.pop("type", None), str):
            raise ValueError(f"{what}: expected numbers, a range such as '0:2:11', or a table with a type, not {value}")
        keywords = {key.replace("-", "_"): _parsed(entry, what, _ARGUMENTS) for key, entry in fields.items()}
        return call(_named(name, what, names), [], keywords)
    if not isinstance(value, str):
        return value
    # A hyphen between letters is part of a name, as in zero-one.
    source = re.sub(r"(?<=[A-Za-z]{2})-(?=[A-Za-z])", "_", _RANGE.sub(r"linspace(\1, \2, \3)", value.strip()))
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise _unreadable(value, what) from error
    return _interpret(tree, value, what, names)


def _unreadable(text: str, what: str) -> ValueError:
    return ValueError(
        f"{what}: cannot read {text!r}; write a number, a list such as 0.5,1,2, a range as first:last:count, "
        "or a call such as Interval(half_width=1)"
    )


def _interpret(node: ast.expr, text: str, what: str, names: Names) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Constant(value=str() as word) if word in _WORDS:
            return word
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=ast.Constant() | ast.Name() as operand):
            return (-1 if isinstance(sign, ast.USub) else 1) * _interpret(operand, text, what, {})
        case ast.List(elts=entries) | ast.Tuple(elts=entries):
            return _joined([_interpret(entry, text, what, names) for entry in entries])
        case ast.Name(id=name):
            return _CONSTANTS[name.lower()] if name.lower() in _CONSTANTS else call(_named(name, what, names), [], {})
        case ast.Call(func=ast.Name(id=name), args=positional, keywords=named):
            keywords = {str(word.arg).lower(): _interpret(word.value, text, what, _ARGUMENTS) for word in named}
            arguments = [_interpret(entry, text, what, _ARGUMENTS) for entry in positional]
            return call(_named(name, what, names), arguments, keywords)
    raise _unreadable(text, what)


def _named(name: str, what: str, names: Names) -> Callable[..., Any]:
    spellings = {folded(choice): function for choice, function in names.items()} | {"linspace": _evenly}
    if folded(name) not in spellings:
        raise ValueError(f"{what}: unknown name {name!r}; {suggestion(name, names) if names else 'give numbers'}")
    return spellings[folded(name)]


def _are_numbers(entries: list[Any]) -> bool:
    return all(isinstance(entry, int | float | list | np.ndarray) for entry in entries)


def _joined(entries: list[Any]) -> Any:
    """A list, in which a range stands for its values."""
    if _are_numbers(entries) and any(isinstance(entry, np.ndarray) for entry in entries):
        return np.concatenate([np.atleast_1d(entry) for entry in entries])
    return [value for entry in entries for value in (entry if isinstance(entry, np.ndarray) else [entry])]


def read_values(value: Any, what: str, folder: Path = Path()) -> np.ndarray | list[Any]:
    """The values of an axis, from one text or several: an array if all are numbers, and otherwise a list."""
    parts = [read(part, what, folder) for part in as_list(value)]
    entries = [entry for part in parts for entry in as_list(part)]
    if not _are_numbers(entries):
        return _joined(entries)
    # Each text adds its values to the axis, while each list in a TOML list is one value, a vector.
    are_texts = all(isinstance(part, str) for part in as_list(value))
    try:
        return np.concatenate([np.array(part, float, ndmin=1) for part in (parts if are_texts else [_joined(parts)])])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be one or more numbers, or arrays of one shape, not {value!r}") from error


def read_loss(value: Any, folder: Path = Path()) -> tuple[str, Loss]:
    """A label, and the loss. Files and modules are looked for in `folder`."""
    text = value.strip() if isinstance(value, str) else ""
    if text.lower().endswith(".json"):
        return text, load(folder / Path(text).expanduser())
    loss = read(value, "loss", folder)
    if names_code(text):
        return text, as_loss(loss)
    if not isinstance(loss, Loss):
        raise ValueError(f"loss must be one loss, such as Interval(half_width=1), not {value!r}")
    return repr(loss), loss


def read_solver(value: Any) -> solvers.Solver | None:
    """The user's own class stands for its default settings."""
    solver = read(value, "solver")
    return solver() if isinstance(solver, type) else solver
