"""The graph side of the loop: the compiled steps and the update rule."""
