"""Turns recordings and their labels into shards. `pipeline.py` takes the stages in order."""
