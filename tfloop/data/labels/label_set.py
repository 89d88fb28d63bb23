"""The labels of some files that are all read alike, such as the shards of one prepared set."""

import dataclasses

from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels.unknown import Where


@dataclasses.dataclass(frozen=True)
class LabelSet:
    """The stored labels of a run of records, with what is known of their meaning.

    Attributes:
        place: The records' folder or file, for messages.
        stored: Each record's list of labels.
        where: Returns the file and position of the record with a given number, for messages.
        mask: Each record's feature that says which labels are known, if there is one.
        ignore_labels: The stored values that mark a label as unknown.
        names: The set's own names for the positions in a row or a mask, and for class indices. If
            it is None, they are taken to be the run's.
        format: The set's own format, if it states one. It is one of those in `label_formats`.
        tag_columns: The only classes that were judged, if the labels come from a column for each.
        probabilities: If the set is model-labelled, each record's probability for each of `names`.
            They are then used in place of `stored`.
        quiet: Whether to leave out the warnings about the set's classes.
    """

    place: str
    stored: StoredLabels
    where: Where
    mask: StoredLabels | None = None
    ignore_labels: tuple[str, ...] = ()
    names: list[str] | None = None
    format: str | None = None
    tag_columns: list[str] | None = None
    probabilities: StoredLabels | None = None
    quiet: bool = False
