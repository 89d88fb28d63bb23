"""An assessment as text for the terminal, and as CSV."""

import csv
import io
import math
from collections.abc import Mapping

from tfloop.analysis.evaluation import Evaluation
from tfloop.storage.text import csv_text
from tfloop.util.formats import number, printable
from tfloop.util.tables import aligned

_LONGEST_NAME = 40
# The terminal leaves these to the CSV, so that a row fits on a line.
_CSV_ONLY = ("class", "precision_tuned", "recall_tuned")


def summary_text(assessment: Evaluation, most_classes: int = 30) -> str:
    """The headline figures, then every class, or the weakest if there are over `most_classes`."""
    headline = []
    for name, value in assessment.metrics.items():
        low, high = assessment.intervals.get(name, (math.nan, math.nan))
        interval = "" if math.isnan(low) else f"95% interval {number(low, 4)} to {number(high, 4)}"
        headline.append([printable(name), number(value, 4), interval])
    lines = aligned(headline)

    rows = assessment.per_class
    heading = []
    if len(rows) > most_classes:
        rows = assessment.weakest(most_classes)
        what = "outputs, by r2" if assessment.scored.regression else "classes, by auc_pr"
        heading = [f"The {len(rows)} weakest of {len(assessment.per_class):,} {what}:"]
    if rows:
        keys = [key for key in rows[0] if key not in _CSV_ONLY]
        body = [[_name(row["class"]), *(number(row[key]) for key in keys)] for row in rows]
        lines += [
            "",
            *heading,
            *aligned([["output" if assessment.scored.regression else "class", *keys], *body]),
        ]

    undefined = sum(math.isnan(row.get("auc_roc", 0)) for row in assessment.per_class)
    if undefined:
        lines += [
            "",
            f"The macro AUCs leave out {undefined:,} of {len(assessment.per_class):,} classes, "
            "for lack of positives or of negatives.",
        ]
    return "\n".join(lines)


def plain(figures: Mapping[str, float]) -> str:
    """The figures of a task without classes."""
    return "\n".join(aligned([[printable(k), number(v, 4)] for k, v in figures.items()]))


def per_class_csv(assessment: Evaluation) -> str:
    """A row per class, in class order and at full precision. Undefined figures are empty."""
    text = io.StringIO()
    writer = csv.writer(text)
    keys = [key for key in assessment.per_class[0] if key != "class"]
    writer.writerow(["class", *keys])
    for row in assessment.per_class:
        figures = ("" if math.isnan(row[key]) else row[key] for key in keys)
        writer.writerow([csv_text(row["class"]), *figures])
    return text.getvalue()


def _name(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."
