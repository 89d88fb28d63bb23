"""Per-class figures, thresholds, intervals and the HTML page."""
