"""Decodes audio files to mono samples. Nothing here needs TensorFlow.

`sound` is the entry point. It reads a file with `libsndfile` if that library will read all of it,
and otherwise with `ffmpeg`. `formats` tells recordings from other files.
"""
