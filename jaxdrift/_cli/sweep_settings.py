"""A sweep's settings, from flags or a TOML file, as the arguments of `sweep`."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrift._cli.notation import as_list, folded, names_code, read, read_loss, read_solver, read_values
from jaxdrift._cli.options import GAME_FLAGS, SWITCHES, VECTORS, make_game
from jaxdrift._numerics.arrays import show
from jaxdrift._sweep.axes import Typed
from jaxdrift._sweep.plain import OPTIONAL_TERMS
from jaxdrift.games._paths import suggestion

Settings = dict[str, Any]

_SWITCHES = (*SWITCHES, "overwrite", "extend")
_KEYS = (*GAME_FLAGS, "rounds", "axis", "solver", "tolerance", "gradient", "output")
_SPELLINGS = {folded(key): key for key in (*_KEYS, *_SWITCHES)} | {
    "losses": "loss",
    "axes": "axis",
    "gradients": "gradient",
    "atol": "tolerance",
}
_KINDS: dict[str, tuple[type, str]] = {"output": (str, "a quoted file name"), "axis": (dict, "a table of paths")}
_KINDS |= dict.fromkeys(_SWITCHES, (bool, "true or false"))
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
        kind, wanted = _KINDS.get(key, (object, ""))
        if not isinstance(value, kind):
            raise ValueError(f"{path}: {key} must be {wanted}, not {value!r}")
        settings[key] = value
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
    """The arguments of `sweep`. The user's files and modules are looked for in `folder`."""
    if "experts" not in settings:
        settings = {"delta": 1} | settings
    fields: Settings = {}
    axes: Settings = {}
    for key in (*GAME_FLAGS, "rounds"):
        if key not in settings:
            continue
        if key in VECTORS:
            fields[key] = read(settings[key], key, folder)
        elif key in ("loss", "norm", "steps", "diffusion"):
            choices = _labelled(settings[key], key, folder)
            fields[key] = next(iter(choices.values()))
            if key == "loss" or len(choices) > 1:
                axes[key] = choices
        else:
            values = read_values(settings[key], key, folder)
            if len(values) == 1 and (callable(values[0]) or isinstance(values[0], str)):
                # One function or word is a part of the game, so that its arrays can be axes.
                fields[key] = values[0]
                continue
            axes[key] = values
            # The game needs its sizes, and a δ that any steps can meet. An axis adds any other term.
            if key not in OPTIONAL_TERMS:
                fields[key] = 0 if key == "delta" else values[0]
    game = make_game(settings.get("unscaled", False), **fields)

    for path, values in settings["axis"].items():
        if (path := _as_path(path)) in _KEYS and path not in (*VECTORS, "horizon"):
            raise ValueError(f"{path!r} is a setting of its own, not an axis; in a file, put it above the [axis] table")
        axes[path] = read_values(values, path, folder)
    return {
        "game": game,
        "axes": {path: Typed(values) if isinstance(values, np.ndarray) else values for path, values in axes.items()},
        "solver": [read_solver(solver) for solver in as_list(settings.get("solver", []))],
        "atol": read(settings.get("tolerance"), "tolerance"),
        "gradients": [
            _as_path(path) for text in as_list(settings.get("gradient", [])) for path in str(text).split(",")
        ],
    }


def _as_path(text: str) -> str:
    """Built-in names are in lower case. Those in a user's own `params` are left as they are."""
    head, params, rest = text.strip().partition("params.")
    return head.lower().replace("-", "_") + params + rest


def _labelled(value: Any, what: str, folder: Path) -> dict[Any, Any]:
    """The choices for one setting. A table without a `type` gives their labels."""
    if isinstance(value, dict) and "type" not in map(str.lower, value):
        pairs = [(label, choice) for label, entry in value.items() for _, choice in _choices(entry, what, folder)]
    elif isinstance(value, list) and (what == "loss" or any(isinstance(entry, str | dict) for entry in value)):
        pairs = [pair for entry in value for pair in _choices(entry, what, folder)]
    else:
        pairs = _choices(value, what, folder)
    if not pairs:
        raise ValueError(f"{what} has no values")
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"{what} has two values with one label; drop one, or label them in a table of a TOML file")
    return dict(pairs)


def _choices(value: Any, what: str, folder: Path) -> list[tuple[Any, Any]]:
    """The losses, norms, steps or diffusions that one value stands for, each after its label."""
    if what == "loss":
        return [read_loss(value, folder)]
    found = read(value, what, folder)
    if what == "norm":
        norms = list(found) if isinstance(found, np.ndarray) else as_list(found)
        return [(float(norm) if isinstance(norm, int | float) else str(norm), norm) for norm in norms]
    if names_code(value):
        return [(value, found)]
    try:
        array = np.asarray(found, float)
    except TypeError as error:
        raise ValueError(f"{what} must be a rectangular array of numbers, not {value!r}") from error
    # A flat list is one set of steps, but several diffusions on a line.
    are_several = array.ndim in ((3,) if what == "steps" else (1, 3, 4))
    return [(each.item() if each.ndim == 0 else show(each), each) for each in (array if are_several else [array])]
