"""Every use of Keras's private parts. Look here first when Keras changes."""
