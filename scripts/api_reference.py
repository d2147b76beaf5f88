"""Writes docs/api.md from the docstrings. Run it as `python -m scripts.api_reference`."""

import inspect
import re
from pathlib import Path

import jaxdrift as jd
from jaxdrift import boosting, plot

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (jd, jd.losses, jd.steps, jd.norms, jd.solvers, plot, boosting)
NEVER_BUILT = (jd.Density, jd.Design, jd.Play, jd.Solution, jd.Status)


def exported(module):
    items = [getattr(module, name) for name in module.__all__]
    return [item for item in items if not inspect.ismodule(item)]


def signature(function):
    """The arguments, without `self` or annotations."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def usage(item):
    """How a function or a class is called."""
    if item in NEVER_BUILT:
        return item.__name__
    return item.__name__ + signature(item.__init__ if inspect.isclass(item) else item)


def members(item):
    """The usage and the docstring of each public method and property that jaxdrift defines for a class."""
    for name, member in inspect.getmembers(item) if inspect.isclass(item) else ():
        function = getattr(member, "fget", member)
        if inspect.isfunction(function) and function.__module__.startswith("jaxdrift") and not name.startswith("_"):
            yield name + ("" if isinstance(member, property) else signature(function)), function.__doc__


def markdown(docstring):
    """A docstring, with its sections as lists."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(docstring))
    text = re.sub(r"(?m)^ {4}(\w+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^(Args|Attributes|Returns):\n *", r"\1:\n\n", text).replace("Args:", "Arguments:")


def page():
    parts = ["# API reference", "`python -m scripts.api_reference` writes this page from the docstrings."]
    for module in MODULES:
        parts += [f"## {module.__name__.removeprefix('jaxdrift.')}", markdown(module.__doc__)]
        for item in exported(module):
            parts += [f"### {item.__name__}", *[f"`{usage(item)}`"] * ("(" in usage(item)), markdown(item.__doc__)]
            parts += [f"**`.{call}`** {markdown(docstring)}" for call, docstring in members(item)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
