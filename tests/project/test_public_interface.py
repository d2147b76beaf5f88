import dataclasses
import inspect
from pathlib import Path

import typer

import jaxdrift as jd
from jaxdrift import boosting, plot
from jaxdrift._cli.app import app

PINNED = Path(__file__).parents[1] / "data" / "public_interface.txt"
MODULES = (jd, jd.games, jd.losses, jd.steps, jd.norms, jd.solvers, jd.training, plot, boosting)
NEVER_BUILT = (jd.Density, jd.Design, jd.Play, jd.Solution, jd.Status)


def exported(module):
    return [item for name in module.__all__ if not inspect.ismodule(item := getattr(module, name))]


def signature(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def usage(item):
    return item.__name__ + ("" if item in NEVER_BUILT else signature(item.__init__ if inspect.isclass(item) else item))


def methods(item):
    for name, member in inspect.getmembers(item) if inspect.isclass(item) else ():
        function = getattr(member, "fget", member)
        if inspect.isfunction(function) and function.__module__.startswith("jaxdrift"):
            yield name + ("" if isinstance(member, property) else signature(function))


def interface():
    for module in MODULES:
        for item in exported(module):
            yield f"{module.__name__}.{usage(item)}"
            fields = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
            members = [*fields, *methods(item)]
            yield from (f"{module.__name__}.{item.__name__}.{name}" for name in members if not name.startswith("_"))
    yield from (f"jaxdrift.Status.{status.name} = {status.value}" for status in jd.Status)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"jaxdrift {name} {' '.join(parameter.opts)}" for parameter in command.params)


def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    assert set(interface()) == set(PINNED.read_text(encoding="utf-8").splitlines())
