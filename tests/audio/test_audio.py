"""The front end, the layers, and windows with their pooling, against NumPy and Keras."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from scipy import signal, special
from sklearn import metrics as oracle
from support import RATE, example, write_records

import tfloop
from tfloop import audio
from tfloop.audio.models import ambient_model
from tfloop.data import TFRecords
from tfloop.data.clips import windows


@pytest.mark.parametrize(("rate", "samples"), [(8000, 2000), (22050, 4001), (16000, 100)])
def test_log_mel_equals_an_independent_implementation(rate, samples):
    wave = np.random.default_rng(0).normal(size=(2, samples)).astype("float32") / 4
    frame, hop = round(0.025 * rate), round(0.01 * rate)
    fft = 2 ** int(np.ceil(np.log2(frame)))
    padded = np.pad(wave, [(0, 0), (0, max(0, frame - samples))])
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame, axis=1)[:, ::hop]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", frame), fft)) ** 2
    mel = 2595 * np.log10(1 + np.array([20, rate / 2, *np.fft.rfftfreq(fft, 1 / rate)]) / 700)
    edges = np.linspace(mel[0], mel[1], 42)
    filters = np.stack([np.interp(mel[2:], edges[i : i + 3], [0, 1, 0]) for i in range(40)], 1)
    layer = audio.LogMel(rate, mels=40)
    any_length = tf.function(layer, input_signature=[tf.TensorSpec([None, None])])
    for result in (layer(wave), any_length(wave)):
        np.testing.assert_allclose(result, np.log(power @ filters + 1e-6), atol=2e-3)


def test_fused_batch_normalization_equals_keras():
    x = tf.constant(np.random.default_rng(0).normal(2, 3, (3, 4, 2, 5)), tf.float32)
    results = []
    for layer in (
        audio.FusedBatchNormalization(momentum=0.5),
        keras.layers.BatchNormalization(momentum=0.5),
    ):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x, training=True)
            loss = tf.reduce_sum(tf.sin(outputs))
        results.append(
            [
                outputs,
                *tape.gradient(loss, [x, *layer.trainable_weights]),
                *layer.get_weights(),
                layer(x),
            ]
        )
    support.assert_same_weights(*results, 1e-4)


def test_attention_pooling_is_a_weighted_mean_for_each_head():
    x, layer = (
        np.random.default_rng(0).normal(size=(2, 5, 6)).astype("float32"),
        audio.AttentionPooling(2),
    )
    pooled = layer(x)
    weights = special.softmax(x @ layer.kernel.numpy(), 1)
    np.testing.assert_allclose(pooled, (np.repeat(weights, 3, 2) * x).sum(1), atol=1e-5)


def test_spec_augment_masks_whole_frames_and_bins_in_training_only():
    ones, layer = (
        np.ones((50, 40, 20), "float32"),
        audio.SpecAugment(time_share=0.2, bin_share=0.2, seed=0),
    )
    masked = layer(ones, training=True).numpy()
    frames, bins = masked.any(2), masked.any(1)
    np.testing.assert_array_equal(masked, frames[:, :, None] & bins[:, None, :])
    assert 0.6 <= frames.mean(1).min() < frames.mean() < 0.9 and len(np.unique(frames, axis=0)) > 40
    np.testing.assert_array_equal(layer(ones), ones)


def test_spec_augment_on_records_is_the_same_on_any_replicas(tmp_path):
    def model():
        front = [keras.Input([1000]), audio.LogMel(RATE, mels=6), audio.SpecAugment(bin_share=0.4)]
        return keras.Sequential([*front, keras.layers.GlobalAveragePooling1D(), support.dense(3)])

    path = support.tone_records(tmp_path / "a", 9)
    trainers = [support.trainer(model, tfloop.MultiClass(3), replicas) for replicas in (1, 2)]
    for trainer in trainers:
        trainer.fit(TFRecords(path), batch_size=4)
    support.assert_same_weights(*(trainer.model.get_weights() for trainer in trainers), 1e-5)


def windows_of(clip, size, pooling):
    spare = len(clip) - size
    if spare <= 0:
        return [np.pad(clip, (-(spare // 2), -spare // 2))]
    starts = [spare // 2] if pooling == "center" else [*range(0, spare, size // 2), spare]
    return [clip[start : start + size] for start in starts]


@pytest.mark.parametrize(
    ("replicas", "pooling", "task"),
    [
        (1, "mean", "multiclass"),
        (3, "mean", "multilabel"),
        (2, "max", "multilabel"),
        (2, "max", "multiclass"),
        (1, "center", "multilabel"),
    ],
)
def test_figures_and_predictions_are_per_clip(replicas, pooling, task, tmp_path):
    random = np.random.default_rng(0)
    clips = [
        random.normal(size=n).astype("float32") for n in (3, 6, 7, 80, 9, 12, 6, 31, 1, 14, 5, 8)
    ]
    y = np.eye(3)[np.arange(12) % 3]
    path = write_records(
        tmp_path / "a", [example(audio=c, label=i % 3) for i, c in enumerate(clips)]
    )
    source = TFRecords(path, sample_rate=6, window_seconds=1, pooling=pooling)
    exclusive = task == "multiclass"
    trainer = support.trainer(
        lambda: support.dense(3),
        (tfloop.MultiClass if exclusive else tfloop.MultiLabel)(3),
        replicas,
    )

    def activate(logits):
        return special.softmax(logits, 1) if exclusive else special.expit(logits)

    each = [
        activate(trainer.model(np.stack(windows_of(clip, 6, pooling))).numpy()) for clip in clips
    ]
    pooled = np.stack([p.max(0) if pooling == "max" else p.mean(0) for p in each])
    pooled = pooled / pooled.sum(1, keepdims=True) if exclusive else pooled
    np.testing.assert_allclose(activate(trainer.predict(source, batch_size=5)), pooled, atol=1e-6)
    losses = [
        -np.mean(np.log(p @ t if exclusive else np.where(t, p, 1 - p))) for p, t in zip(each, y)
    ]
    expected = {
        "examples": 12,
        "loss": np.mean(losses),
        "auc_pr": oracle.average_precision_score(y, pooled),
    }
    figures = trainer.evaluate(source, batch_size=5)  # The long clip spans several batches.
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_random_windows_reach_both_ends_and_avoid_silence():
    draws = np.random.default_rng(0).random((400, 4))
    assert {windows.random_start(np.ones(20), 16, d) for d in draws} == {0, 1, 2, 3, 4}
    assert {windows.random_start(np.ones(14), 16, d) for d in draws} == {0, -1, -2}
    bark = np.r_[np.ones(400), np.zeros(800)]
    assert np.mean([windows.random_start(bark, 400, d) < 408 for d in draws]) > 0.9


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda s: audio.small_cnn(s, 4, sample_rate=44100), (44100 * 4,)),
        (lambda s: audio.small_cnn(s, 4), (3, 5)),
        (lambda s: ambient_model(s, 4, sample_rate=44100, spec_augment=True), (44100 * 3,)),
        (lambda s: ambient_model(s, 4, sample_rate=None, spec_augment=True), (1, 2)),
        (lambda s: audio.large_cnn(s, 4, sample_rate=8000), (800,)),
        (lambda s: audio.attention_model(s, 4), (1, 7)),
    ],
)
def test_built_in_models_take_any_window_and_survive_saving(build, shape, tmp_path, precision):
    precision("mixed_bfloat16")
    model, x = build(shape), np.random.default_rng(0).normal(size=(2, *shape))
    logits = model(x)
    assert logits.shape == (2, 4) and logits.dtype == tf.float32
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), logits)


class Holder(keras.Model):
    def __init__(self, front=None):
        super().__init__()
        self.front = front or keras.Sequential([audio.LogMel(4000, mels=8)])

    def call(self, x):
        return self.front(x)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_log_mel_gets_unrounded_samples_under_mixed_precision(policy, precision):
    x = np.sin(np.arange(1000) / 3, dtype="float32")[None]
    expected = audio.LogMel(4000, mels=8)(x)
    precision(policy)
    layers = [keras.Input((1000, 1)), keras.layers.Flatten(), audio.LogMel(4000, mels=8)]
    given = support.trainer(lambda: Holder(audio.LogMel(4000, mels=8)), tfloop.Task())
    for outputs in (
        Holder()(x),
        keras.Sequential(layers)(x[..., None]),
        given.predict(x, batch_size=1),
    ):
        np.testing.assert_allclose(outputs, expected, atol=1e-4)
    with pytest.raises(tfloop.InputError, match="samples rounded to"):
        audio.LogMel(4000)(tf.cast(x, policy.removeprefix("mixed_")))


def test_a_front_end_changes_no_other_layer_without_half_precision():
    holder = Holder()
    support.trainer(lambda: holder, tfloop.Task())
    assert holder.autocast


def test_a_holder_with_a_mixed_policy_of_its_own_passes_on_unrounded_samples():
    class MixedHolder(keras.Model):
        def __init__(self):
            super().__init__(dtype="mixed_bfloat16")
            self.front = audio.LogMel(4000, mels=8)

        def call(self, x):
            return self.front(x)

    x = np.sin(np.arange(1000) / 3, dtype="float32")[None]
    np.testing.assert_array_equal(MixedHolder()(x), audio.LogMel(4000, mels=8)(x))
