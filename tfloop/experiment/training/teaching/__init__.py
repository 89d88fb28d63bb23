"""Training on the scores of a teacher: another run, or an ensemble."""
