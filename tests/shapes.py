"""Checking the package's shape annotations while the tests run, on NumPy's arrays as well as JAX's."""

import functools
import importlib
import inspect
import pkgutil
import types
import typing

import jaxtyping


@functools.cache
def _of_any_type(annotation):
    is_array = isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)
    return jaxtyping.Shaped[typing.Any, annotation.dim_str] if is_array else None


def _check(value, annotation, name):
    if hasattr(value, "shape") and hasattr(value, "dtype") and isinstance(annotation, typing.Hashable):
        wanted = _of_any_type(annotation)
        if wanted is not None and not isinstance(value, wanted):
            raise AssertionError(f"{name} has shape {value.shape}, not [{annotation.dim_str}]")


def checked(function):
    if not isinstance(function, types.FunctionType):
        return function
    annotations = function.__annotations__
    if not any(isinstance(each, type) and _of_any_type(each) for each in annotations.values()):
        return function
    names = function.__code__.co_varnames[: function.__code__.co_argcount]

    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        # The context makes an axis of one name have one size throughout the call.
        with jaxtyping.jaxtyped("context"):
            for name, value in (*zip(names, arguments, strict=False), *keywords.items()):
                _check(value, annotations.get(name), f"{function.__qualname__}: {name}")
            result = function(*arguments, **keywords)
            _check(result, annotations.get("return"), f"{function.__qualname__}: the result")
        return result

    return wrapper


def check_package(package):
    """Wrap every function and method of the package, wherever it has been imported."""
    modules = [
        importlib.import_module(name)
        for _, name, _ in pkgutil.walk_packages(package.__path__, "jaxdrift.")
        if "._cli" not in name and "__main__" not in name and "kernels-" not in name
    ]
    wrap = functools.cache(checked)
    for module in modules:
        for name, item in list(vars(module).items()):
            if inspect.isfunction(item) and item.__module__.startswith("jaxdrift"):
                setattr(module, name, wrap(item))
            elif inspect.isclass(item) and item.__module__ == module.__name__:
                for attribute, method in list(vars(item).items()):
                    # Public methods check their own arguments, with messages that tests expect.
                    if (
                        inspect.isfunction(method)
                        and attribute not in ("__init__", "__call__", "breakpoints")
                        and not (attribute[0] != "_" and name in package.__all__)
                    ):
                        setattr(item, attribute, wrap(method))
