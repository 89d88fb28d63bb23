"""Transforms, which augment training batches: drawn on the host, and applied on the devices."""
