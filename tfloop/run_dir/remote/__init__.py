"""A run's folder in a bucket: its local copy, its uploads and its lease."""
