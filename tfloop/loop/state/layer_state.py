"""What Keras's own save keeps of a layer besides its weights: vocabularies, and derived values."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of
from tfloop.run_dir.folder import LAYER_STATE


def capture(model: keras.Model) -> dict[str, np.ndarray]:
    """Arrays for an archive, from the layers that save in a way of their own."""
    arrays = {}
    for number, layer in enumerate(_special(model)):
        for key, value in _own_variables(layer).items():
            arrays[f"{LAYER_STATE}/{number}/variables/{key}"] = value
        if not hasattr(layer, "save_assets"):
            continue
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            for path in filter(Path.is_file, sorted(Path(folder).rglob("*"))):
                name = f"{LAYER_STATE}/{number}/assets/{path.relative_to(folder)}"
                arrays[name] = np.frombuffer(path.read_bytes(), np.uint8)
    return arrays


def restore(
    model: keras.Model, arrays: Mapping[str, np.ndarray], but: keras.Layer | None = None
) -> None:
    """The reverse of `capture`. Call it before the weights are put in, and `refresh` after."""
    for number, layer in enumerate(_special(model)):
        if layer is but:
            continue
        variables, assets = (
            _under(f"{LAYER_STATE}/{number}/{kind}/", arrays) for kind in ("variables", "assets")
        )
        if variables:
            layer.load_own_variables(variables)
        if not assets:
            continue
        with tempfile.TemporaryDirectory() as folder:
            for name, content in assets.items():
                if not (path := Path(folder, name).resolve()).is_relative_to(
                    Path(folder).resolve()
                ):
                    raise InputError(f"The stored weights name a file outside the run: {name!r}.")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.tobytes())
            layer.load_assets(folder)


def refresh(model: keras.Model) -> None:
    """Has layers derive again what they derive on loading, as `Normalization` does its mean."""
    for layer in _special(model):
        if variables := _own_variables(layer):
            layer.load_own_variables(variables)


def _special(model: keras.Model) -> list[keras.Layer]:
    def overrides(layer: keras.Layer, hook: str) -> bool:
        module = getattr(type(layer), hook, keras.Layer).__module__
        # Keras's other layers use these hooks to store their weights in another form.
        return not module.startswith("keras.") or "preprocessing" in module

    hooks = ("save_own_variables", "load_own_variables", "save_assets")
    return [layer for layer in layers_of(model) if any(overrides(layer, h) for h in hooks)]


def _own_variables(layer: keras.Layer) -> dict[str, np.ndarray]:
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    # Copies, since a layer may change its own arrays while they are being written.
    return {key: storable(value).copy() for key, value in store.items()}


def storable(value: Any) -> np.ndarray:
    """An array that NumPy can store: bfloat16 goes as float32, which holds it exactly."""
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return np.array(array.tolist())
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name[len(prefix) :]: a for name, a in arrays.items() if name.startswith(prefix)}
