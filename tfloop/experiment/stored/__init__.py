"""Reads a stored run, of any format version, and rebuilds its model and task."""
