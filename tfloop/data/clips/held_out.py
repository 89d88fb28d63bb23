"""Which records `valid_fraction` and `TFRecords.split` hold out for validation.

Stored runs and released programs depend on this exact random draw. So it cannot be replaced by the
splitter of `prepare`, which balances whole groups.
"""

import numpy as np

from tfloop.data.index import record_columns
from tfloop.data.index.index import Index
from tfloop.data.index.label_columns import StoredLabels


def held_out_records(index: Index, fraction: float) -> np.ndarray:
    """Returns a mask of the records that are held out, which is the same at every call.

    They are spread evenly over the labels, and records with the same id stay together.
    """
    if "ids" in index.columns:
        groups = _groups_by_id(index)
        strata = _strata_by_label(index)
    else:  # Without a schema, nothing is known of what the records hold.
        groups = np.arange(len(index))
        strata = np.zeros(len(index))
    count = groups.max() + 1
    group_strata = np.zeros(count)
    group_strata[groups] = strata
    tie_breaks = np.random.RandomState(0).permutation(count)
    order = np.lexsort((tie_breaks, group_strata))
    # Along that order, a group is held out wherever the rounded number to hold out goes up.
    held_so_far = np.floor(np.arange(count + 1) * fraction + 0.5)
    is_held = np.zeros(count, bool)
    is_held[order] = np.diff(held_so_far) > 0
    return is_held[groups]


def _groups_by_id(index: Index) -> np.ndarray:
    """Returns a group number for each record: one for each id, and one for each record without."""
    group_of_name: dict[str, int] = {}
    groups = []
    for record, stored_id in enumerate(record_columns.ids_in(index.columns)):
        name = stored_id or f"\0{record}"
        groups.append(group_of_name.setdefault(name, len(group_of_name)))
    return np.array(groups)


def _strata_by_label(index: Index) -> np.ndarray:
    """Returns a number for each record that stands for its last label, or 0 if it has none."""
    labels = StoredLabels.of(index.columns)
    strata = np.zeros(len(index))
    # Class indices differ in their values, and the 1s of multi-hot rows in their columns.
    strata[labels.rows] = labels.values + labels.places
    return strata
