"""Whole runs, from flags or keywords: preparing, training, evaluating, predicting, exporting."""
