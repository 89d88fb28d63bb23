"""A command's flags as a manual: for `--help`, and as the tables of docs/flags.md."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

from tfloop.settings.options import options_of
from tfloop.settings.parser import flag_types

_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}
_FOOTER = """\
Flags may stand in a file, one a line: --flagfile=PATH. A later flag overrides an earlier one.
Exit status: 0 done; 1 failed; 2 bad flags or input; 75 stopped by a signal after saving."""


def entries(kind: Any) -> Iterator[tuple[str, str, str]]:
    """For each flag: its name, how it is written, and what it does."""
    types, rules = flag_types(kind), options_of(kind)
    fields = sorted(dataclasses.fields(kind), key=lambda field: not rules[field.name].required)
    for field in fields:
        rule, (base, many) = rules[field.name], types[field.name]
        usage, text = f"--{field.name}", rule.help
        if base is not bool:
            usage += "=" + ("PATH" if rule.path else _PLACEHOLDERS[base]) + (",..." if many else "")
        if rule.choices:
            text += f" One of: {', '.join(rule.choices)}."
        if rule.required:
            text += " Required."
        elif field.default not in (None, (), "") and field.default is not False:
            usual = (
                ",".join(map(str, field.default))
                if isinstance(field.default, tuple)
                else field.default
            )
            text += f" Default: {str(usual).lower()}."
        yield field.name, usage, text


def help_text(introduction: str, kind: Any) -> str:
    flags = [
        f"  {usage}\n" + textwrap.fill(text, 96, initial_indent=" " * 6, subsequent_indent=" " * 6)
        for _, usage, text in entries(kind)
    ]
    return "\n".join([introduction.strip(), "", "Flags:", *flags, "", _FOOTER])
