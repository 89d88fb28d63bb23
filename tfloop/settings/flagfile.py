"""The flagfile format: read as people type it, written so that it reads back unchanged."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfloop import storage
from tfloop.errors import InputError
from tfloop.storage.text import read_text

# Word processors turn "--" into one of these dashes, and straight quotes into curly ones.
DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2212"
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_FLAG = re.compile(rf"[{DASHES}]{{1,2}}([A-Za-z_][\w-]*)(\s*=\s*|\s+|$)(.*)")
_SECOND_FLAG = re.compile(r"(^|\s)(--|[\u2013\u2014]-?)[A-Za-z]")
_VARIABLE = re.compile(r"\$(?:(\$)|\{(\w+)\}|([A-Za-z_]\w*))")
_PLAIN = re.compile(r"[\w./:+*?@%=-]*")


@dataclasses.dataclass(frozen=True)
class Given:
    """One flag as it was given. `items` is its value split at commas, for list flags."""

    name: str
    value: str | None
    items: tuple[str, ...] = ()
    where: str = ""

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}" if self.where else message)


def read(path: str | Path, parents: tuple[str, ...] = ()) -> Iterator[Given]:
    """The flags of a file and of the flagfiles that it names, in order."""
    file = os.path.expanduser(storage.checked(path))
    real = file if storage.is_url(file) else os.path.realpath(file)
    if real in parents:
        raise InputError(f"The flagfile {path} includes itself.")
    variables = {**os.environ, "FLAGFILE_DIR": os.path.dirname(real)}
    lines = read_text(file, "flagfile").replace("\u00a0", " ").replace("\u200b", "").split("\n")
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line or line.startswith(("#", "//")):
            continue
        where = f"{storage.shown(path)}, line {number}"
        try:
            given = dataclasses.replace(_parse_line(line, variables), where=where)
            if given.name == "flagfile":
                yield from read(given.value or "", (*parents, real))
            else:
                yield given
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


def _parse_line(line: str, variables: Mapping[str, str]) -> Given:
    # Lines pasted from a shell command end in a backslash.
    match = _FLAG.fullmatch(re.sub(r"\s+\\$", "", line))
    if not match:
        raise InputError(f"{line!r} is not a flag. Write --name=value, or start a comment with #.")
    name, joint, rest = match[1].replace("-", "_"), match[2], match[3]
    if rest.startswith("#") and joint != "=":
        rest = ""
    if not rest:
        return Given(name, "" if "=" in joint else None)
    parts = list(_split(rest))
    if len(parts) == 1:  # Quotes around a whole list do not make it one item.
        parts = [(text, parts[0][1]) for text in parts[0][0].split(",")]
    texts: list[str] = []
    items: list[str] = []
    for text, quote in parts:
        texts.append(text if quote == "'" else _expand(text, variables))
        if quote != "'" and "$" in text and "FLAGFILE_DIR" not in text:
            items += split_list(texts[-1])  # A variable may hold a list.
        else:
            items.append(texts[-1] if quote == "'" else texts[-1].strip())
    value = ",".join(texts)
    return Given(name, value if parts[-1][1] else value.strip(), tuple(items))


def _split(rest: str) -> Iterator[tuple[str, str]]:
    """The comma-separated parts of a value, each with the quote that it stood in."""
    while True:
        if (quote := rest.lstrip()[:1]) in _QUOTES:
            closer = _QUOTES[quote]
            # A doubled quote stands for itself.
            match = re.match(rf"\s*.((?:[^{closer}]|{closer}{closer})*){closer}(.*)", rest)
            if not match:
                raise InputError(f"the quote in {rest!r} is never closed.")
            text, rest = match[1].replace(closer * 2, closer), match[2]
            if tail := re.match(r"[^\s,#]+", rest):  # "$DATA"/train
                text, rest = text + tail[0], rest[tail.end() :]
            yield text, quote
        else:
            end = re.search(r",|\s+#|$", rest).start()  # type: ignore[union-attr]
            text, rest = rest[:end], rest[end:]
            if _SECOND_FLAG.search(text):
                raise InputError("two flags stand on one line. Give each a line of its own.")
            yield text, ""
        rest = rest.strip()
        if not rest or rest.startswith("#"):
            return
        if not rest.startswith(","):
            raise InputError(f"{rest!r} follows the closing quote. Give each flag its own line.")
        rest = rest[1:]


def _expand(text: str, variables: Mapping[str, str]) -> str:
    def look_up(match: re.Match[str]) -> str:
        name = match[2] or match[3]
        if name and name not in variables:
            raise InputError(f"${name} is not set. Set it, or write $$ for a dollar sign.")
        return variables[name] if name else "$"

    return _VARIABLE.sub(look_up, text)


def split_list(value: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in value.split(","))


def render(values: Mapping[str, Any]) -> str:
    """A flagfile that sets these flags. None and empty lists are left out."""
    return "".join(
        f"--{name}={_render_value(value)}\n"
        for name, value in values.items()
        if value is not None and value != ()
    )


def _render_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        # A last comma says that those inside the quotes separate nothing.
        lone = len(value) == 1 and "," in str(value[0])
        return ",".join(_render_value(item) for item in value) + "," * lone
    text = str(value).lower() if isinstance(value, bool) else str(value)
    plain = _PLAIN.fullmatch(text) and not text.startswith("--")
    return text if plain else "'" + text.replace("'", "''") + "'"
