"""The type of a batch's inputs, labels and outputs."""

from typing import Any, TypeAlias

# A tensor, array or tensor spec; or dicts, tuples and lists of them, as `tf.nest` takes them.
Nested: TypeAlias = Any
