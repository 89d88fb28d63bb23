"""Flags that no other test gives as flags, each seen to take effect."""

import dataclasses
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import support
from scipy import special
from support import example, job, rows_of, write_records

import tfloop
from tfloop.storage import stored_files

NAMES = ["C++", "C", "owl, barn", "frog", "rain"]


@pytest.fixture
def train(tmp_path):
    """Trains a linear model, which starts at zero, on clips of four frames."""
    labels = [0, 0, 1, 2, 2, 3, 3, 3, 3, 4] * 2
    rows = [
        example(audio=np.tile(np.eye(5)[label], 4), label=label, take=f"t{i}")
        for i, label in enumerate(labels)
    ]
    path = write_records(tmp_path / "a.tfrecord", rows)
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    common = [f"--train_files={path}", f"--valid_files={path}", f"--model_dir={tmp_path}/run"]
    common += [f"--class_names={tmp_path}/names.txt", "--feature_shape=5", "--epochs=1"]
    common += [f"--model={support.TINY}:linear", "--batch_size=5", "--nojit_compile"]

    def run(*flags):
        job("train", *common, *flags)
        return rows_of(tmp_path / "run")

    return run


def stored(tmp_path, name):
    return json.loads((tmp_path / "run" / name).read_text())


def test_every_flag_is_given_in_some_test():
    flags = runpy.run_path(str(support.ROOT / "docs" / "write_flags.py"))
    names = {f.name for c in flags["COMMANDS"] for f in dataclasses.fields(flags["settings_of"](c))}
    text = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert not [name for name in names if not re.search(rf"\"--(no)?{name}[=\"]", text)]


def test_the_flags_that_choose_classes(train, tmp_path):
    flags = ["--merge_labels=code=C+++C,bird=owl, barn", "--top_labels=2", "--drop_unlabeled"]
    last = train(*flags, "--task=multilabel", "--label_format=index", "--num_classes=5")[-1]
    classes = stored(tmp_path, "data.json")["classes"]
    assert (classes["names"], classes["targets"]) == (["frog", "code"], [1, 1, -1, 0, -1])
    assert last["examples"] == 14


def test_an_early_epoch_cannot_stay_the_best(train, tmp_path):
    train("--epochs=4", "--monitor=loss:max", "--best_from_epoch=3")
    assert stored_files.read_archive(tmp_path / "run/best/weights.npz").header["epoch"] == 3


def test_the_flags_that_describe_records(train, tmp_path):
    train(
        "--feature_shape=5,4",
        "--feature_axes=bins_frames",
        "--frame_rate=2",
        "--window_seconds=1",
        "--id_key=take",
    )
    assert tfloop.load_model(tmp_path / "run").input_shape == (None, 2, 5)
    said = job("predict", f"--model_dir={tmp_path}/run", f"--files={tmp_path}/a.tfrecord")
    assert said.splitlines()[3].startswith("t2,")

    big = [example(audio=np.full(n, 1 << 20), tag=0, other=1) for n in (9, 9, 400_000)]
    flags = [
        f"--files={write_records(tmp_path / 'big', big)}",
        "--label_key=tag",
        "--sample_rate=100",
    ]
    said = job("describe", *flags, "--max_record_mb=1", "--pcm_bits=24")
    assert "2 clips" in said and "24-bit samples" in said and "over the limit of 1 MiB" in said
    raw = write_records(tmp_path / "raw", [example(audio=bytes(400), label=0)])
    assert "2 to 2 s" in job(
        "describe", f"--files={raw}", "--audio_format=int16", "--sample_rate=100"
    )


def test_the_flags_of_the_update_equal_a_step_in_numpy(train, tmp_path):
    flags = ["--optimizer=sgd", "--momentum=0", "--schedule=constant", "--learning_rate=2"]
    train(
        *flags,
        "--batch_size=20",
        "--epochs=2",
        "--clip_norm=0.3",
        "--weight_decay=0.1",
        "--label_smoothing=0.2",
    )
    labels = np.eye(5)[[0, 0, 1, 2, 2, 3, 3, 3, 3, 4]]
    x, weights = np.c_[np.tile(labels, 4), np.ones(10)], np.zeros((21, 5))
    kept = np.r_[np.full(20, 0.8), 1][:, None]  # The bias does not decay.
    for _ in range(2):
        gradient = x.T @ (special.softmax(x @ weights, 1) - (0.8 * labels + 0.04)) / 10
        weights = weights * kept - 2 * gradient * min(1, 0.3 / np.linalg.norm(gradient))
    ours = np.vstack(tfloop.load_model(tmp_path / "run", "last").get_weights())
    np.testing.assert_allclose(ours, weights, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        (["--warmup_steps=2", "--epochs=4"], [1 / 3, 2 / 3, 1, 0.5]),
        (["--schedule=step", "--decay_epochs=2", "--decay_factor=0.5", "--epochs=3"], [1, 1, 0.5]),
    ],
)
def test_the_flags_of_the_schedule(flags, rates, train):
    rows = train(*flags, "--batch_size=20", "--learning_rate=0.1")
    assert [row["learning_rate"] * 10 for row in rows] == pytest.approx(rates, abs=1e-5)


def test_the_flags_of_validation_and_checkpoints(train, tmp_path, caplog):
    flags = ["--monitor=val_loss:max", "--patience=2", "--valid_interval=1", "--auc_capacity=7"]
    rows = train(*flags, "--checkpoint_minutes=1e-9", "--keep_checkpoints=2", "--profile_steps=1,2")
    assert [(row["event"], row["step"]) for row in rows] == [("valid", n) for n in (1, 2, 3)]
    assert sorted(p.stem[-1] for p in (tmp_path / "run" / "checkpoints").iterdir()) == ["2", "3"]
    assert "more than the 7 that are kept" in caplog.text
    assert list(tmp_path.glob("run/tensorboard/plugins/profile/*/*.xplane.pb"))


def test_the_flags_of_the_built_in_models(train, tmp_path, precision):
    last = train(
        "--model=small", "--nospec_augment", "--precision=float16", "--balance", "--valid_files="
    )[-1]
    config = json.dumps(stored(tmp_path, "model.json"))
    assert "mixed_float16" in config and "SpecAugment" not in config and "loss_scale" in last


def test_the_flags_of_a_manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = ["wav,kind,part,site,from,to"]
    for i in range(3):
        Path("audio").mkdir(exist_ok=True)
        soundfile.write(f"audio/{i}.wav", np.random.default_rng(i).normal(size=3000) / 9, 1000)
        rows.append(f"{i}.wav,a/b,{i},s{i},0,1")
    Path("table.csv").write_text("\n".join(rows))
    flags = ["--manifest=table.csv", "--audio_dir=audio", "--output_dir=out", "--workers=1"]
    flags += ["--path_column=wav", "--label_column=kind", "--label_separator=/", "--overwrite"]
    flags += ["--split_column=part", "--valid_values=1", "--test_values=2", "--group_column=site"]
    flags += ["--start_column=from", "--end_column=to", "--negatives", "--negative_seconds=2"]
    said = support.python("-m", "tfloop.prepare", *flags, "--negative_label=quiet").stdout
    assert "group from 'site'" in said
    for i, split in enumerate(("train", "valid", "test")):
        (path,) = Path("out").glob(f"{split}-*.tfrecord")
        records = support.tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        features = [support.tf.train.Example.FromString(r).features.feature for r in records]
        found = {
            f["id"].bytes_list.value[0].decode(): b"+".join(f["label"].bytes_list.value)
            for f in features
        }
        assert found == {f"{i}.wav@0-1": b"a+b", f"{i}.wav@1-3": b"quiet"}


def test_verbose_0_prints_nothing_and_is_not_stored(tmp_path, capsys):
    records = support.tone_records(tmp_path / "a.tfrecord", 12)
    flags = {"train_files": records, "model": f"{support.TINY}:build", "epochs": 1}
    run = tfloop.Run.train(model_dir=tmp_path / "quiet", verbose=0, **flags)
    assert capsys.readouterr().out == "" and len(run.history) == 1
    tfloop.Run.train(model_dir=tmp_path / "quiet", epochs=1)
    assert "is done" in capsys.readouterr().out
    assert support.job("train", f"--model_dir={tmp_path}/quiet", "--noverbose") == ""
