"""Optional dependencies."""

import importlib.util


def require_extra(extra: str, module: str) -> None:
    """Say which extra brings the module, if it is missing."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"this needs {module}, which comes with the extra jaxdrift[{extra}]; in a clone, run pip install '.[{extra}]'",
            name=module,
        )
