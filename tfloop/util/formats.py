"""Numbers and names as the terminal and the page show them."""

import math
import re

# Control characters, line separators, changes of writing direction and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Floats from these sizes on are written without decimals, and with an exponent.
_LARGE = 1000
_HUGE = 1e9


def printable(value: object) -> str:
    """Returns `value` as one line of text, with escapes for all that could steer a terminal."""
    return _UNPRINTABLE.sub(_as_escape, str(value))


def _as_escape(match: re.Match[str]) -> str:
    return ascii(match[0]).strip("'")


def number(value: object, decimals: int = 3) -> str:
    """Formats an integer with separators, a float with fixed decimals, and all else as a dash.

    NaN is a dash too. A large float loses its decimals, and one that is huge or too small for
    them gets an exponent.
    """
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float) or math.isnan(value):
        return "-"
    size = abs(value)
    if size >= _HUGE or 0 < size < 10**-decimals:
        return f"{value:.1e}"
    if size >= _LARGE:
        return f"{value:,.0f}"
    return f"{value:.{decimals}f}"


def duration(seconds: float) -> str:
    """Formats a length of time in its two largest units, such as "1 min 30 s"."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds_left = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {seconds_left} s"
    hours, minutes_left = divmod(minutes, 60)
    return f"{hours} h {minutes_left} min"
