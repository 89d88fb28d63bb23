"""Numbers and names as the terminal and the page show them."""

import math
import re

# Control characters, line separators, changes of writing direction and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """`value` as one line, with anything that could steer a terminal written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def number(value: object, decimals: int = 3) -> str:
    """A count with separators, a figure with fixed decimals, or a dash for no number."""
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float) or math.isnan(value):
        return "-"
    if abs(value) >= 1e9 or 0 < abs(value) < 10**-decimals:
        return f"{value:.1e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{decimals}f}"


def duration(seconds: float) -> str:
    """A length of time, in its two largest units."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
