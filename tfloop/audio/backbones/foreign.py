"""Models from elsewhere as backbones: a SavedModel, or a .keras file."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfloop.audio.backbones.backbone import Backbone
from tfloop.errors import InputError, listing, nearest, one_line
from tfloop.keras_internals.layers import layers_of
from tfloop.util.pools import Pool

_GRAPH = "graph.pb"
# YAMNet and Perch do not state their rate. They are known by the sizes of input and outputs.
_KNOWN_RATES = {(None, 1024, 521): 16_000, (160_000, 1280): 32_000, (160_000, 1536): 32_000}


@dataclasses.dataclass(frozen=True)
class _Interface:
    """How a model is called, and which of its outputs is the embedding."""

    shape: list[int | None]
    output: str
    width: int
    sample_rate: int | None

    @property
    def samples(self) -> int | None:
        return self.shape[min(len(self.shape), 2) - 1]


class _Foreign(Backbone):
    """Embeddings of several frames are averaged. A model of one clip is called for each."""

    def __init__(self, interface: Mapping[str, Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._interface = found = _Interface(**interface)
        self.sample_rate, self.width, self.output_name = (
            found.sample_rate,
            found.width,
            found.output,
        )
        self.shortest, self.longest = found.samples or 1, found.samples

    def run(self, inputs: tf.Tensor, training: bool) -> tf.Tensor:
        raise NotImplementedError

    def embed(self, waveforms: tf.Tensor, training: bool) -> tf.Tensor:
        shape = self._interface.shape
        inputs = waveforms[..., None] if len(shape) == 3 else waveforms

        def pooled(rows: tf.Tensor, clips: Any) -> tf.Tensor:
            outputs = tf.cast(self.run(rows, training), tf.float32)
            return tf.reduce_mean(tf.reshape(outputs, [clips, -1, self.width]), 1)

        if len(shape) > 1 and shape[0] is None:
            return pooled(inputs, tf.shape(inputs)[0])
        return tf.map_fn(lambda one: pooled(one[None] if len(shape) > 1 else one, 1)[0], inputs)

    def get_config(self) -> dict[str, Any]:
        interface = {**vars(self._interface), "sample_rate": self.sample_rate}
        return {
            **super().get_config(),
            "interface": {**interface, "shape": list(interface["shape"])},
        }


@keras.saving.register_keras_serializable(package="tfloop")
class KerasBackbone(_Foreign):
    def __init__(self, model: Any, fixed: Sequence[int] = (), **keywords: Any) -> None:
        """`fixed` numbers the layers that the file had frozen."""
        super().__init__(**keywords)
        self._fixed = list(fixed)
        self.model = (
            keras.saving.deserialize_keras_object(model) if isinstance(model, dict) else model
        )
        if not self.trainable:
            self.model.trainable = False
        self.built = True

    def thaw(self) -> None:
        super().thaw()
        for number, layer in enumerate(layers_of(self.model)):
            layer.trainable = number not in self._fixed

    def run(self, inputs: tf.Tensor, training: bool) -> tf.Tensor:
        return _by_name(self.model(inputs, training=training))[self.output_name]

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        model.pop("compile_config", None)
        return {**super().get_config(), "model": model, "fixed": list(self._fixed)}


@keras.saving.register_keras_serializable(package="tfloop")
class GraphBackbone(_Foreign):
    """A SavedModel's graph, with its weights as constants, so that it runs on any device.

    The graph is an asset of the layer, and so is stored with a run and in a .keras file.
    """

    def __init__(self, ends: list[str], **keywords: Any) -> None:
        """`ends` names the graph's input and output."""
        super().__init__(**keywords)
        self._ends, self._graph = list(ends), b""
        self._function: Callable[[tf.Tensor], tf.Tensor] | None = None
        self.built = True

    def hold(self, graph: bytes) -> None:
        if graph != self._graph:
            definition = tf.compat.v1.GraphDef.FromString(graph)
            with tf.init_scope():
                whole = tf.compat.v1.wrap_function(
                    lambda: tf.import_graph_def(definition, name=""), []
                )
                function = whole.prune(*self._ends)
            # As a plain callable, which Keras does not take for a part to be saved.
            self._graph, self._function = graph, function.__call__

    def run(self, inputs: tf.Tensor, training: bool) -> tf.Tensor:
        if not self._function:
            raise InputError("This backbone has no graph yet, which is loaded with the weights.")
        return tf.stop_gradient(self._function(inputs))

    def save_assets(self, folder: str) -> None:
        Path(folder, _GRAPH).write_bytes(self._graph)

    def load_assets(self, folder: str) -> None:
        self.hold(Path(folder, _GRAPH).read_bytes())

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "ends": list(self._ends)}


def from_keras_file(path: str, output: str | None) -> Backbone:
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Any layer's code may fail.
        raise InputError(f"Keras cannot load {path}: {one_line(error)[:300]}") from error
    inputs = getattr(model, "inputs", None) or [keras.Input([None])]
    rate = next(
        filter(None, (getattr(part, "sample_rate", None) for part in layers_of(model))), None
    )
    interface = _interface(path, inputs, lambda: _by_name(model(inputs[0])), output, rate)
    fixed = [number for number, layer in enumerate(layers_of(model)) if not layer.trainable]
    return KerasBackbone(model, fixed, interface=vars(interface), name="backbone")


def from_saved_model(path: str, output: str | None) -> Backbone:
    with Pool(1) as pool:  # Another thread is outside the strategy's scope, so nothing is mirrored.
        interface, ends, graph = pool.submit(_frozen, path, output).result()
    layer = GraphBackbone(ends, interface=vars(interface), name="backbone")
    layer.hold(graph)
    return layer


def _frozen(path: str, output: str | None) -> tuple[_Interface, list[str], bytes]:
    try:
        with tf.device("CPU:0"):
            loaded = tf.saved_model.load(path)
    except Exception as error:  # Damage and unknown ops show as errors of many kinds.
        raise InputError(f"TensorFlow cannot load {path}: {one_line(error)[:300]}") from error
    function = _entry(path, loaded)
    inputs = tf.nest.flatten(function.structured_input_signature)
    inputs = [spec for spec in inputs if isinstance(spec, tf.TensorSpec)]
    outputs, rate = _by_name(function.structured_outputs), _stated_rate(path, loaded)
    interface = _interface(path, inputs, lambda: outputs, output, rate)
    try:
        frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    except Exception as error:  # As above.
        raise InputError(f"Cannot take the graph out of {path}: {one_line(error)[:300]}") from error
    ends = [frozen.inputs[0].name, frozen.outputs[list(outputs).index(interface.output)].name]
    graph = _leading_to(ends[1], frozen.graph.as_graph_def())
    if sum(node.op == "Placeholder" for node in graph.node) != 1:
        raise InputError(f"The embedding of {path} needs a table or an asset, which is not kept.")
    return interface, ends, graph.SerializeToString(deterministic=True)


def _leading_to(output: str, graph: Any) -> Any:
    """The part of a graph that an output needs, on no particular device."""
    # Edges that carry no data tie in the other outputs' tables. Only old-style loops need them.
    if not any(node.op in ("Enter", "Switch") for node in graph.node):
        for node in graph.node:
            node.input[:] = [name for name in node.input if not name.startswith("^")]
    graph = tf.compat.v1.graph_util.extract_sub_graph(graph, [output.partition(":")[0]])
    for node in [*graph.node, *(n for f in graph.library.function for n in f.node_def)]:
        node.device = ""
    return graph


def _entry(path: str, loaded: Any) -> Any:
    """The function that a SavedModel is meant to be called by."""
    signatures = dict(loaded.signatures)
    if signatures:
        return signatures.get("serving_default") or next(iter(signatures.values()))
    for holder in (getattr(loaded, name, None) for name in ("infer_tf", "__call__")):
        if holder and (signature := getattr(holder, "input_signature", None)):
            return holder.get_concrete_function(*signature)
    raise InputError(f"{path} has no signature. Save it with one that takes float32 waveforms.")


def _stated_rate(path: str, loaded: Any) -> int | None:
    if tf.is_tensor(getattr(loaded, "sample_rate", None)):
        return int(loaded.sample_rate.numpy())
    try:
        return int(json.loads(Path(path, "metadata.json").read_bytes())["sample_rate"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _by_name(outputs: Any) -> dict[str, Any]:
    """In the order of `tf.nest.flatten`, and named as a signature would name them."""
    if isinstance(outputs, Mapping):
        return {name: outputs[name] for name in sorted(outputs)}
    return {f"output_{i}": output for i, output in enumerate(tf.nest.flatten(outputs))}


def _interface(
    path: str,
    inputs: list[Any],
    outputs_of: Callable[[], Any],
    wanted: str | None,
    rate: int | None,
) -> _Interface:
    stated = tf.TensorShape(inputs[0].shape if len(inputs) == 1 else [])
    shape = [None] if stated.rank is None else stated.as_list()
    batched = len(shape) in (2, 3) and shape[0] in (None, 1) and shape[2:] in ([], [1])
    if not (len(shape) == 1 or batched) or inputs[0].dtype != "float32":
        takes = listing([f"{tf.as_dtype(i.dtype).name} {i.shape}" for i in inputs])
        raise InputError(
            f"{path} takes {takes}, but a backbone takes float32 waveforms: (batch, samples), or "
            "(samples,) for one clip."
        )
    outputs = outputs_of()
    shapes = {name: tf.TensorShape(output.shape) for name, output in outputs.items()}
    widths = {name: each[-1] if each.rank else None for name, each in shapes.items()}
    name = wanted or _embedding_among(list(outputs))
    if name not in outputs:
        found = listing([f"{name} {output.shape}" for name, output in outputs.items()])
        raise InputError(
            f"Which output of {path} is the embedding? It has {found}. Name one with "
            f"--backbone_output.{nearest(name or '', outputs)}"
        )
    if not (width := widths[name]):
        raise InputError(f"The output {name} of {path} has no fixed width, so it is no embedding.")
    interface = _Interface(shape, name, width, rate)
    sizes = {interface.samples, *widths.values()}
    known = next((hertz for marks, hertz in _KNOWN_RATES.items() if sizes >= {*marks}), None)
    return dataclasses.replace(interface, sample_rate=rate or known)


def _embedding_among(names: list[str]) -> str:
    """Where outputs have no names, scores come first and embeddings second, as in YAMNet."""
    for rule in (
        lambda name: len(names) == 1,
        lambda name: name.lower() in ("embedding", "embeddings"),
        lambda name: "embed" in name.lower(),
        lambda name: name == "output_1",
    ):
        if len(found := list(filter(rule, names))) == 1:
            return found[0]
    return ""
