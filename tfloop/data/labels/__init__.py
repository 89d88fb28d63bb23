"""Labels, decoded from their stored form into the classes of a run."""
