"""A run's folder: checkpoints, best weights and history."""
