"""`prepare` from files to files. The shards are read with TensorFlow and the wave module."""

import csv
import io
import itertools
import os
import subprocess
import sys
import wave
import zlib
from collections import Counter, namedtuple
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tensorflow as tf

from tfloop import InputError, prepare_data
from tfloop.corpus import folders, inspection, shards
from tfloop.corpus.settings import PrepareSettings
from tfloop.experiment.preparation import run
from tfloop.settings import flagfile

Record = namedtuple("Record", "id labels samples rate")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(name, seconds=0.1, rate=8000, samples=None, **how):
    """Writes a recording, by default of noise that no other has, and returns its samples."""
    if samples is None:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        samples = random.integers(-9000, 9000, round(seconds * rate), dtype=np.int16)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, samples, rate, **how)
    return samples


def two_classes(each=2, **how):
    names = [f"{label}/{i}.wav" for label in ("2", "10") for i in range(each)]
    return {name: record(f"in/{name}", **how) for name in names}


def prepare(rows=None, **flags):
    if rows:
        Path("labels.csv").write_text("\n".join(rows))
    source = {"manifest": "labels.csv"} if rows else {"audio_dir": "in"}
    run(PrepareSettings(**{"output_dir": "out", **source, **flags}))


def load(split="*", folder="out"):
    found = []
    files = [str(file) for file in sorted(Path(folder).glob(f"{split}-*.tfrecord"))]
    for raw in tf.data.TFRecordDataset(files).as_numpy_iterator() if files else ():
        features = tf.train.Example.FromString(raw).features.feature
        assert {
            name: value.WhichOneof("kind") for name, value in features.items()
        } == dict.fromkeys(("audio", "label", "id", "group"), "bytes_list")
        (audio,), labels, (name,) = (features[k].bytes_list.value for k in ("audio", "label", "id"))
        with wave.open(io.BytesIO(audio)) as file:
            assert file.getparams()[:2] == (1, 2) and len(audio) == 44 + 2 * file.getnframes()
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
            labels = [label.decode() for label in labels]
            found.append(Record(name.decode(), labels, samples, file.getframerate()))
    return found


def config(folder="out"):
    return {given.name: given.value for given in flagfile.read(f"{folder}/data.cfg")}


def contents(folder="out"):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_class_folders_become_exact_shuffled_records(tmp_path, capsys):
    originals = two_classes(20)
    for clutter in ("2/._0.wav", "2/notes.txt", ".trash/a.wav", "__MACOSX/2/a.wav"):
        Path("in", clutter).parent.mkdir(parents=True, exist_ok=True)
        Path("in", clutter).write_text("not audio")
    prepare()
    assert sorted(each.id for each in load()) == sorted(originals)
    for each in load():
        assert each.labels == [each.id.split("/")[0]]
        np.testing.assert_array_equal(each.samples, originals[each.id])
    assert Counter(each.labels[0] for each in load("valid")) == {"2": 2, "10": 2}
    order = [each.labels for each in load("train")]
    assert sum(a != b for a, b in itertools.pairwise(order)) > 8
    assert ["10", "18", "2"] in [line.split() for line in capsys.readouterr().out.splitlines()]

    moved = Path("out").rename(tmp_path / "moved, again").resolve()
    assert (moved / "classes.txt").read_text() == "2\n10\n"
    assert config(moved) == {
        "train_files": f"{moved}/train-*.tfrecord",
        "valid_files": f"{moved}/valid-*.tfrecord",
        "class_names": f"{moved}/classes.txt",
        "task": "multiclass",
        "audio_key": "audio",
        "label_key": "label",
        "id_key": "id",
        "sample_rate": "8000",
    }


def test_verbose_0_prints_nothing_but_still_warns(capsys, caplog):
    two_classes()
    record("in/rare/0.wav")
    prepare_data(audio_dir="in", output_dir="quiet", verbose=0)
    assert capsys.readouterr().out == ""
    assert caplog.messages == ["Classes with no validation example: rare."]
    prepare_data(audio_dir="in", output_dir="out")
    assert "Prepared a multiclass task" in capsys.readouterr().out
    assert contents("quiet") == contents("out")


def test_split_folders_and_a_class_called_train():
    for top in ("Training", "val", "testing"):
        record(f"in/{top}/train/a.wav")
        record(f"in/{top}/dog/deep/b.FLAC")
    prepare()
    assert {each.id for each in load("valid")} == {"val/train/a.wav", "val/dog/deep/b.FLAC"}
    assert {each.id.split("/")[0] for each in load("test")} == {"testing"}
    prepare(audio_dir="in/val", output_dir="flat", valid_fraction=0)
    assert Path("flat/classes.txt").read_text() == "dog\ntrain\n"
    assert "valid_files" not in config("flat")


def test_output_depends_on_the_seed_but_not_on_row_order_or_workers():
    rows = [f"in/{name},{name[0]}" for name in two_classes(15)]
    prepare(["path,label", *rows], workers=1)
    prepare(["path,label", *rows[::-1]], workers=3, output_dir="same")
    prepare(["path,label", *rows], seed=1, output_dir="other")
    assert contents() == contents("same")
    assert {each.id for each in load("valid")} != {each.id for each in load("valid", "other")}


def test_shards_are_numbered_and_lose_nothing(tmp_path):
    names = two_classes(5)
    clips, _ = folders.read("in")
    found = inspection.survey(clips, 1, skip=False)
    shards.write(clips, found, tmp_path, rate=8000, seed=0, workers=2, shard_bytes=7000)
    assert sorted(file.name for file in tmp_path.glob("train*")) == [
        f"train-0000{i}-of-00003.tfrecord" for i in range(3)
    ]
    assert sorted(each.id for each in load(folder=tmp_path)) == sorted(names)


@pytest.mark.parametrize(
    "own, flag, rate", [(16000, None, 16000), (48000, None, 22050), (8000, 32000, 32000)]
)
def test_sample_rate(own, flag, rate):
    two_classes(rate=own)
    record("in/2/odd.wav", rate=11000)
    prepare(sample_rate=flag)
    assert {(each.rate, len(each.samples)) for each in load()} == {(rate, rate // 10)}


def test_audio_past_full_scale_is_scaled_and_not_clipped():
    two_classes()
    record("in/2/loud.wav", samples=np.array([-4.0, 2.0, 1.0]), subtype="FLOAT")
    prepare()
    assert [r.samples.tolist() for r in load() if "loud" in r.id] == [[-32768, 16384, 8192]]


@pytest.mark.parametrize("speakers, held_out", [(2, 1), (5, 1), (20, 2)])
def test_validation_takes_whole_groups(speakers, held_out):
    rows = [f"{s}/{c}{i}.wav,{c},s{s}" for s in range(speakers) for c in "ab" for i in range(2)]
    for row in rows:
        record(row.split(",")[0])
    prepare(["path,label,speaker", *rows])
    train, valid = ({r.id.split("/")[0] for r in load(split)} for split in ("train", "valid"))
    assert len(valid) == held_out and not train & valid


def test_copies_stay_on_one_side_and_a_lone_example_stays_in_training(caplog):
    for name, samples in two_classes(10).items():
        record(f"in/{name}.copy.wav", samples=samples)
    record("in/rare/0.wav")
    prepare(valid_fraction=0.3)
    assert list(Counter(each.samples.tobytes() for each in load("valid")).values()) == [2] * 6
    assert caplog.messages == ["Classes with no validation example: rare."]


def test_the_same_audio_in_two_splits_is_reported(caplog):
    record("b.flac", samples=record("a.wav"))
    record("c.wav")
    prepare(["path,label,split", "a.wav,x,train", "c.wav,y,train", "b.flac,x,test"])
    assert "a.wav (train) = b.flac (test)" in caplog.text


def test_segments_and_negatives_are_cut_at_the_right_samples():
    originals = {name: record(name, seconds=6.2) for name in ("a.wav", "b.flac")}
    rows = ["path,label,start,end", "a.wav,owl,1,3", "b.flac,owl,0:04.2,0:06.25"]
    prepare(rows, negatives=True, negative_seconds=2)
    assert config()["task"] == "binary"
    assert {each.id: each.labels for each in load()} == {
        **{"a.wav@1-3": ["owl"], "a.wav@0-1": [], "a.wav@3-5": [], "a.wav@5-6.2": []},
        **{"b.flac@4.2-6.2": ["owl"], "b.flac@0-2": [], "b.flac@2-4": []},
    }
    for each in load():
        name, times = each.id.split("@")
        start, end = (round(float(time) * 8000) for time in times.split("-"))
        np.testing.assert_array_equal(each.samples, originals[name][start:end])
    assert {each.id[0] for each in load("valid")} == {"b"}
    assert {each.id[0] for each in load("train")} == {"a"}
    prepare(rows, negatives=True, negative_label="quiet", overwrite=True)
    assert config()["task"] == "multiclass"


def test_overlapping_segments_of_an_mp3():
    sweep = 0.5 * np.sin(np.cumsum(np.linspace(0.02, 0.3, 8 * 16000)))
    record("a.mp3", samples=sweep, rate=16000)
    prepare(["path,label,start,end", "a.mp3,wind,1,5", "a.mp3,owl,3,4", "a.mp3,frog,4.9,7"])
    found = {each.id: each for each in load()}
    assert config()["task"] == "multilabel"
    assert found["a.mp3@3-4"].labels == found["a.mp3@1-5"].labels == ["owl", "wind"]
    assert found["a.mp3@4.9-7"].labels == ["frog"]
    np.testing.assert_allclose(found["a.mp3@3-4"].samples / 32768, sweep[48000:64000], atol=0.05)


def test_unreadable_recordings_are_listed_together_and_skipped_on_request(caplog):
    rows = ["path,label", *(f"in/{name},{name[0]}" for name in two_classes())]
    rows += ["gone.wav,1", "text.wav,2", "blank.wav,2"]
    Path("text.wav").write_text("not audio")
    record("blank.wav", seconds=0)
    with pytest.raises(InputError, match=r"(?s)3 of 7.*line 6.*gone.*text\.wav.*blank\.wav"):
        prepare(rows)
    assert not Path("out").exists()
    prepare(rows, skip_damaged=True)
    assert len(load()) == 4 and "Skipped 3 of 7" in caplog.text


def test_a_late_failure_leaves_the_output_as_it_was():
    two_classes()
    prepare()
    before = contents()
    record("in/2/nan.wav", samples=np.array([0.1, np.nan]), subtype="FLOAT")
    for folder in ("out", "new"):
        with pytest.raises(InputError, match=r"nan\.wav.*NaN"):
            prepare(output_dir=folder, overwrite=True)
    assert contents() == before and not Path("new").exists()


def test_only_earlier_output_is_replaced_and_only_on_request():
    two_classes()
    Path("out").mkdir()
    Path("out/classes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds classes\.txt"):
        prepare(overwrite=True)
    Path("out/classes.txt").rename("out/notes.txt")
    prepare()
    with pytest.raises(InputError, match="--overwrite"):
        prepare()
    prepare(overwrite=True, valid_fraction=0)
    kept = {"notes.txt", "data.cfg", "classes.txt", "train-00000-of-00001.tfrecord"}
    assert set(contents()) == {*kept, "tfloop.index"} and contents()["notes.txt"] == b"mine"


@pytest.mark.parametrize(
    "rows, flags, message",
    [
        (None, {"audio_dir": None}, "Give --audio_dir"),
        (None, {"audio_dir": "nowhere"}, "Cannot list nowhere"),
        (None, {"audio_dir": "in/2"}, "not in class folders"),
        (None, {"audio_dir": "."}, "Every clip has the class 'in'"),
        (None, {"negatives": True}, "start and end"),
        (None, {"group_column": "speaker"}, "needs --manifest"),
        (["path,label", "2/0.wav,x"], {}, "give it as --audio_dir"),
        (["path,label,split", "in/2/0.wav,x,test"], {}, "No clip is in the training split"),
        (["path,label,start,end", "in/2/0.wav,x,20,50"], {}, "(?s)start after.*line 2"),
    ],
)
def test_bad_input_is_refused_with_the_mend(rows, flags, message):
    two_classes()
    with pytest.raises(InputError, match=message):
        prepare(rows, **flags)


def test_a_clip_too_long_for_a_record_is_refused():
    two_classes()
    record("in/2/long.wav", seconds=3000, rate=100)
    with pytest.raises(InputError, match=r"(?s)256 MB.*2/long\.wav"):
        prepare(sample_rate=48000)


def test_the_command_reports_bad_input_without_loading_tensorflow():
    two_classes()
    Path("in/2/bad.wav").touch()
    command = [sys.executable, "-X", "importtime", "-m", "tfloop.prepare"]
    flags = ["--audio_dir=in", "--output_dir=out"]
    result = subprocess.run(command + flags, capture_output=True, text=True)
    assert result.returncode == 2 and "bad.wav: it is empty" in result.stderr
    assert " tensorflow\n" not in result.stderr and "Traceback" not in result.stderr


def test_fsdd_keeps_its_official_split():
    if "TFLOOP_DATA" not in os.environ:
        pytest.skip("set TFLOOP_DATA to a folder that holds fsdd/")
    path = Path(os.environ["TFLOOP_DATA"], "fsdd", "manifest.csv")
    prepare(manifest=str(path), audio_dir=None)
    rows = csv.DictReader(path.read_text().splitlines())
    official = {row["path"]: [row["label"]] for row in rows if row["split"] == "test"}
    assert {each.id: each.labels for each in load("test")} == official
    assert Counter(each.labels[0] for each in load("valid")) == dict.fromkeys("0123456789", 27)
