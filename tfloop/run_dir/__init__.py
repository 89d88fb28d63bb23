"""A run's folder: its checkpoints, best weights and history, and the rules for resuming."""
