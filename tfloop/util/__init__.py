"""Small helpers that know nothing of audio or of training."""
