"""Pretrained encoders, as Keras layers from waveforms to embeddings.

To add an architecture from Hugging Face, write a `checkpoint.CheckpointBackbone` in a file of its
own, and list it in `model_types.MODEL_TYPES`.
"""
