"""The training loop: `trainer` is the host side, `step` the graph side."""
