"""Feeds, which bring batches to the devices."""
