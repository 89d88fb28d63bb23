"""Audio files, decoded to samples."""
