"""Settings declared once: a dataclass field carries its flag's help, choices and bounds."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tfloop.errors import InputError, nearest

Class = TypeVar("Class")


@dataclasses.dataclass(frozen=True)
class Option:
    """What `option` records about a field."""

    help: str
    choices: Sequence[str] = ()
    least: float | None = None
    above: float | None = None
    below: float | None = None
    required: bool = False
    path: bool = False  # `~` and `$VAR` are expanded, and flags.cfg holds it as absolute.
    code: bool = False  # Besides its choices, it takes `file.py:name` or `package.module:name`.
    free: bool = False  # It may change when a run is resumed.

    def fault(self, value: Any) -> str | None:
        """What is wrong with a value, as the end of a sentence about the flag."""
        if isinstance(value, tuple):
            return next(filter(None, map(self.fault, value)), None)
        if self.choices and value not in self.choices and not (self.code and ":" in value):
            hint = nearest(str(value), self.choices)
            return f"must be one of {', '.join(self.choices)}, not {value!r}.{hint}"
        if isinstance(value, float) and not math.isfinite(value) and not (self.free and value > 0):
            return f"must be a finite number, not {value}."
        if self.least is not None and value < self.least:
            return f"must be at least {self.least}, not {value}."
        if self.above is not None and value <= self.above:
            return f"must be above {self.above}, not {value}."
        if self.below is not None and value >= self.below:
            return f"must be below {self.below}, not {value}."
        return None


def option(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field that is also a flag. A tuple field takes comma-separated values."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **rules)})


def options_of(settings: Any) -> dict[str, Option]:
    """The options of a settings class or object, by name."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(settings)}


def takes_options(kind: Any, *, before: str) -> Callable[[Class], Class]:
    """For a class that passes `**options` on to `kind`: shows them in its signature and help."""

    def spell_out(cls: Any) -> Any:
        *own, _ = inspect.signature(cls.__init__).parameters.values()
        names, rules = [parameter.name for parameter in own], options_of(kind)
        at, keyword = names.index(before), inspect.Parameter.KEYWORD_ONLY
        more = [
            inspect.Parameter(n, keyword, default=getattr(kind, n)) for n in rules if n not in names
        ]
        cls.__init__.__signature__ = inspect.Signature([*own[:at], *more, *own[at:]])
        lines = "\n        ".join(f"{name}: {rule.help}" for name, rule in rules.items())
        cls.__doc__ = cls.__doc__ and cls.__doc__.replace("{options}", lines)
        return cls

    return spell_out


def pick(settings: Any, kind: Any) -> dict[str, Any]:
    """The values in `settings` of the fields that the dataclass `kind` has."""
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(kind)}


def check(settings: Any) -> None:
    """Refuses values that break their options' rules."""
    for name, rules in options_of(settings).items():
        value = getattr(settings, name)
        if value is not None and (fault := rules.fault(value)):
            raise InputError(f"{name} {fault}")
