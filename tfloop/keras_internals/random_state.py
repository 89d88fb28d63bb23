"""Seeds the random numbers of Python, NumPy, TensorFlow and Keras inside a `with` block."""

import contextlib
import random
from collections.abc import Iterator

import keras
import numpy as np
from keras.src.backend.common import global_state
from tensorflow.python.eager import context

_KERAS_GENERATOR = "global_seed_generator"
_KERAS_SEED = "global_random_seed"


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Sets every global seed inside the `with` block, and then restores the random state."""
    eager_context = context.context()
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    tensorflow_seed = eager_context._seed
    tensorflow_generator = getattr(eager_context, "_rng", None)
    keras_generator = global_state.get_global_attribute(_KERAS_GENERATOR)
    keras_seed = global_state.get_global_attribute(_KERAS_SEED)
    try:
        # Keras 3.9 would go on drawing from its old generator.
        global_state.set_global_attribute(_KERAS_GENERATOR, None)
        keras.utils.set_random_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        eager_context._seed = tensorflow_seed
        eager_context._rng = tensorflow_generator
        global_state.set_global_attribute(_KERAS_GENERATOR, keras_generator)
        global_state.set_global_attribute(_KERAS_SEED, keras_seed)
