"""Decodes audio files to mono samples. Nothing here needs TensorFlow.

`sound` is the front door. It has `libsndfile` read a file where that library can be trusted with
it, and `ffmpeg` otherwise. `formats` tells recordings from other files.
"""
