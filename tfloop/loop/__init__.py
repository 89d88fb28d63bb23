"""The training loop: `controller` is the host side, `train_step` the graph side."""
