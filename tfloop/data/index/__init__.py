"""The index of a set of TFRecords: where each record lies, and what it holds.

`index.py` has the class that others use, and `columns.py` lists what it keeps of each record.
`building.py` builds it: from the index that `prepare` left (`prepared.py`), from the cache, or by
a pass over the files (`scan.py`), in which the `*_columns.py` modules fill the columns.
"""
