"""Sets of clips, and the cutters that give their windows."""
