"""Devices and workers: strategies, Slurm, messages between workers, and stop signals."""
