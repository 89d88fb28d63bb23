"""What the label cells of one row say, however they are written."""

from typing import NamedTuple

from tfloop.corpus.clip import Target


class RowLabels(NamedTuple):
    """The labels of one row of a manifest. Each field means what it does in a `Clip`."""

    labels: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    complete: bool = False
    nothing_known: bool = False
    targets: tuple[Target, ...] = ()
    tag_columns: tuple[str, ...] = ()
    probabilities: tuple[float, ...] = ()
