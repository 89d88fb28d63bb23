"""The callback protocol, and what shows or sends a run's records."""
