"""Imports put off until use, so that `--help` and flag errors do not wait for TensorFlow."""

import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from tfloop.errors import InputError
from tfloop.util.backend import require_keras_3_on_tensorflow


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__` that finds each name in the module that `homes` gives for it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        require_keras_3_on_tensorflow()
        module = importlib.import_module(homes[name])
        return module if homes[name] == f"{package}.{name}" else getattr(module, name)

    return find


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise InputError(
            f"{purpose} needs the package {module.partition('.')[0]} ({error}). Install tfloop's "
            f"'{extra}' extra: pip install '.[{extra}]' in its checkout."
        ) from error
