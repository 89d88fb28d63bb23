"""Tables of labels, turned into clips."""
