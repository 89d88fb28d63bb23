"""A command line and its flagfiles, turned into a settings dataclass."""

import dataclasses
import os
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from absl import flags

from tfloop.errors import InputError, nearest
from tfloop.settings import flagfile
from tfloop.settings.flagfile import Given
from tfloop.settings.options import Option, options_of

Settings = TypeVar("Settings")
# From the values that were given, to those that stand where none was.
Earlier = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_ARGUMENT = re.compile(rf"[{flagfile.DASHES}]{{1,2}}([A-Za-z_][\w-]*)(?:=(.*))?", re.DOTALL)
_PARSERS: dict[type, tuple[Any, str]] = {
    bool: (flags.BooleanParser(), "true or false"),
    int: (flags.IntegerParser(), "a whole number"),
    float: (flags.FloatParser(), "a number, with a point for decimals"),
}


def parse(kind: type[Settings], argv: Sequence[str], earlier: Earlier | None = None) -> Settings:
    """The settings that `argv` describes. Of two values for one flag, the later counts."""
    return _settings(kind, _values(kind, _tokens(kind, argv)), earlier)


def from_keywords(
    kind: type[Settings], keywords: Mapping[str, Any], earlier: Earlier | None = None
) -> Settings:
    """The same from Python's values, which overrule a `flagfile` among them. None undoes a flag."""
    keywords = dict(keywords)
    file = keywords.pop("flagfile", None)
    values = _values(kind, flagfile.read(os.fspath(file)) if file else ())
    for name, value in keywords.items():
        many = isinstance(value, Iterable) and not isinstance(value, str)
        items = tuple(map(str, value)) if many else flagfile.split_list(str(value))
        if (value is None or not (any(items) if many else str(value))) and name in options_of(kind):
            values[name] = getattr(kind, name)
        else:
            values |= _values(kind, [Given(name, ",".join(items) if many else str(value), items)])
    return _settings(kind, values, earlier)


def _settings(kind: type[Settings], values: dict[str, Any], earlier: Earlier | None) -> Settings:
    if earlier:
        values = {**earlier(values), **values}
    rules = options_of(kind)
    if missing := [n for n, rule in rules.items() if rule.required and not values.get(n)]:
        wanted = " ".join(f"--{name} is required: {rules[name].help}" for name in missing)
        raise InputError(f"{wanted} See --help.")
    return kind(**values)


def flag_types(kind: Any) -> dict[str, tuple[type, bool]]:
    """For each flag, the type of its values and whether it takes a list."""
    types = {}
    for name, hint in typing.get_type_hints(kind).items():
        inner = [arg for arg in typing.get_args(hint) if arg not in (type(None), Ellipsis)]
        types[name] = (inner[0] if inner else hint, typing.get_origin(hint) is tuple)
    return types


def _tokens(kind: Any, argv: Sequence[str]) -> Iterator[Given]:
    valued = {name for name, (base, _) in flag_types(kind).items() if base is not bool}
    rest = list(argv)
    while rest:
        argument = rest.pop(0)
        match = _ARGUMENT.fullmatch(argument)
        if not match:
            raise InputError(
                f"Stray argument {argument!r}. Flags are written --name=value; quote a value that "
                "holds spaces or a *, and separate several files with commas."
            )
        name, value = match[1].replace("-", "_"), match[2]
        if value is None and name in {*valued, "flagfile"} and rest and rest[0][:2] != "--":
            value = rest.pop(0)
        if name != "flagfile":
            yield Given(name, value, flagfile.split_list(value or ""))
        elif value:
            yield from flagfile.read(value)
        else:
            raise InputError("--flagfile needs a value: --flagfile=PATH.")


def _values(kind: Any, tokens: Iterable[Given]) -> dict[str, Any]:
    rules, types = options_of(kind), flag_types(kind)
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    values: dict[str, Any] = {}
    for given in tokens:
        name = given.name
        if given.value is None and types.get(name.removeprefix("no")) == (bool, False):
            values[name.removeprefix("no")] = name in rules
        elif name not in rules:
            hint = nearest(name.lower(), [*rules, "flagfile"], "--{}") or " See --help."
            raise given.error(f"Unknown flag --{name}.{hint}")
        elif given.value is None or (not given.value and defaults[name] not in (None, (), "")):
            raise given.error(f"--{name} needs a value: --{name}=VALUE.")
        elif not given.value:  # An empty value undoes an earlier one.
            values[name] = defaults[name]
        else:
            base, many = types[name]
            texts = [item for item in given.items if item] if many else [given.value]
            converted = tuple(_convert(given, text, base, rules[name]) for text in texts)
            values[name] = converted if many else converted[0]
    return values


def _convert(given: Given, text: str, base: type, rule: Option) -> Any:
    value: Any = text
    if base in _PARSERS:
        parser, wanted = _PARSERS[base]
        try:
            value = parser.parse(text)
        except ValueError:
            raise given.error(f"--{given.name} must be {wanted}, not {text!r}.") from None
    elif rule.path:
        value = os.path.expanduser(text)
    elif rule.choices and ":" not in text:
        spelled = re.sub(r"[-_ ]", "", text.lower())
        value = next((c for c in rule.choices if c.replace("_", "") == spelled), text)
    if fault := rule.fault(value):
        raise given.error(f"--{given.name} {fault}")
    return value
