"""The names of the features in the records that `prepare` writes. They are a stored format."""

AUDIO = "audio"  # The clip, as a 16-bit WAV file.
LABEL = "label"  # The names of the clip's classes, or its measured values.
ID = "id"  # The clip's name.
GROUP = "group"  # Clips of one group stay on the same side of every split.
FOLD = "fold"  # The fold of a cross-validation that holds the clip out, if the data has folds.
KNOWN = "known"  # For each class, 1 if its label is known and else 0. Absent if all are known.
