"""The names of the features in the records that `prepare` writes. They are a stored format."""

import enum

AUDIO = "audio"  # The clip, as a 16-bit WAV file.
LABEL = "label"  # The names of the clip's classes, or its measured values.
ID = "id"  # The clip's name.
GROUP = "group"  # Clips of one group stay on the same side of every split.
FOLD = "fold"  # The fold of a cross-validation that holds the clip out, if the data has folds.
KNOWN = "known"  # For each class, 1 if its label is known and else 0. Absent if all are known.
# In a model-labelled set: each class's probability. LABEL then names the likely classes.
PROBABILITIES = "probabilities"
# For detection: a class name for each annotated stretch that reaches into the clip, and for each of
# those its start and its end, in seconds from the clip's beginning, and its `Annotation`.
ANNOTATION_NAMES = "annotation_names"
ANNOTATION_TIMES = "annotation_times"


class Annotation(enum.IntEnum):
    """What is known of a class in a stretch of a recording. Outside all stretches, it is absent."""

    EVENT = 0  # It is heard from the start to the end.
    WEAK = 1  # It is heard somewhere in between.
    UNKNOWN = 2  # Nobody has said whether it is heard.
    ALL_UNKNOWN = 3  # Nobody has said that of any class. The stretch's own name means nothing.
