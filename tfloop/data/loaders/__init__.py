"""Loaders, which make any batch from its number."""
