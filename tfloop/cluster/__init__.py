"""Devices, workers and stop signals."""
