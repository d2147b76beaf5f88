"""A sweep's settings, from flags or a TOML file, as the arguments of `sweep`."""

import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrift._cli.notation import (
    STEPS,
    folded,
    names_code,
    read,
    read_deltas,
    read_loss,
    read_norm,
    read_numbers,
    read_solver,
    read_term,
    read_terms,
)
from jaxdrift._cli.options import GAME_FLAGS, make_game
from jaxdrift._numerics.arrays import show
from jaxdrift._sweep.axes import Typed
from jaxdrift.games._paths import suggestion

Settings = dict[str, Any]

_SWITCHES = ("unscaled", "overwrite", "extend", "float32")
_KEYS = ("loss", "delta", "rounds", *GAME_FLAGS, "axis", "solver", "tolerance", "gradient")
# These may name a function of the user's own.
FUNCTIONS = {"delta", "diffusion", "running_cost", "drift"}
_SPELLINGS = {folded(key): key for key in (*_KEYS, "output", *_SWITCHES)} | {
    "losses": "loss",
    "axes": "axis",
    "gradients": "gradient",
    "atol": "tolerance",
}
_MOST_BYTES = 10**7


def read_file(path: Path) -> Settings:
    """The keys of a TOML file, which are the names of the flags."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_BYTES:,} bytes; write long axes as first:last:count")
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from error
    settings: Settings = {}
    for word, value in document.items():
        if (key := _SPELLINGS.get(folded(word))) is None:
            raise ValueError(f"{path}: unknown key {word!r}; {suggestion(word, _SPELLINGS.values())}")
        if key in settings:
            raise ValueError(f"{path} sets {key!r} twice")
        settings[key] = value
    expected: dict[str, Any] = dict.fromkeys(_SWITCHES, bool) | {"output": str, "axis": dict}
    for key in settings.keys() & expected.keys():
        if not isinstance(settings[key], expected[key]):
            wanted = {bool: "true or false", str: "a quoted file name", dict: "a table of paths"}[expected[key]]
            raise ValueError(f"{path}: {key} must be {wanted}, not {settings[key]!r}")
    if "output" in settings:
        settings["output"] = path.parent / Path(settings["output"]).expanduser()
    return settings | {"axis": _flattened(settings.get("axis", {}))}


def _flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted dotted path as nested tables."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def sweep_arguments(settings: Settings, folder: Path) -> dict[str, Any]:
    """The arguments of `sweep`. A loss's file or module is looked for in `folder`."""
    choices = {}
    if "loss" in settings:
        choices["loss"] = _labelled(settings["loss"], "loss", lambda value: [read_loss(value, folder)])
    choices |= {key: _labelled(settings[key], key, _with_code(key, folder)) for key in _READERS if key in settings}
    numbers: dict[str, Any] = {
        key: read_numbers(settings[key], key) for key in ("classes", "experts") if key in settings
    }
    sizes = {key: values[0] for key, values in numbers.items()}
    if "delta" in settings or "experts" not in settings:
        numbers["delta"] = read_deltas(settings.get("delta", 1), folder)
    numbers |= {
        key: read_terms(settings[key], key, folder)
        for key in ("running_cost", "stopping", "horizon")
        if key in settings
    }
    # One function or word is a part of the game, so that its arrays can be axes.
    single = [
        key
        for key, values in numbers.items()
        if len(values) == 1 and (callable(values[0]) or isinstance(values[0], str))
    ]
    terms = sizes | ({"delta": 0} if "delta" in numbers else {}) | {key: numbers.pop(key)[0] for key in single}
    if "rounds" in settings:
        numbers["rounds"] = read_numbers(settings["rounds"], "rounds")
    game = make_game(
        **{key: next(iter(values.values())) for key, values in choices.items()},
        **terms,
        drift=read_term(settings.get("drift"), "drift", folder),
        rounds=numbers.get("rounds", [math.inf])[0],
        start=read(settings.get("start"), "start"),
        unscaled=settings.get("unscaled", False),
    )
    axes: dict[str, Any] = {
        key: values for key, values in choices.items() if key == "loss" or len(values) > 1
    } | numbers
    for path, values in settings.get("axis", {}).items():
        if (path := _as_path(path)) in (*_KEYS, "output") and path not in ("start", "drift", "horizon"):
            raise ValueError(f"{path!r} is a setting of its own, not an axis; in a file, put it above the [axis] table")
        axes[path] = read_numbers(values, path)
    axes |= {path: Typed(values) for path, values in axes.items() if isinstance(values, np.ndarray)}
    solvers = [read_solver(solver) for solver in _as_list(settings.get("solver", []))]
    gradients = [_as_path(path) for text in _as_list(settings.get("gradient", [])) for path in str(text).split(",")]
    tolerance = read(settings.get("tolerance"), "tolerance")
    return {"game": game, "axes": axes, "solver": solvers, "atol": tolerance, "gradients": gradients}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_path(text: str) -> str:
    """Built-in names are in lower case. Those in a user's own `params` are left as they are."""
    head, params, rest = text.strip().partition("params.")
    return head.lower().replace("-", "_") + params + rest


def _labelled(value: Any, what: str, reader: Callable[[Any], list[tuple[Any, Any]]]) -> dict[Any, Any]:
    """The choices for one setting. A table without a `type` gives their labels."""
    if isinstance(value, dict) and "type" not in map(str.lower, value):
        pairs = [(label, choice) for label, entry in value.items() for _, choice in reader(entry)]
    elif isinstance(value, list) and (what == "loss" or any(isinstance(entry, str | dict) for entry in value)):
        pairs = [pair for entry in value for pair in reader(entry)]
    else:
        pairs = reader(value)
    if not pairs:
        raise ValueError(f"{what} has no values")
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"{what} has two values with one label; drop one, or label them in a table of a TOML file")
    return dict(pairs)


def _with_code(key: str, folder: Path) -> Callable[[Any], list[tuple[Any, Any]]]:
    def reader(value: Any) -> list[tuple[Any, Any]]:
        return (
            [(value, read_term(value, key, folder))] if key in FUNCTIONS and names_code(value) else _READERS[key](value)
        )

    return reader


def _norms(value: Any) -> list[tuple[Any, Any]]:
    norms = read_norm(value)
    norms = list(norms) if isinstance(norms, list | np.ndarray) else [norms]
    return [
        (float(norm) if isinstance(norm, int | float) else norm if isinstance(norm, str) else repr(norm), norm)
        for norm in norms
    ]


def _arrays(what: str, several: tuple[int, ...]) -> Callable[[Any], list[tuple[Any, Any]]]:
    """A reader of one array, or of a list of them, which has one of `several` dimensions."""

    def reader(value: Any) -> list[tuple[Any, Any]]:
        try:
            array = np.asarray(read(value, what, STEPS), float)
        except TypeError as error:
            raise ValueError(f"{what} must be a rectangular array of numbers, not {value!r}") from error
        return [
            (each.item() if each.ndim == 0 else show(each), each)
            for each in (array if array.ndim in several else [array])
        ]

    return reader


_READERS = {"norm": _norms, "steps": _arrays("steps", (3,)), "diffusion": _arrays("diffusion", (1, 3, 4))}
