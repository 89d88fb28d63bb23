"""Turns a run's records into text for the display.

A *record* is a row of `metrics.jsonl`. A *field* is a name and its value as one piece of text, such
as "loss 0.2500".
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tfloop.run_dir.history import TIMINGS
from tfloop.util import terminal

SEPARATOR = "  "  # It stands between two texts such as "loss 0.2500".

_POSITION = ("event", "step", "epoch")
_DETAILS = ("learning_rate", "grad_norm", "skipped_steps", "loss_scale", "examples", "tokens")
_NOT_METRICS = {*TIMINGS, *_POSITION, *_DETAILS}
_COUNTS_OF_HEADS = ("_examples", "_tokens")

# Values outside these bounds are shown with an exponent.
_SMALLEST_PLAIN = 1e-3
_LARGEST_PLAIN = 1e6

_INDENT = "  "
# Besides its count and its ETA, a bar's line and its time per step take up to this many columns.
_BAR_COLUMNS = 33
_SECONDS_IN_AN_HOUR = 3600


def metrics_of(record: Mapping[str, Any]) -> dict[str, float]:
    """Returns the loss and the metrics in a row of `metrics.jsonl`.

    It leaves out the event, step and epoch, the timings, the counts, and the optimizer's values.
    """
    return {
        name: value
        for name, value in record.items()
        if name.removeprefix("val_") not in _NOT_METRICS and not name.endswith(_COUNTS_OF_HEADS)
    }


def all_fields(record: Mapping[str, Any]) -> list[str]:
    """Formats a row of `metrics.jsonl` as texts such as "loss 0.2500".

    The speed comes first, then the metrics, and then the counts.
    """
    return speed_fields(record) + metric_fields(metrics_of(record)) + count_fields(record)


def metric_fields(metrics: Mapping[str, float]) -> list[str]:
    """Formats each metric as a text such as "loss 0.2500", with an exponent if tiny or huge."""
    fields = []
    for name, value in metrics.items():
        if value == 0 or not math.isfinite(value) or _SMALLEST_PLAIN < abs(value) < _LARGEST_PLAIN:
            fields.append(f"{name} {value:.4f}")
        else:
            fields.append(f"{name} {value:.3e}")
    return fields


def speed_fields(record: Mapping[str, Any]) -> list[str]:
    """Formats a record's learning rate and speed as texts such as "lr 0.001" and "8.5 ms/step".

    It returns an empty list if the record has no `ms_per_step`.
    """
    if "ms_per_step" not in record:
        return []
    fields = [
        f"lr {record['learning_rate']:.3g}",
        f"{record['ms_per_step']:.1f} ms/step",
        f"{record['examples_per_second']:.0f} examples/s",
    ]
    if "tokens_per_second" in record:
        fields.append(f"{record['tokens_per_second']:.0f} tokens/s")
    if "input_wait" in record:
        fields.append(f"input wait {record['input_wait']:.0%}")
    return fields


def count_fields(record: Mapping[str, Any]) -> list[str]:
    """Formats a record's counts as texts such as "skipped_steps 2" and "examples 640".

    Counts of zero are left out, and so are the counts of examples in a "train" record.
    """
    names = ["skipped_steps"]
    if record["event"] != "train":
        names += ["examples", "val_examples"]
    return [f"{name} {record[name]}" for name in names if record.get(name)]


def out_of(number: int, total: int | None) -> str:
    """Returns a text such as "3/10", or just "3" if the total is not known."""
    return f"{number}/{total}" if total else str(number)


def fill_lines(fields: Sequence[str], first_indent: str = _INDENT) -> list[str]:
    """Joins texts such as "loss 0.2500" into indented lines that fit the terminal.

    No text is split over two lines. `first_indent` is the indent of the first line only.
    """
    lines: list[str] = []
    for field in fields:
        if not lines:
            lines.append(first_indent + field)
        elif len(lines[-1] + SEPARATOR + field) <= terminal.columns():
            lines[-1] += SEPARATOR + field
        else:
            lines.append(_INDENT + field)
    return lines


def metrics_that_fit_bar(
    metrics: Mapping[str, float], total_steps: int | None, seconds_per_step: float
) -> dict[str, float]:
    """Returns as many of the first metrics as fit on one line with Keras's progress bar.

    A line that wraps would not be wiped when the bar is drawn again.
    """
    shows_hours = (total_steps or 0) * seconds_per_step >= _SECONDS_IN_AN_HOUR
    longest_eta = "00:00:00" if shows_hours else "00:00"
    longest_count = f"{total_steps}/{total_steps}"
    room = terminal.columns() - _BAR_COLUMNS - len(longest_count) - len(longest_eta)
    fitting = {}
    for name, value in metrics.items():
        number_format = ".4f" if abs(value) > _SMALLEST_PLAIN else ".4e"  # As Keras writes it.
        room -= len(f" - {name}: {value:{number_format}}")
        if room < 0:
            break
        fitting[name] = float(value)
    return fitting
