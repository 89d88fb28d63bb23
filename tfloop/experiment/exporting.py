"""A stored model as a SavedModel, a LiteRT file or a .keras file."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfloop.audio.serving import serving_module
from tfloop.errors import InputError, one_line
from tfloop.experiment.flags import ExportSettings
from tfloop.experiment.model_loading import input_specs
from tfloop.experiment.stored_model import StoredModel
from tfloop.loop.replica_layers import layers_of
from tfloop.run import files

_SUFFIXES = {"litert": ".tflite", "keras": ".keras"}


def destination(settings: ExportSettings) -> tuple[Path, str]:
    """Where the export goes, and in which format."""
    output = Path(settings.output)
    named = next((kind for kind in _SUFFIXES if _SUFFIXES[kind] == output.suffix.lower()), None)
    kind = settings.format or named or "saved_model"
    if named not in (None, kind):
        raise InputError(f"--output={output} has the suffix of {named}, but --format is {kind}.")
    return _checked(output, kind), kind


def export(model: StoredModel, output: Path, kind: str) -> None:
    with files.writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as scratch:
            staged = Path(scratch) / f"model{_SUFFIXES.get(kind, '')}"
            _write(model, kind, staged)
            if output.is_dir():
                shutil.rmtree(output)
            staged.replace(output)
    files.write_json(notes_of(output), _metadata(model, kind))


def notes_of(output: Path) -> Path:
    return output / "metadata.json" if output.is_dir() else output.with_name(f"{output.name}.json")


def _checked(output: Path, kind: str) -> Path:
    if kind == "saved_model":
        earlier = (output / "saved_model.pb").exists()
        ours = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "metadata.json"}
        if output.is_file() or any(
            not earlier or path.name not in ours for path in output.glob("*")
        ):
            raise InputError(f"--output={output} holds something other than an earlier export.")
        return output.resolve() if output.name in ("", "..") else output
    if output.is_dir():
        return output / f"model{_SUFFIXES[kind]}"
    if kind == "keras" and output.suffix != ".keras":
        raise InputError(f"--output must end in .keras for --format=keras, unlike {output}.")
    return output


def _write(model: StoredModel, kind: str, path: Path) -> None:
    if kind == "keras":
        try:
            model.model.save(path)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise InputError(
                "Keras cannot save this model. Use --format=saved_model, or give its classes a "
                f"get_config. Keras says: {one_line(error)[:200]}"
            ) from error
        return
    with contextlib.ExitStack() as restoring:
        for layer in layers_of(model.model):
            if hasattr(layer, "use_cudnn"):  # Beside a GPU it would trace an op that no CPU loads.
                restoring.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
                layer.use_cudnn = False
        module = serving_module(model.model, model.task, model.spec or input_specs(model.described))
        if kind == "saved_model":
            signatures = {"serving_default": module.serve, "serve": module.serve}
            tf.saved_model.save(module, str(path), signatures=signatures)
        else:
            path.write_bytes(_litert(module))


def _litert(module: tf.Module) -> bytes:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(
        module.serve.get_concrete_function(), lower_control_flow=False
    )
    holder = tf.Module()
    holder.serve = tf.function(
        lambda audio: frozen(*tf.nest.flatten(audio))[0],
        input_signature=module.serve.input_signature,
    )
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [holder.serve.get_concrete_function()], holder
    )
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return converter.convert()
    except Exception as error:  # The converter's error class is private.
        raise InputError(
            "LiteRT's built-in ops cannot run this model. Use --format=saved_model, or other "
            f"layers. The converter says: {one_line(error)[-300:]}"
        ) from error


def _metadata(model: StoredModel, kind: str) -> dict[str, Any]:
    spec, thresholds, names = model.spec, model.thresholds, model.class_names
    logits = kind == "keras" and getattr(model.task, "from_logits", False)
    notes = {
        "format": 1,  # That of this file, which does not follow the run's.
        "task": model.task.label_kind or type(model.task).__name__,
        "class_names": names,
        "thresholds": [0.5] * len(names) if thresholds is None else thresholds.values.tolist(),
        "thresholds_tuned": thresholds is not None,
        "input": "examples" if not spec else "windows" if kind == "keras" else "clips",
        "output": "outputs"
        if not model.task.label_kind
        else "logits"
        if logits
        else "probabilities",
    }
    if spec:
        notes.update(sample_rate=spec.schema.sample_rate, frame_rate=spec.schema.frame_rate)
        notes.update(window_shape=spec.input_shape, pooling=spec.pooling)
    return notes
