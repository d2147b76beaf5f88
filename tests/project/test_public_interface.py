import dataclasses
from pathlib import Path

import typer

import jaxdrift as jd
from jaxdrift._cli.app import app
from scripts import api_reference

PINNED = Path(__file__).parents[1] / "data" / "public_interface.txt"


def interface():
    for module in api_reference.MODULES:
        for item in api_reference.exported(module):
            yield f"{module.__name__}.{api_reference.usage(item)}"
            fields = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
            members = [*fields, *(call for call, _ in api_reference.members(item))]
            yield from (f"{module.__name__}.{item.__name__}.{name}" for name in members if not name.startswith("_"))
    yield from (f"jaxdrift.Status.{status.name} = {status.value}" for status in jd.Status)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"jaxdrift {name} {' '.join(parameter.opts)}" for parameter in command.params)


def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    assert set(interface()) == set(PINNED.read_text(encoding="utf-8").splitlines())


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.page()
