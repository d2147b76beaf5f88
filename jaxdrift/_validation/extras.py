"""Optional dependencies."""

import importlib.util


def require_extra(extra: str, module: str) -> None:
    """Say which extra brings the module, if it is missing."""
    if importlib.util.find_spec(module) is None:
        remedy = f"in a clone, run pip install '.[{extra}]'"
        raise ModuleNotFoundError(f"this needs {module}, from the extra jaxdrift[{extra}]; {remedy}", name=module)
