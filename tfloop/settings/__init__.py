"""Settings declared once, and parsed from flags, flagfiles or keywords."""
