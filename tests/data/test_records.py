"""Other people's TFRecords: schemas, labels, compression, damage and order."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import support
import tensorflow as tf
from support import RATE, example, loader, wav_bytes, write_records

import tfloop
from tfloop import InputError
from tfloop.data import TFRecords, paths
from tfloop.data.sampler import Placement
from tfloop.settings import flagfile

SAMPLES = np.round(np.sin(np.arange(800) / 5) * 20000) / 32768
PCM = (SAMPLES * 32768).astype("<i2")
GRID = np.arange(4 * 30, dtype="float32").reshape(30, 4)


def stored(tmp_path, records, name="a.tfrecord", **settings):
    return TFRecords(write_records(tmp_path / name, records), **settings)


@pytest.mark.parametrize(
    ("features", "settings", "expected"),
    [
        ({"audio": SAMPLES}, {"sample_rate": RATE}, SAMPLES),
        ({"waveform": PCM, "sr": RATE}, {}, SAMPLES),
        ({"audio": PCM.astype(int) * 256}, {"sample_rate": RATE, "pcm_bits": 24}, SAMPLES),
        ({"audio": PCM.tobytes()}, {"sample_rate": RATE, "audio_format": "int16"}, SAMPLES),
        (
            {"audio": SAMPLES.astype("<f4").tobytes()},
            {"sample_rate": RATE, "audio_format": "float32"},
            SAMPLES,
        ),
        (
            {"audio": tf.io.serialize_tensor(SAMPLES.astype("f")).numpy()},
            {"sample_rate": RATE},
            SAMPLES,
        ),
        ({"clip": wav_bytes(PCM / 32767), "note": "x"}, {}, SAMPLES),
        ({"audio": GRID.T, "tid": 7}, {"feature_shape": (4, -1)}, GRID),
        ({"mel": GRID}, {"feature_shape": (30, 4), "feature_axes": "frames_bins"}, GRID),
        ({"frames": {"vectors": list(GRID)}}, {}, GRID),
        ({"frames": {"audio_embedding": [bytes(row) for row in GRID.astype("u1")]}}, {}, GRID),
    ],
)
def test_audio_in_every_form(features, settings, expected, tmp_path):
    source = stored(tmp_path, [example(**features, label=i) for i in range(3)], **settings)
    batch = loader(source).load(0)
    assert source.input_shape == expected.shape
    np.testing.assert_allclose(batch.x, [expected] * 3, atol=1e-7)
    assert batch.y.tolist() == [0, 1, 2]


def test_encoded_audio_is_resampled(tmp_path):
    def sine(rate):
        return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 2) / rate)

    source = stored(
        tmp_path,
        [example(audio=wav_bytes(sine(r), r), label=1) for r in (8000, 11026)],
        sample_rate=RATE,
    )
    np.testing.assert_allclose(
        loader(source).load(0).x[:, 100:-100], [sine(RATE)[100:-100]] * 2, atol=2e-3
    )


def labelled(tmp_path, labels, name="a.tfrecord", /, **settings):
    return stored(
        tmp_path, [example(audio=SAMPLES, tags=label) for label in labels], name, **settings
    )


ANIMALS = [["dog", "cat"], ["cow"], ["dog"], ["owl", "dog"], ["cat"], []]


@pytest.mark.parametrize(
    ("labels", "settings", "task", "names", "expected"),
    [
        ([0, 1, 1], {}, "binary", ["1"], [[0], [1], [1]]),
        ([0, 1, 1], {"num_classes": 2}, "multiclass", ["0", "1"], [0, 1, 1]),
        ([[0, 2], [], [1]], {}, "multilabel", ["0", "1", "2"], [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ([[0], [], [0]], {"num_classes": 1}, "binary", ["0"], [[1], [0], [1]]),
        ([0, 2, 1], {"keep_labels": [2], "task": "binary"}, "binary", ["2"], [[0], [1], [0]]),
        ([[0, 2], [1, 2]], {}, "multilabel", ["0", "1", "2"], [[1, 0, 1], [0, 1, 1]]),
        (
            [[1, 0, 1], [0, 0, 1]],
            {"class_names": ["a", "b", "c"]},
            "multilabel",
            ["a", "b", "c"],
            [[1, 0, 1], [0, 0, 1]],
        ),
        ([[0.5, 0.75], [0.0, 0.25]], {}, "multilabel", ["0", "1"], [[0.5, 0.75], [0, 0.25]]),
        ([[0.25, 0.75], [1.0, 0.0]], {}, "multiclass", ["0", "1"], [[0.25, 0.75], [1, 0]]),
        (["c10", "c2", "c10"], {}, "multiclass", ["c2", "c10"], [1, 0, 1]),
        (["no", "yes"], {"task": "binary"}, "binary", ["yes"], [[0], [1]]),
        (
            ANIMALS,
            {"top_labels": 2},
            "multilabel",
            ["dog", "cat"],
            [[1, 1], [0, 0], [1, 0], [1, 0], [0, 1], [0, 0]],
        ),
        (
            ANIMALS,
            {"keep_labels": ["owl", "cow"], "drop_unlabeled": True},
            "multiclass",
            ["owl", "cow"],
            [1, 0],
        ),
        (
            ANIMALS,
            {"merge_labels": ["pet=dog+cat"], "keep_labels": ["pet"], "drop_unlabeled": False},
            "binary",
            ["pet"],
            [[1], [0], [1], [1], [1], [0]],
        ),
        ([0, 1, 2, 3], {"keep_labels": [3, 1]}, "multiclass", ["3", "1"], [1, 0]),
    ],
)
def test_labels_in_every_form(labels, settings, task, names, expected, tmp_path):
    source = labelled(tmp_path, labels, **settings)
    opened = loader(source)
    assert (opened.spec.classes.task, source.class_names) == (task, names)
    assert opened.load(0).y.tolist() == expected


def test_validation_data_gets_the_training_datas_classes(tmp_path):
    train = labelled(tmp_path, ["a", "b", "c"])
    loader(train, "train")
    assert loader(labelled(tmp_path, ["c", "b"], "v.tfrecord"), like=train).load(0).y.tolist() == [
        2,
        1,
    ]
    with pytest.raises(InputError, match=r"w\.tfrecord, record 1 .*'d' is not among"):
        loader(labelled(tmp_path, ["c", "d"], "w.tfrecord"), like=train)


def test_class_names_from_a_table(tmp_path):
    (tmp_path / "names.csv").write_text(
        'index,mid,display_name\n1,/m/b,"Bell, large"\n0,/m/a,Air\n2,/m/c,Car\n'
    )
    assert labelled(tmp_path, [0, 2], class_names=tmp_path / "names.csv").class_names == [
        "Air",
        "Bell, large",
        "Car",
    ]


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([{"audio": PCM.tobytes(), "label": 1}], {}, "--audio_format"),
        (
            [{"audio": SAMPLES, "label": 1}, {"audio": SAMPLES[:99], "label": 0}],
            {},
            "--sample_rate",
        ),
        ([{"left": SAMPLES, "right": SAMPLES, "label": 1}], {}, "--audio_key, one of: left, right"),
        ([{"audio": SAMPLES, "genre": 1, "year": 1999}], {}, "--label_key"),
        ([{"audio": SAMPLES, "label": 1}], {"label_key": "lable"}, "Did you mean 'label'"),
        (
            [{"audio": SAMPLES, "label": 1}, {"audio": SAMPLES}],
            {},
            r"record 1 \(offset \d+\): there is no feature 'label'",
        ),
        (
            [{"audio": SAMPLES, "label": 1}, {"audio": SAMPLES, "label": 3}],
            {"num_classes": 3},
            "record 1 .* 3 is out of range",
        ),
        ([{"audio": SAMPLES, "label": -1}], {}, "-1 is out of range"),
        ([{"audio": SAMPLES, "label": [1, 2]}], {"task": "multiclass"}, "has 2 labels"),
        ([{"audio": PCM.astype(int) * 9, "label": 1}], {"sample_rate": RATE}, "--pcm_bits"),
        ([{"audio": SAMPLES, "label": 1}], {"feature_shape": (96, -1)}, "do not divide into 96"),
        ([{"audio": GRID, "label": 1}], {"feature_shape": (30, 4)}, "--feature_axes"),
    ],
)
def test_where_a_guess_could_be_wrong_it_asks(records, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        loader(stored(tmp_path, [example(**record) for record in records], **settings))


def numbered(count, classes=5):
    """Sorted by class; a clip's samples are its number."""
    return [
        example(audio=np.full(80, float(i)), label=i * classes // count, id=str(i))
        for i in range(count)
    ]


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_compression_is_detected_and_a_cut_stream_noticed(compression, tmp_path):
    path = Path(write_records(tmp_path / "a", numbered(50), compression))
    assert loader(TFRecords(path)).load(0).x[:, 0].tolist() == list(range(50))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match="stream is cut short"):
        loader(TFRecords(path))


@pytest.mark.parametrize(
    ("harm", "message", "left"),
    [
        (lambda data, at: data[: at + 5], "cut short", [0, 1, 2]),
        (lambda data, at: data[: at + 40], "cut short", [0, 1, 2]),
        (
            lambda data, at: data[: at + 40] + b"!" + data[at + 41 :],
            "fails its checksum",
            [0, 1, 2, 4],
        ),
        (lambda data, at: data[: at + 6] + b"!" + data[at + 7 :], "header is corrupt", [0, 1, 2]),
    ],
)
def test_damage_is_named_with_its_offset_and_skipped_on_request(
    harm, message, left, tmp_path, caplog
):
    records = numbered(5)
    path, offset = (
        Path(write_records(tmp_path / "a", records)),
        sum(len(r) + 16 for r in records[:3]),
    )
    path.write_bytes(harm(path.read_bytes(), offset))
    with pytest.raises(InputError, match=f"a, offset {offset}: .*{message}.*--skip_damaged"):
        loader(TFRecords(path))
    assert loader(TFRecords(path, skip_damaged=True)).load(0).x[:, 0].tolist() == left
    assert "Skipped 1 damaged" in caplog.text


def test_empty_foreign_and_oversized_files_are_refused(tmp_path):
    huge = Path(write_records(tmp_path / "huge", [bytes(3 << 20)])).read_bytes()
    contents = {
        "is empty": b"",
        "tfloop.prepare": wav_bytes(SAMPLES),
        "3 MiB is over the limit": gzip.compress(huge),
    }
    for message, content in contents.items():
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(InputError, match=message):
            loader(TFRecords(tmp_path / "a", max_record_mb=1))


def test_the_index_is_cached_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLOOP_CACHE_DIR", str(tmp_path / "cache"))
    path = write_records(tmp_path / "data" / "a", numbered(5))
    loader(TFRecords(path))
    (cached,) = (tmp_path / "cache").glob("*.npz")
    written = cached.stat().st_mtime_ns
    loader(TFRecords(path))
    assert cached.stat().st_mtime_ns == written and os.listdir(tmp_path / "data") == ["a"]
    write_records(path, numbered(7))
    assert len(loader(TFRecords(path)).load(0).x) == 7


def test_folders_and_globs_are_sorted_and_skip_what_is_no_record(tmp_path):
    folder = tmp_path / "set [1]"
    for name in (
        "b.tfrecord",
        "a.tfrecord",
        "deep/c.tfrecord",
        "._a.tfrecord",
        "README",
        "info.json",
    ):
        write_records(folder / name, [])
    expected = [str(folder / name) for name in ("a.tfrecord", "b.tfrecord", "deep/c.tfrecord")]
    assert paths.expand(folder) == paths.expand(f"{folder}/**/*.tfrecord") == expected
    with pytest.raises(InputError, match="matches no file"):
        paths.expand([expected[0], f"{folder}/*.gz"])


def test_sorted_records_are_shuffled_well_and_anew_each_epoch(tmp_path):
    opened = loader(stored(tmp_path, numbered(500)), "train", 50, seed=0)
    first, second = ([opened.load(10 * lap + i) for i in range(10)] for lap in (0, 1))
    assert all(len(set(batch.y)) == 5 for batch in first)
    seen = [np.concatenate([batch.x[:, 0] for batch in lap]).tolist() for lap in (first, second)]
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(500)) and seen[0] != seen[1]


def test_augmented_global_batches_are_the_same_on_any_workers(tmp_path):
    source = TFRecords(
        support.tone_records(tmp_path / "a", 11), window_seconds=0.25, mixup=0.4, gain_db=6
    )
    for number in (0, 1, 2):  # The second has one example.
        whole = loader(source, "train", 10, seed=3).load(number)
        parts = [
            loader(source, "train", 10, 3, Placement(6, first, 2)).load(number)
            for first in (0, 2, 4)
        ]
        for name in ("x", "y", "draws"):
            np.testing.assert_array_equal(
                np.concatenate([getattr(p, name) for p in parts]), getattr(whole, name)
            )


def test_mixup_mixes_labels_as_it_does_samples_and_gain_keeps_its_bounds(tmp_path):
    records = [example(audio=np.full(800, float(i + 1)), label=i) for i in range(40)]
    mixed = loader(stored(tmp_path, records, mixup=1.0), "train", seed=0).load(0)
    np.testing.assert_allclose(mixed.x[:, 0], mixed.y @ np.arange(1, 41), rtol=1e-5)
    assert 0.5 <= mixed.y.max(1).min() < 0.6
    louder = loader(stored(tmp_path, records, gain_db=6), "train", seed=0).load(0)
    assert 5 < np.abs(20 * np.log10(louder.x[:, 0] / (louder.y + 1))).max() <= 6


def test_balanced_sampling_draws_each_class_equally_often(tmp_path):
    batch = loader(
        labelled(tmp_path, [0] * 80 + [1] * 8 + [2] * 2, balance=True), "train", seed=0
    ).load(0)
    assert np.bincount(batch.y).tolist() == [30, 30, 30]


def test_a_split_is_repeatable_disjoint_and_stratified(tmp_path):
    path = write_records(tmp_path / "a", numbered(100))
    (train, valid), (_, again) = (
        [loader(p).load(0) for p in TFRecords(path).split(0.2)] for _ in range(2)
    )
    assert sorted([*train.x[:, 0], *valid.x[:, 0]]) == list(range(100))
    assert np.bincount(valid.y).tolist() == [4] * 5 and (valid.x == again.x).all()


def test_a_users_own_parse_function(tmp_path):
    x, y = support.tagged(9)

    def parse(record):
        spec = {
            "x": tf.io.FixedLenFeature([6], tf.float32),
            "y": tf.io.FixedLenFeature([3], tf.float32),
        }
        parsed = tf.io.parse_single_example(record, spec)
        return parsed["x"], parsed["y"]

    source = stored(tmp_path, [example(x=a, y=b) for a, b in zip(x, y)], parse=parse)
    trainer = support.trainer(lambda: support.dense(3), tfloop.MultiLabel(3), 2)
    assert trainer.fit(source, batch_size=4)[0]["examples"] == 9
    np.testing.assert_allclose(trainer.predict(source, batch_size=4), trainer.model(x), atol=1e-6)
    with pytest.raises(InputError, match=r"input pipeline failed.*\by\b"):
        trainer.evaluate(stored(tmp_path, [example(x=x[0])], "b", parse=parse), batch_size=4)


def test_linked_folders_and_names_with_commas_are_found(tmp_path):
    for name in ("data/a, b.tfrecord", "elsewhere/c.tfrecord"):
        support.tone_records(tmp_path / name, 1)
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "up").symlink_to(tmp_path / "data")
    expected = [f"{tmp_path}/data/a, b.tfrecord", f"{tmp_path}/data/linked/c.tfrecord"]
    assert paths.expand(tmp_path / "data") == expected
    assert paths.expand(flagfile.split_list(",".join(expected))) == expected


def test_floats_at_the_scale_of_integers_are_warned_of(tmp_path, caplog):
    records = [example(audio=np.full(900, peak), label=i) for i, peak in enumerate((1.5, 9000.0))]
    assert TFRecords(write_records(tmp_path / "a", records), sample_rate=4000).input_shape
    assert "1 record(s) hold samples far beyond -1 to 1" in caplog.text
