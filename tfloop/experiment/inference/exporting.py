"""A stored model as a SavedModel, a LiteRT file or a .keras file."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfloop import storage
from tfloop.audio.serving import serving_module
from tfloop.errors import InputError, one_line
from tfloop.experiment.settings import ExportSettings
from tfloop.experiment.stored.model_loading import input_specs
from tfloop.experiment.stored.stored_model import StoredModel
from tfloop.keras_internals.layers import layers_of, with_attributes
from tfloop.storage import files

_SUFFIXES = {"litert": ".tflite", "keras": ".keras"}
_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "metadata.json"}


def destination(settings: ExportSettings) -> tuple[Path | str, str]:
    """Where the export goes, and in which format."""
    output = Path(storage.checked(settings.output))
    named = next((kind for kind in _SUFFIXES if _SUFFIXES[kind] == output.suffix.lower()), None)
    kind = settings.format or named or "saved_model"
    if named not in (None, kind):
        raise InputError(
            f"--output={settings.output} has the suffix of {named}, but --format is {kind}."
        )
    if storage.is_url(settings.output):
        return _checked_url(settings.output, kind), kind
    return _checked(output, kind), kind


def export(model: StoredModel, output: Path | str, kind: str) -> None:
    if isinstance(output, str):
        with storage.staging(output) as local:
            export(model, local, kind)
            _upload(local, output)
        return
    with files.writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as scratch:
            staged = Path(scratch) / f"model{_SUFFIXES.get(kind, '')}"
            _write(model, kind, staged)
            if output.is_dir():
                shutil.rmtree(output)
            staged.replace(output)
    files.write_json(Path(notes_of(output)), _metadata(model, kind))


def notes_of(output: Path | str) -> str:
    """Where the classes, the rate and the thresholds of a written export are."""
    return f"{output}.json" if storage.is_file(output) else f"{output}/metadata.json"


def _checked(output: Path, kind: str) -> Path:
    if kind == "saved_model":
        earlier = (output / "saved_model.pb").exists()
        if output.is_file() or any(
            not earlier or path.name not in _SAVED_MODEL for path in output.glob("*")
        ):
            raise InputError(f"--output={output} holds something other than an earlier export.")
        return output.resolve() if output.name in ("", "..") else output
    if output.is_dir():
        return output / f"model{_SUFFIXES[kind]}"
    if kind == "keras" and output.suffix != ".keras":
        raise InputError(f"--output must end in .keras for --format=keras, unlike {output}.")
    return output


def _checked_url(url: str, kind: str) -> str:
    folder = url.rstrip("/")
    names = {Path(entry.url).name for entry in storage.entries(f"{folder}/", deep=False)}
    if kind == "saved_model":
        earlier = names & {"saved_model.pb", "fingerprint.pb"} and names <= _SAVED_MODEL
        if storage.is_file(folder) or (names and not earlier):
            raise InputError(f"--output={url} holds something other than an earlier export.")
        return folder
    if names or storage.names_folder(url):
        return f"{folder}/model{_SUFFIXES[kind]}"
    if kind == "keras" and not url.endswith(".keras"):
        raise InputError(f"--output must end in .keras for --format=keras, unlike {url}.")
    return url


def _upload(local: Path, url: str) -> None:
    if local.is_file():
        storage.upload(Path(notes_of(local)), f"{url}.json")
        storage.upload(local, url)
        return
    # The graph goes first and comes last, so that no server loads a part of the model. Meanwhile
    # the fingerprint shows a later export that the folder is one of ours.
    paths = {f"{url}/{p.relative_to(local)}": p for p in local.rglob("*") if p.is_file()}
    graph, fingerprint = f"{url}/saved_model.pb", f"{url}/fingerprint.pb"
    for old in [graph, *(name for name in storage.find(url) if name not in paths)]:
        storage.delete(old)
    for name in sorted(paths, key=lambda name: (name == graph, name != fingerprint)):
        storage.upload(paths[name], name)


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
        # Beside a GPU, cuDNN would trace an op that no CPU loads. LiteRT's FFT lacks most lengths.
        for switch in ("use_cudnn", *["uses_fft"] * (kind == "litert")):
            for layer in (layer for layer in layers_of(model.model) if hasattr(layer, switch)):
                restoring.enter_context(with_attributes(layer, **{switch: False}))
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
    output = "logits" if logits else "probabilities"
    classifies = model.task.label_kind not in (None, "regression")
    notes = {
        "format": 1,  # That of this file, which does not follow the run's.
        "task": model.task.label_kind or type(model.task).__name__,
        "class_names": names,
        "thresholds": [0.5] * len(names) if thresholds is None else thresholds.values.tolist(),
        "thresholds_tuned": thresholds is not None,
        "input": "examples" if not spec else "windows" if kind == "keras" else "clips",
        "output": output if classifies else "outputs",
    }
    if model.task.label_kind == "regression":
        notes.update(output="values", thresholds=[])
    if spec:
        notes.update(sample_rate=spec.schema.sample_rate, frame_rate=spec.schema.frame_rate)
        notes.update(window_shape=spec.input_shape, pooling=spec.pooling)
    return notes
