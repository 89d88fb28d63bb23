"""Checkpoints and the other files that the loop writes."""
