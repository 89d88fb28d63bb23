"""Whole runs, from flags or keywords: preparing, training, evaluating, predicting and exporting.

`run.py` is the Python API. `training/` makes a run, `stored/` turns its folder into a `Predictor`,
and `inference/` uses that predictor.
"""
