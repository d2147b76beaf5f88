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
from jaxdrift._core.solver import Solver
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


LOSSES: Names = {name: getattr(losses, name) for name in losses.__all__ if name not in ("Custom", "Loss", "Region")}
STEPS: Names = {"regular": steps.regular, "triangle": steps.triangle}
NORMS: Names = {"Polytope": norms.Polytope}
SOLVERS: Names = {name: getattr(solvers, name) for name in solvers.__all__ if name != "Solver"}
_ARGUMENTS: Names = {**LOSSES, **STEPS, "linspace": _evenly}
_CONSTANTS: dict[str, Any] = {"inf": math.inf, "infinity": math.inf, "nan": math.nan, "true": True, "false": False}
_CONSTANTS |= {backend: backend for backend in get_args(Backend)}


def folded(word: str) -> str:
    """A name without its letter case or its separators."""
    return re.sub(r"[-_ ]", "", word).lower()


def read(value: Any, what: str, names: Names | None = None) -> Any:
    """The numbers, lists and objects that a text, or a value from a TOML file, stands for."""
    if isinstance(value, list):
        return _joined([read(entry, what, names) for entry in value])
    if isinstance(value, dict):
        fields = {key.lower(): entry for key, entry in value.items()}
        if not isinstance(name := fields.pop("type", None), str):
            raise ValueError(f"{what}: expected numbers, a range such as '0:2:11', or a table with a type, not {value}")
        return _build(
            name, [], {key: read(entry, what, _ARGUMENTS) for key, entry in fields.items()}, what, names or {}
        )
    if not isinstance(value, str):
        return value
    # A hyphen between letters is part of a name, as in zero-one.
    source = re.sub(r"(?<=[A-Za-z]{2})-(?=[A-Za-z])", "_", _RANGE.sub(r"linspace(\1, \2, \3)", value.strip()))
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise _unreadable(value, what) from error
    return _interpret(tree, value, what, {**(names or {}), "linspace": _evenly})


def _unreadable(text: str, what: str) -> ValueError:
    return ValueError(
        f"{what}: cannot read {text!r}; write a number, a list such as 0.5,1,2, a range as first:last:count, "
        "or a call such as Interval(half_width=1)"
    )


def _interpret(node: ast.expr, text: str, what: str, names: Names) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Constant(value=str() as word) if word in get_args(Backend):
            return word
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=ast.Constant() | ast.Name() as operand):
            return (-1 if isinstance(sign, ast.USub) else 1) * _interpret(operand, text, what, {})
        case ast.List(elts=entries) | ast.Tuple(elts=entries):
            return _joined([_interpret(entry, text, what, names) for entry in entries])
        case ast.Name(id=name):
            return _CONSTANTS[name.lower()] if name.lower() in _CONSTANTS else _build(name, [], {}, what, names)
        case ast.Call(func=ast.Name(id=name), args=positional, keywords=named):
            keywords = {str(word.arg).lower(): _interpret(word.value, text, what, _ARGUMENTS) for word in named}
            return _build(
                name, [_interpret(entry, text, what, _ARGUMENTS) for entry in positional], keywords, what, names
            )
    raise _unreadable(text, what)


def _joined(entries: list[Any]) -> Any:
    """A list, in which a range stands for its values."""
    if any(isinstance(entry, Schedule) for entry in entries):
        return [value for entry in entries for value in (entry if isinstance(entry, np.ndarray) else [entry])]
    if any(isinstance(entry, np.ndarray) for entry in entries):
        return np.concatenate([np.atleast_1d(entry) for entry in entries])
    return entries


def _build(name: str, positional: list[Any], keywords: dict[str, Any], what: str, names: Names) -> Any:
    spellings = {folded(choice): choice for choice in names}
    if folded(name) not in spellings:
        choices = [choice for choice in names if choice != "linspace"]
        raise ValueError(f"{what}: unknown name {name!r}; {suggestion(name, choices) if choices else 'give numbers'}")
    return call(names[spellings[folded(name)]], positional, {key.replace("-", "_"): x for key, x in keywords.items()})


def read_numbers(value: Any, what: str) -> np.ndarray:
    """The values of an axis, from numbers and ranges or lists of them."""
    parts = [read(part, what) for part in (value if isinstance(value, list) else [value])]
    texts = not isinstance(value, list) or all(isinstance(part, str) for part in value)
    if any(isinstance(part, bool) for part in parts) or not parts:
        raise ValueError(f"{what} must be one or more numbers, not {value!r}")
    try:
        return np.concatenate(
            [np.atleast_1d(np.asarray(part, float)) for part in (parts if texts else [_joined(parts)])]
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be numbers, or arrays of one shape, not {value!r}") from error


def read_deltas(value: Any, folder: Path = Path()) -> np.ndarray | list[Any]:
    """Numbers, or a list if there is a `Schedule` or a function among them."""
    if any(map(names_code, value if isinstance(value, list) else [value])):
        return read_terms(value, "delta", folder)
    if "schedule" not in str(value).lower():
        return read_numbers(value, "delta")
    parts = [read(part, "delta", {"Schedule": Schedule}) for part in (value if isinstance(value, list) else [value])]
    return [delta for part in parts for delta in (part if isinstance(part, list | np.ndarray) else [part])]


def names_code(value: object) -> bool:
    return isinstance(value, str) and _IMPORT_PATH.fullmatch(value.strip()) is not None


def read_term(value: Any, what: str, folder: Path = Path()) -> Any:
    """A coefficient of the game: numbers, the user's own MODULE:NAME, or for `stopping` the word adversary."""
    if names_code(value):
        return _imported(what, value.strip(), folder)
    is_adversary = what == "stopping" and isinstance(value, str) and folded(value) == "adversary"
    return "adversary" if is_adversary else read(value, what, {"Schedule": Schedule} if what == "delta" else None)


def read_terms(value: Any, what: str, folder: Path = Path()) -> np.ndarray | list[Any]:
    """The values of an axis of coefficients: an array if all are numbers."""
    parts = value if isinstance(value, list) else [value]
    if not any(names_code(part) or "adversary" in str(part).lower() for part in parts):
        return read_numbers(value, what)
    words = [
        word for part in parts for word in (part.split(",") if isinstance(part, str) and "(" not in part else [part])
    ]
    terms = [read_term(word, what, folder) for word in words]
    return [each for term in terms for each in (term if isinstance(term, list | np.ndarray) else [term])]


def read_delta(value: Any) -> Any:
    if len(deltas := read_deltas(value)) != 1:
        raise ValueError(
            f"delta must be one number, one Schedule or one function, not {value!r}; use jaxdrift sweep for several"
        )
    return deltas[0]


def read_loss(value: Any, folder: Path = Path()) -> tuple[str, Loss]:
    """A loss and its label. Files and modules are looked for in `folder`."""
    text = value.strip() if isinstance(value, str) else ""
    if text.lower().endswith(".json"):
        return text, load(folder / Path(text).expanduser())
    if _IMPORT_PATH.fullmatch(text):
        return text, as_loss(_imported("loss", text, folder))
    loss = read(value, "loss", LOSSES)
    if not isinstance(loss, Loss):
        raise ValueError(f"loss must be one loss, such as Interval(half_width=1), not {value!r}")
    return repr(loss), loss


def read_norm(value: Any) -> Any:
    if isinstance(value, str) and _IMPORT_PATH.fullmatch(value.strip()):
        return _imported("norm", value.strip(), Path())
    if isinstance(value, str) and "edge" in (words := [folded(word) for word in value.split(",")]):
        return "edge" if words == ["edge"] else [read_norm(word) for word in words]
    return read(value, "norm", NORMS)


def read_solver(value: Any) -> Solver | None:
    if isinstance(value, str) and _IMPORT_PATH.fullmatch(value.strip()):
        own = _imported("solver", value.strip(), Path())
        return own() if isinstance(own, type) else own
    return read(value, "solver", SOLVERS)


def _imported(what: str, text: str, folder: Path) -> Any:
    """What `module:name` stands for, or the result of the call `module:name(arguments)`."""
    path, _, arguments = text.partition("(")
    sys.path.extend(place for place in (str(folder.resolve()), str(Path.cwd())) if place not in sys.path)
    try:
        found = pkgutil.resolve_name(path.strip())
    except Exception as error:
        raise ValueError(f"{what}: cannot import {path!r}: {type(error).__name__}: {error}") from error
    return read(f"own({arguments}", what, {"own": found}) if arguments else found
