"""Metrics, thresholds, intervals and mistakes, worked out from scores with NumPy."""
