"""A new transform, and the rules that hold for all of them."""

import dataclasses

import keras
import numpy as np
import pytest
import support
import tensorflow as tf

import tfloop
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import opening
from tfloop.data.sampler import Placement
from tfloop.data.settings import DataSettings
from tfloop.data.transforms.base import Transform

CLIPS = 23
LENGTH = 8


@dataclasses.dataclass(frozen=True)
class FlipPolarity(Transform):
    """Turns a share of the waveforms upside down."""

    share: float = 0.5

    def plan(self, random, size):  # On the host: a row for each example of the global batch.
        return np.where(random.random(size) < self.share, -1.0, 1.0)

    def apply(self, batch, plan):  # On a device: one replica's rows of the batch and the plan.
        return batch._replace(x=batch.x * plan[:, None])


class Offset(Transform):
    """Adds a random pair of values to the two halves of each waveform."""

    def plan(self, random, size):
        return random.random((size, 2, 1))

    def apply(self, batch, plan):
        halves = tf.reshape(batch.x, [-1, 2, LENGTH // 2])
        return batch._replace(x=tf.reshape(halves + plan, [-1, LENGTH]))


class OtherOffset(Offset):
    pass


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """16-bit clips of one window. Clip i has the class i and the constant value (i + 1) / 64."""
    records = []
    for number in range(CLIPS):
        samples = np.full(LENGTH, 512 * (number + 1), "<i2")
        records.append(support.example(audio=samples.tobytes(), label=number))
    path = support.write_records(tmp_path_factory.mktemp("clips") / "a", records)
    settings = DataSettings(
        audio_key="audio", audio_format="int16", sample_rate=LENGTH, window_seconds=1
    )
    return opening.open_and_infer([path], settings, opening.Part(), labelled=True)


def load(clips, transforms, number=0, seed=1, placement=None, **settings):
    source = ClipSource(clips, DataSettings(**settings), transforms=transforms)
    return support.loader(source, "train", 20, seed, placement).load(number)


def test_a_new_transform_gets_floats_and_a_plan_for_each_row(clips):
    batch = load(clips, [FlipPolarity()])
    np.testing.assert_array_equal(np.abs(batch.x[:, 0]), (batch.y + 1) / 64)
    assert set(np.sign(batch.x[:, 0])) == {-1, 1}


def test_validation_is_not_transformed(clips):
    batch = support.loader(ClipSource(clips, transforms=[FlipPolarity(1)])).load(0)
    np.testing.assert_array_equal(batch.x[:, 0], np.arange(1, CLIPS + 1) / 64)


def test_a_transforms_draws_follow_from_the_seed_the_batch_and_its_name(clips):
    def offsets(transforms, **where):
        return load(clips, transforms, **where).x - load(clips, [], **where).x

    first = offsets([Offset()])
    np.testing.assert_allclose(offsets([FlipPolarity(0), Offset()]), first)
    assert not np.allclose(first[:, 0], first[:, -1], atol=0.01)
    assert not np.allclose(offsets([OtherOffset()]), first, atol=0.01)
    assert not np.allclose(offsets([Offset()], seed=2), first, atol=0.01)
    assert not np.allclose(offsets([Offset()], number=2), first, atol=0.01)  # The next pass.


@pytest.mark.parametrize("gain_db", [0, 6])
def test_the_released_draws_stay_where_they_were_in_their_stream(clips, gain_db):
    order = np.random.default_rng([1, 0, 0]).permutation(CLIPS)[:20]
    random = np.random.default_rng([1, 1, 0, 0])
    random.random((20, 4))
    gains = 10 ** (random.uniform(-1, 1, 20) * gain_db / 20)
    draws = random.random((20, 16), np.float32)
    shares = random.beta(0.4, 0.4, 20)
    shares = np.minimum(shares, 1 - shares)
    values = gains * (order + 1) / 64
    expected = values * (1 - shares) + np.roll(values, -1) * shares

    batch = load(clips, [FlipPolarity()], gain_db=gain_db, mixup=0.4)
    np.testing.assert_array_equal(batch.draws, draws)
    np.testing.assert_allclose(np.abs(batch.x[:, 0]), expected, rtol=1e-5)


@pytest.mark.parametrize("number", [0, 1])  # The second batch has three rows, for six replicas.
def test_transformed_batches_are_the_same_on_any_workers(clips, number):
    def share(placement):
        return load(clips, [Offset()], number, placement=placement, gain_db=3, mixup=0.4)

    whole = share(Placement())
    parts = [share(Placement(6, first, 2)) for first in (0, 2, 4)]
    np.testing.assert_array_equal(np.concatenate([part.x for part in parts]), whole.x)
    np.testing.assert_array_equal(np.concatenate([part.y for part in parts]), whole.y)


def test_a_trainer_applies_the_transforms_of_each_fit_on_its_devices(clips):
    """The two sources have batches of one form, but must not share a graph."""

    def model():
        return support.dense(CLIPS, inputs=LENGTH)

    @dataclasses.dataclass  # So it cannot be hashed.
    class Scale(Transform):
        factor: float

        def plan(self, random, size):
            return np.zeros(size)

        def apply(self, batch, plan):
            return batch._replace(x=batch.x * self.factor)

    with support.stand_ins(3).scope():
        task = tfloop.MultiClass(CLIPS, metrics=[])
        optimizer = keras.optimizers.SGD(0.1)
        trainer = tfloop.Trainer(model(), optimizer, task, verbose=0, jit_compile=False)
    plain = model()
    x = np.repeat(np.arange(1, CLIPS + 1, dtype="float32")[:, None] / 64, LENGTH, axis=1)
    for epoch, factor in enumerate([2.0, -3.0], start=1):
        trainer.fit(ClipSource(clips, transforms=[Scale(factor)]), epochs=epoch, batch_size=CLIPS)
        with tf.GradientTape() as tape:
            losses = tf.nn.softmax_cross_entropy_with_logits(np.eye(CLIPS), plain(x * factor))
            loss = tf.reduce_mean(losses)
        for weight, gradient in zip(plain.weights, tape.gradient(loss, plain.weights)):
            weight.assign_sub(0.1 * gradient)
    support.assert_same_weights(trainer.model.get_weights(), plain.get_weights(), 1e-6)


def test_mistakes_in_transforms_are_named(clips):
    class OnePlanForAll(FlipPolarity):
        def plan(self, random, size):
            return random.random()

    with pytest.raises(tfloop.InputError, match="Two transforms are named 'Offset'"):
        load(clips, [Offset(), Offset()])
    with pytest.raises(
        tfloop.InputError, match=r"OnePlanForAll\.plan must return .* a row for each"
    ):
        load(clips, [OnePlanForAll()])
