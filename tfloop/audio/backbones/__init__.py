"""Pretrained encoders, as Keras layers from waveforms to embeddings."""
