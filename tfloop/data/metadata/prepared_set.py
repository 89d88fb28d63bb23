"""What the flagfile and the class names that `prepare` writes say of the shards beside them."""

import contextlib
import json
from collections.abc import Sequence

from tfloop import label_kinds, storage
from tfloop.data.metadata.stated import NO_MASK, StatedLabels, is_renaming, read_if_present
from tfloop.data.records import keys
from tfloop.storage.text import read_text

CONFIG_FILE = "data.cfg"
CLASSES_FILE = "classes.txt"
CONFIG_FIRST_LINE = "# Prepared by tfloop, format 1"
MODEL_LABELLED_LINE = "# These clips are model-labelled, with a probability for each class."
_ORDER_PREFIX = "# The order of the values and masks in the records: "
_TAG_COLUMNS_PREFIX = "# The classes that the manifest had a column for: "


def order_line(names: Sequence[str]) -> str:
    """Returns the flagfile's comment that names each position in a record's values and mask.

    classes.txt cannot serve, since users reorder and extend it to choose a model's outputs.
    """
    return _ORDER_PREFIX + json.dumps(list(names))


def tag_columns_line(names: Sequence[str]) -> str:
    """Returns the flagfile's comment that names the only classes that the annotators judged."""
    return _TAG_COLUMNS_PREFIX + json.dumps(list(names))


def stated_labels(folder: str) -> StatedLabels | None:
    """Returns how the labels of a prepared set are read, or None if the folder holds none."""
    config = read_if_present(f"{folder}/{CONFIG_FILE}")
    if CONFIG_FIRST_LINE not in config:
        return None
    lines = [line.strip() for line in config.split("\n")]
    label_format = None
    if f"--task={label_kinds.REGRESSION.name}" in lines:
        label_format = "values"
    elif "--label_format=multi_hot" in lines:
        label_format = "multi_hot"
    return StatedLabels(
        names=_names(folder, lines, may_be_renamed=label_format is not None),
        format=label_format,
        mask_key=keys.KNOWN if f"--mask_key={keys.KNOWN}" in lines else NO_MASK,
        ignore_label="nan" if "--ignore_label=nan" in lines else None,
        tag_columns=_names_in_comment(lines, _TAG_COLUMNS_PREFIX) or None,
        model_labelled=MODEL_LABELLED_LINE in lines,
    )


def _names(folder: str, config_lines: Sequence[str], *, may_be_renamed: bool) -> list[str] | None:
    """Returns the set's classes in the order of its records, or None if its files do not say.

    With `may_be_renamed`, a line of classes.txt that was changed in place renames its column.
    """
    ordered = _names_in_comment(config_lines, _ORDER_PREFIX)
    listed: list[str] = []
    path = f"{folder}/{CLASSES_FILE}"
    if storage.is_file(path):
        lines = read_text(path, "file of class names").split("\n")
        listed = [line.strip() for line in lines if line.strip()]
    if not ordered or (may_be_renamed and is_renaming(ordered, listed)):
        return listed or None
    return ordered


def _names_in_comment(config_lines: Sequence[str], prefix: str) -> list[str]:
    """Returns the names in the comment that starts with `prefix`, or none if it is unreadable."""
    for line in config_lines:
        if line.startswith(prefix):
            with contextlib.suppress(ValueError, TypeError):
                return [str(name) for name in json.loads(line.removeprefix(prefix))]
    return []
