"""`prepare --soft_labels`, and training on its shards beside ordinary ones."""

import csv
from pathlib import Path

import numpy as np
import pytest
import support
from support import job, tone, wav_bytes

from tfloop import InputError, Run, prepare_data
from tfloop.corpus.manifests import manifest
from tfloop.corpus.settings import ManifestSettings
from tfloop.data import TFRecords

QUIET = {"jit_compile": False, "tensorboard": False, "verbose": 0}
CLEAN = "id,cat,dog\nnew/0.wav,0.25,0.75\nnew/1.wav,0.9,0.1\n"


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for label, folder in enumerate(["sounds/cat", "sounds/=dog", "new"]):
        Path(folder).mkdir(parents=True)
        for number in range(6):
            samples = tone(label, 2000 if folder == "new" else 1000, random)
            Path(folder, f"{number}.wav").write_bytes(wav_bytes(samples))


def read(text, **flags):
    Path("scores.csv").write_text(text)
    clips, _ = manifest.read("scores.csv", ManifestSettings(soft_labels=True, **flags))
    return {clip.id: dict(zip(clip.tag_columns, clip.probabilities)) for clip in clips}


def prepared(text, folder="soft"):
    Path("scores.csv").write_text(text)
    return prepare_data(manifest="scores.csv", soft_labels=True, output_dir=folder, verbose=0)


def labels_by_id(records):
    return {
        name: dict(zip(records.class_names, row)) for name, row in zip(records.ids, records.labels)
    }


def test_the_tables_of_predict_come_back_and_train_beside_true_labels(caplog):
    config = prepare_data(audio_dir="sounds", output_dir="data", valid_fraction=0, verbose=0)
    model = f"{support.TINY}:linear"
    run = Run.train(flagfile=config, model_dir="first", model=model, epochs=1, **QUIET)
    for folder, flags in [("windows", {"per_window": True}), ("soft", {})]:
        predicted = run.predict("new", output="scores.csv", **flags)
        printed = job("prepare", "--manifest=scores.csv", "--soft_labels", f"--output_dir={folder}")
        assert "Prepared a model-labelled multiclass task" in printed
        records = TFRecords(f"{folder}/train-*")
        assert records.class_names == run.class_names == ["=dog", "cat"]
        order = np.argsort(records.ids)
        np.testing.assert_allclose(records.labels[order], predicted.scores, atol=1e-6)
    assert {"new/0.wav@0-0.25", "new/5.wav@0.25-0.5"} < set(TFRecords("windows/train-*").ids)
    assert "6 of them model-labelled" in job("describe", "--files=soft/train-*")

    flags = ["--flagfile=data/data.cfg", "--train_files=data/train-*,soft/train-*", "--epochs=1"]
    flags += [f"--model={model}", "--nojit_compile", "--notensorboard"]
    printed = job("train", *flags, "--model_dir=mixed", "--valid_fraction=0.5")
    assert "12 clips in 2 files, 6 of them model-labelled" in printed
    assert Run("mixed").history[-1]["val_examples"] == 6
    job("train", *flags, "--model_dir=cv", "--folds=2")
    with open("cv/out_of_fold.csv") as file:
        assert sorted(row["id"][-5:] for row in csv.DictReader(file)) == sorted(
            f"{number % 6}.wav" for number in range(12)
        )
    assert (
        "6 of the training clips were model-labelled" in Path("cv/fold-1/report.html").read_text()
    )

    assert run.evaluate("soft/train-*", resamples=0)["accuracy"] == 1
    assert "6 of the 6 clips are model-labelled" in caplog.text


@pytest.mark.parametrize("files", ["data/train-*,soft/train-*", "soft/train-*,data/train-*"])
def test_classes_are_matched_by_name_in_either_order_of_the_sets(files):
    prepare_data(audio_dir="sounds", output_dir="data", valid_fraction=0, verbose=0)
    prepared("path,owl,cat,=dog\nnew/0.wav,0.125,0.25,0.625\n")
    labels = labels_by_id(TFRecords(files))
    assert labels["new/0.wav"] == {"=dog": 0.625, "cat": 0.25, "owl": 0.125}
    assert labels["cat/0.wav"] == {"=dog": 0, "cat": 1, "owl": 0}
    train, valid = TFRecords(files).split(0.5)
    assert len(valid) == 6
    assert "new/0.wav" in train.ids


def test_probabilities_follow_merged_and_dropped_classes():
    prepared("id,a,b,c,d\nnew/0.wav,0.2,0.3,0.3,0.2\nnew/1.wav,0.1,0.1,0.1,0.7\n")
    merged = labels_by_id(TFRecords("soft/train-*", merge_labels="ab=a+b"))
    assert merged["new/0.wav"] == pytest.approx({"ab": 0.5, "c": 0.3, "d": 0.2})
    kept = labels_by_id(TFRecords("soft/train-*", keep_labels=["b", "c"]))
    assert kept == {"new/0.wav": pytest.approx({"b": 0.5, "c": 0.5})}


@pytest.mark.parametrize(
    ("text", "task", "expected"),
    [
        ("id,a,b,c\nnew/0.wav,.33,.33,.33\n", "multiclass", [1 / 3] * 3),
        ("id,a,b\nnew/0.wav,0.9,0.8\n", "multilabel", [0.9, 0.8]),
        ("id,a,b\nnew/0.wav,0.1,0.2\n", "multilabel", [0.1, 0.2]),
        ("id,a\nnew/0.wav,0.7\n", "binary", [0.7]),
    ],
)
def test_the_task_follows_from_the_sums_of_the_rows(text, task, expected):
    assert f"--task={task}" in prepared(text).read_text()
    np.testing.assert_allclose(TFRecords("soft/train-*", task=task).labels, [expected], atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "id;cat;dog\nnew/0.wav;0,25;0,75\nnew/1.wav;0,9;0,1\n",
        "Scores of May\n\nID\tcat\tdog\n\nnew/0.wav\t25%\t75%\nnew/1.wav\t9e-1\t1E-1\n",
        "```csv\nid,cat,dog\nnew/0.wav,0.25,0.75\nnew/1.wav,0.9,0.1\n```\n",
        ",id,cat,dog\n0,new/0.wav,0.25,0.75\n1,new/1.wav,0.9,0.1\n",
        "id,fold,truth,cat,dog\nnew/0.wav,1,dog,0.25,0.75\nnew/1.wav,1,cat,0.9,0.1\n",
        "dog,note,filename,cat,duration\n0.75,ok,new/0.wav,0.25,0.5\n0.1,,new/1.wav,0.9,0.5\n",
        "id,cat,dog\nnew/0.wav,0.5,0.5\nnew/1.wav,0.9,0.1\nnew/0.wav,0,1\n",
    ],
)
def test_a_table_as_users_save_it_gives_the_same(text):
    assert read(text) == read(CLEAN)
    assert read(CLEAN)["new/0.wav"] == {"cat": 0.25, "dog": 0.75}


def test_segments_and_words_that_name_columns_are_told_apart():
    words = read("id,start,end,group\nnew/0.wav,0.25,0.5,0.25\nnew/1.wav,0.5,0.25,0.25\n")
    assert words["new/1.wav"] == {"start": 0.5, "end": 0.25, "group": 0.25}
    segments = read("id,start,stop\nnew/0.wav@0.1-0.3,0.25,0.75\nnew/1.wav,0.5,0.5\n")
    assert segments == {
        "new/0.wav@0.1-0.3": {"start": 0.25, "stop": 0.75},
        "new/1.wav": {"start": 0.5, "stop": 0.5},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "new/2.wav,nan,nan\n", "line 4: 'nan' in the column 'cat' is no probability"),
        (CLEAN + "new/2.wav,0,1.5\n", "line 4: '1.5' in the column 'dog' is no probability"),
        ("id,rank,label,probability\nnew/0.wav,1,dog,0.7\n", "without --top_k"),
        ("path,label\nnew/0.wav,dog\n", "has no column of probabilities"),
        ("path,label,score\nnew/0.wav,dog,0.7\n", "has a column of labels beside 'score'"),
        ("id,start,end,a\nnew/0.wav@0-0.4,0,0.2,0.5\n", "has windows of segments"),
    ],
)
def test_a_table_that_does_not_fit_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("flags", [{"valid_fraction": 0.5}, {"folds": 2}])
def test_model_labelled_clips_are_never_held_out(flags):
    config = prepared(CLEAN)
    assert not list(Path("soft").glob("valid-*"))
    with pytest.raises(InputError, match="All training clips are model-labelled"):
        Run.train(flagfile=config, model_dir="run", **flags, **QUIET)


def test_shards_that_have_lost_their_flagfile_say_so(caplog):
    prepared(CLEAN).unlink()
    assert labels_by_id(TFRecords("soft/train-*"))["new/0.wav"] == {"cat": 0, "dog": 1}
    assert "is model-labelled, but its probabilities are not used" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Total,1.15,0.85\n", "line 4: '1.15' in the column 'cat' is no probability"),
        (CLEAN.replace("\n", "\nname,-,-\n", 1), "line 2: '-' in the column 'cat'"),
    ],
)
def test_a_row_that_is_no_clip_is_named_by_its_line(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
