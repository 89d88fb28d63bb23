"""Imports put off until use, so that `--help` and flag errors do not wait for TensorFlow."""

import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from tfloop.errors import MissingPackage
from tfloop.util.backend import require_keras_3_on_tensorflow


def exports(package: str, module_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a `__getattr__` for a package, which imports each public name on first access.

    Args:
        package: The package's full name.
        module_by_name: For each public name, the module that defines it. If the name stands for a
            submodule, it is that submodule.
    """

    def get_attribute(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        require_keras_3_on_tensorflow()
        module_name = module_by_name[name]
        module = importlib.import_module(module_name)
        if module_name == f"{package}.{name}":
            return module
        return getattr(module, name)

    return get_attribute


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or raises MissingPackage, which says how to install it.

    Args:
        module: The module to import.
        extra: The extra of tfloop that installs it.
        purpose: What needs it. The message begins "{purpose} needs the package".
    """
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # An OSError comes from a missing shared library.
        package = module.partition(".")[0]
        raise MissingPackage(
            f"{purpose} needs the package {package} ({error}). Install tfloop's "
            f"'{extra}' extra: pip install '.[{extra}]' in its checkout."
        ) from error
