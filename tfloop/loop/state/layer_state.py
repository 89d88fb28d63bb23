"""What Keras's own save keeps of a layer besides its weights: vocabularies, and derived values.

Such a layer has *variables*, which are named arrays, and *assets*, which are files. Both go into an
archive as arrays, under the layer's number among the layers of this kind.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import numpy.typing as npt

from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of
from tfloop.run_dir.folder import LAYER_STATE

_SAVING_HOOKS = ("save_own_variables", "load_own_variables", "save_assets")


def capture(model: keras.Model) -> dict[str, np.ndarray]:
    """Returns what layers save besides their weights, such as vocabularies, as named arrays."""
    arrays = {}
    for number, layer in enumerate(_layers_with_state(model)):
        for name, value in _saved_variables(layer).items():
            arrays[f"{_prefix(number, 'variables')}{name}"] = value
        for name, content in _saved_assets(layer).items():
            arrays[f"{_prefix(number, 'assets')}{name}"] = content
    return arrays


def restore(
    model: keras.Model, arrays: Mapping[str, np.ndarray], skip: keras.Layer | None = None
) -> None:
    """Loads the arrays from `capture` back into the layers, except for the layer `skip`.

    Call it before the weights are assigned, and call `refresh` after that.
    """
    for number, layer in enumerate(_layers_with_state(model)):
        if layer is skip:
            continue
        variables = _under(_prefix(number, "variables"), arrays)
        if variables:
            layer.load_own_variables(variables)
        assets = _under(_prefix(number, "assets"), arrays)
        if assets:
            _load_assets(layer, assets)


def refresh(model: keras.Model) -> None:
    """Makes layers recompute what they derive from their weights when they are loaded.

    `Normalization`, for one, keeps its mean in a tensor apart from its weights.
    """
    for layer in _layers_with_state(model):
        variables = _saved_variables(layer)
        if variables:
            layer.load_own_variables(variables)


def storable(value: npt.ArrayLike) -> np.ndarray:
    """Returns a value as an array that NumPy can store without pickling."""
    array = np.asarray(value)
    if array.dtype == object:  # TensorFlow gives strings as Python objects.
        return np.array(array.tolist())
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)  # That holds it exactly.
    return array


def _layers_with_state(model: keras.Model) -> list[keras.Layer]:
    """Returns the layers that save more than their weights, in a fixed order."""
    return [layer for layer in layers_of(model) if _has_own_saving(layer)]


def _has_own_saving(layer: keras.Layer) -> bool:
    """Tells whether a saving hook of the layer is a user's, or a Keras preprocessing layer's."""
    for hook in _SAVING_HOOKS:
        method = getattr(type(layer), hook, None)
        if method is None:
            continue
        # Keras's other layers use these hooks to store their weights in another form.
        if not method.__module__.startswith("keras.") or "preprocessing" in method.__module__:
            return True
    return False


def _saved_variables(layer: keras.Layer) -> dict[str, np.ndarray]:
    """Returns what the layer's `save_own_variables` stores."""
    store: dict[str, npt.ArrayLike] = {}
    layer.save_own_variables(store)
    # Copies, since a layer may change its own arrays while they are being written.
    return {name: storable(value).copy() for name, value in store.items()}


def _saved_assets(layer: keras.Layer) -> dict[str, np.ndarray]:
    """Returns the bytes of the files that the layer's `save_assets` writes, by relative path."""
    if not hasattr(layer, "save_assets"):
        return {}
    assets = {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                assets[str(path.relative_to(folder))] = np.frombuffer(path.read_bytes(), np.uint8)
    return assets


def _load_assets(layer: keras.Layer, assets: Mapping[str, np.ndarray]) -> None:
    """Writes stored files into a temporary folder, and has the layer load them from there."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        for name, content in assets.items():
            path = (root / name).resolve()
            if not path.is_relative_to(root):
                raise InputError(f"The stored weights name a file outside the run: {name!r}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.tobytes())
        layer.load_assets(folder)


def _prefix(number: int, kind: str) -> str:
    return f"{LAYER_STATE}/{number}/{kind}/"


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the arrays whose names begin with `prefix`, by the rest of their names."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
