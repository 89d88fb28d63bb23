"""What the traced graphs hold. On GPUs, host work and collectives cost most."""

import collections
import functools

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import batched, dense, tagged
from tensorflow.python.framework import kernels, op_def_registry

import tfloop
from tfloop.audio.models import ambient_model
from tfloop.loop.steps.dry_run import Compilation, DryRun
from tfloop.util.graphs import ops_of

STRUCTURAL = {
    "Const",
    "Identity",
    "IdentityN",
    "NoOp",
    "StatefulPartitionedCall",
    "PartitionedCall",
    "While",
    "If",
}


def nodes(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def block_of(trainer):
    return next(iter(trainer._blocks.values()))


@functools.cache
def all_kernels():
    by_op = collections.defaultdict(list)
    for kernel in kernels.get_all_registered_kernels().kernel:
        by_op[kernel.op].append(kernel)
    return by_op


def has_gpu_kernel(node):
    defaults = {a.name: a.default_value for a in op_def_registry.get(node.op).attr}

    def allows(constraint):
        value = (
            node.attr[constraint.name]
            if constraint.name in node.attr
            else defaults[constraint.name]
        )
        return value.type in constraint.allowed_values.list.type

    registered = all_kernels()[node.op]
    return any(
        k.device_type in ("GPU", "DEFAULT") and all(map(allows, k.constraint)) for k in registered
    )


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow lists no GPU kernels")
@pytest.mark.parametrize("kind", ["multilabel", "multiclass", "tokens", "windows"])
def test_the_replicas_ops_have_gpu_kernels(kind, tmp_path):
    model, task, data = (
        (lambda: dense(3, keras.layers.BatchNormalization())),
        tfloop.MultiLabel(3),
        tagged(8),
    )
    if kind == "multiclass":
        task, data = tfloop.MultiClass(3, label_smoothing=0.1), (data[0], np.arange(8) % 3)
    elif kind == "tokens":
        model, task, data = (
            (lambda: keras.Sequential([keras.layers.Dense(5)])),
            tfloop.TokenPrediction(0),
            (np.ones((8, 4, 2)), np.ones((8, 4), int)),
        )
    elif kind == "windows":
        model, task = (lambda: dense(3, inputs=1000)), tfloop.MultiClass(3)
        data = tfloop.data.TFRecords(support.tone_records(tmp_path / "a", 8), pooling="max")
    trainer = support.trainer(model, task, 2, keras.optimizers.AdamW, clip_norm=1.0, ema_decay=0.9)
    trainer.fit(data, data, batch_size=4)
    feed, limit = trainer._feeds.feed("evaluate", data, 4), np.int32(1)
    training = trainer._feeds.feed("train", data, 4)
    found = nodes(block_of(trainer).run, training.one_pass(), limit)
    found += nodes(trainer._evaluator.block(feed).validate, feed.one_pass(), limit)
    on_replica = [
        node for node in found if node.device.endswith("CPU:1") and node.op not in STRUCTURAL
    ]
    assert len(on_replica) > 200
    # int32 is for shapes, which live on the host anyway.
    numeric = [
        n
        for n in on_replica
        if not any(n.attr[a].type == tf.int32.as_datatype_enum for a in n.attr if a == "T")
    ]
    assert {(n.op, str(n.attr["T"].type)) for n in numeric if not has_gpu_kernel(n)} == set()
    assert not {"PyFunc", "PyFuncStateless", "EagerPyFunc", "Where", "If", "StatelessIf"} & {
        n.op for n in found
    }


@pytest.mark.parametrize("accum", [1, 3])
def test_one_reduction_a_step_and_two_read_backs_a_log_interval(accum):
    class Counting(tf.distribute.ReductionToOneDevice):
        reductions = 0

        def reduce_implementation(self, *arguments, **keywords):
            self.reductions += 1
            return super().reduce_implementation(*arguments, **keywords)

    across = Counting()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], across).scope():
        model = dense(3, keras.layers.BatchNormalization())
        trainer = tfloop.Trainer(
            model,
            keras.optimizers.Adam(),
            tfloop.MultiLabel(3),
            accum_steps=accum,
            log_interval=4,
            verbose=0,
            jit_compile=False,
        )
    data = batched(tagged(16), 4).repeat()
    trainer._make_job(data, steps_per_epoch=20)
    before = across.reductions
    found = nodes(block_of(trainer).run, iter(data), np.int32(1))
    assert across.reductions - before == 1
    assert "Cumsum" not in {node.op for node in found}  # No metric result inside a block.

    trainer.fit(data, steps_per_epoch=20)
    eager, reads = type(tf.constant(0)), []
    original = eager._numpy
    trainer._callbacks.append(support.Records(lambda *_: reads.append("log")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            eager, "_numpy", lambda tensor: reads.append("read") or original(tensor), raising=False
        )
        trainer.fit(data, epochs=2, steps_per_epoch=20)
    assert "log read read log" in " ".join(reads)


def test_xla_follows_a_fixed_rule():
    def chosen(model, x, wanted=None):
        trainer = support.trainer(model, tfloop.MultiLabel(3), jit_compile=wanted)
        feed = trainer._feeds.feed("train", (x, np.zeros((len(x), 3))), 2)
        return DryRun(trainer._group, trainer.task, trainer.model, feed).compilation(
            wanted, False, True
        )

    def convolution():
        return keras.Sequential([keras.layers.Conv1D(3, 3), keras.layers.GlobalMaxPooling1D()])

    vectors, sequences = np.zeros((2, 6)), np.zeros((2, 9, 2))
    assert chosen(lambda: dense(3), vectors) == Compilation(model=True, update=True, metrics=True)
    assert chosen(convolution, sequences) == Compilation(model=False, update=True, metrics=True)
    assert chosen(convolution, sequences, True).model
    assert chosen(lambda: dense(3), vectors, False) == Compilation(False, False, False)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_the_built_in_models_qualify_for_xla_on_a_gpu(policy, precision, monkeypatch):
    precision(policy)
    for build, shape, keywords in [
        (tfloop.audio.small_cnn, (1000,), {"sample_rate": 4000}),
        (ambient_model, (1000,), {"sample_rate": 4000, "spec_augment": True}),
        (tfloop.audio.large_cnn, (20, 16), {}),
        (tfloop.audio.attention_model, (4, 8), {}),
    ]:
        model = build(shape, 3, **keywords)
        trainer = support.trainer(lambda: model, tfloop.MultiLabel(3))  # noqa: B023
        feed = trainer._feeds.feed("train", (np.zeros((2, *shape)), np.zeros((2, 3))), 2)
        probe = DryRun(trainer._group, trainer.task, trainer.model, feed)
        assert not probe.compilation(None, False, True).model
        with monkeypatch.context() as patch:
            patch.setattr(type(trainer._group), "on_gpu", True)
            assert probe.compilation(None, False, True) == Compilation(True, True, True)


class OnTheHost(keras.metrics.Mean):
    """XLA cannot compile this."""

    def update_state(self, y, outputs, sample_weight=None):
        highest = tf.numpy_function(np.max, [outputs], tf.float32)
        super().update_state(tf.ensure_shape(highest, []))


@pytest.mark.parametrize(
    ("replicas", "accum_steps", "others"), [(1, 1, []), (2, 1, []), (1, 2, [OnTheHost])]
)
def test_keras_metrics_are_compiled_where_their_ops_allow_it(replicas, accum_steps, others):
    def keras_auc():
        return keras.metrics.AUC(multi_label=True, num_labels=3, from_logits=True, name="binned")

    x, y = tagged(21)
    task = tfloop.MultiLabel(3, metrics=[keras_auc(), *(make() for make in others)])
    options = {"jit_compile": None, "accum_steps": accum_steps}
    trainer = support.trainer(
        lambda: dense(3), task, replicas, lambda: keras.optimizers.SGD(0.0), **options
    )
    record = trainer.fit((x, y), (x, y), batch_size=4)[0]
    expected = float(keras_auc()(y, trainer.model(x)))
    assert [record["binned"], record["val_binned"]] == pytest.approx([expected] * 2, abs=1e-6)

    feed = trainer._feeds.feed("evaluate", (x, y), 4)
    for block in (block_of(trainer).run, trainer._evaluator.block(feed).validate):
        graph = block.get_concrete_function(feed.one_pass(), np.int32(1)).graph
        (loop,) = (op for op in graph.get_operations() if op.type == "While")
        assert "UnsortedSegmentSum" in ops_of(graph)
        assert "UnsortedSegmentSum" not in ops_outside_xla(loop._body_graph)


def per_class_sums(y, outputs):
    classes = tf.argmax(y, 1)
    sums = tf.math.unsorted_segment_sum(outputs[:, 0], classes, tf.reduce_max(classes) + 1)
    return tf.reduce_max(sums)


def top_scores(y, outputs):
    count = tf.cast(tf.reduce_sum(y), tf.int32)
    return tf.reduce_sum(tf.math.top_k(tf.reshape(outputs, [-1]), count).values)


def largest_error(y, outputs):
    return tf.reduce_max(tf.abs(y - outputs), 1)


@pytest.mark.parametrize(
    ("function", "compiles"), [(per_class_sums, False), (top_scores, False), (largest_error, True)]
)
def test_a_metric_whose_shapes_depend_on_values_stays_outside_xla(function, compiles):
    task = tfloop.MultiLabel(3, metrics=[keras.metrics.MeanMetricWrapper(function, name="own")])
    trainer = support.trainer(lambda: dense(3), task, jit_compile=None)
    x, y = tagged(8)
    record = trainer.fit((x, y), (x, y), batch_size=8)[0]
    assert record["val_own"] == pytest.approx(np.mean(function(y, trainer.model(x))), abs=1e-5)
    assert trainer._state.metrics.compilable == compiles


def ops_outside_xla(graph):
    found = set()
    for op in graph.get_operations():
        found.add(op.type)
        if op.type == "While":
            found |= ops_outside_xla(op._body_graph)
    return found
