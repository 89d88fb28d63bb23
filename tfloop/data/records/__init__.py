"""TFRecord files: their container, their index, and what their records hold."""
