"""The names by which the columns of paths and labels are known without a flag."""

import re

from tfloop.corpus.manifests.table import heading
from tfloop.corpus.settings import ManifestSettings

# Other names to look for if a table has no column called "path", or none called "label".
SYNONYMS = {
    "path": ("file", "filename", "filepath", "fname", "audiopath", "audiofile", "audiofilepath"),
    "label": ("labels", "class", "classname", "category", "tags"),
}
EVENT_LABEL = "event_label"
# If none of the synonyms is there, the first of these that a table has holds its labels.
DCASE_LABELS = (EVENT_LABEL, "event_labels", "scene_label")
# The names of a column that says of each row's label whether it is present.
PRESENCE = ("present", "is_present", "presence")

_WORD_FOR_LABELS = re.compile(r"label|class|category|^tags?$|target|species|annotation")


def of_paths(settings: ManifestSettings) -> list[str]:
    """Returns the names that a column of paths may have."""
    return [settings.path_column or "path", *SYNONYMS["path"]]


def of_header(settings: ManifestSettings) -> list[str]:
    """Returns the column names whose presence suggests that a line of a file is its header."""
    label_names = settings.label_column or ("label",)
    if settings.soft_labels:  # The table of `predict` has no other name that is known beforehand.
        label_names = (*label_names, "id")
    return [*of_paths(settings), *label_names, *SYNONYMS["label"], *DCASE_LABELS, "split"]


def suggests_labels(name: str) -> bool:
    """Tells whether a column's name is a word for labels, and so cannot be that of one class."""
    return _WORD_FOR_LABELS.search(heading(name)) is not None
