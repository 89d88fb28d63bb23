"""Labels, decoded from their stored form into the classes of a run.

`classes.py` decides a run's classes, with the help of `label_formats.py`, `class_names.py` and
`selection.py`. `decoding.py` turns stored labels into the sparse matrix of `labels.py`, in which
`unknown.py` finds those that `ignore_label` or a mask declares unknown.
"""
