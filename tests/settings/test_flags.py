"""Flags and flagfiles as people type them."""

import dataclasses
import os
import signal
import subprocess
import sys

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from tfloop import InputError
from tfloop.experiment.settings import TrainSettings
from tfloop.settings import flagfile
from tfloop.settings.parser import parse

CLEAN = "--train_files=a b/*.tfrecord,c\n--model_dir=runs/é#1\n--epochs=3\n--balance\n"
EXPECTED = TrainSettings(
    train_files=("a b/*.tfrecord", "c"), model_dir="runs/é#1", epochs=3, balance=True
)


def read(tmp_path, content, *more):
    path = tmp_path / "run.cfg"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse(TrainSettings, [f"--flagfile={path}", *more])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        "  # a comment\n\n" + CLEAN.replace("\n", "  # it's why, or --not\n\t"),
        CLEAN.replace("=", " "),
        CLEAN.replace("=", " = "),
        CLEAN.replace("\n", " \\\n"),
        CLEAN.replace("--", "\u2013"),
        CLEAN.replace("model_dir", "model-dir")
        .replace(",", ", ")
        .replace("balance", "balance=True"),
        CLEAN.replace("=a b/*.tfrecord,c", '="a b/*.tfrecord,c"').replace(
            "runs/é#1", "'runs/é#1' # x"
        ),
        CLEAN.replace("=a b/*.tfrecord,c", "='a b/*.tfrecord,c'"),
        CLEAN.replace("=a b/*.tfrecord,c", "=\u201ca b/*.tfrecord\u201d, 'c'"),
        "--epochs=9\n--nobalance\n" + CLEAN,
    ],
)
def test_a_flagfile_as_people_type_it(content, tmp_path):
    assert read(tmp_path, content) == EXPECTED


def test_variables_homes_and_nested_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("DATA", "/data")
    folder = tmp_path / "a, b"
    folder.mkdir()
    (folder / "inner.cfg").write_text("--valid_files=$FLAGFILE_DIR/valid-*\n--epochs=2")
    content = (
        "--flagfile=$FLAGFILE_DIR/inner.cfg\n--train_files=~/x,${DATA}/y,'$z'\n--model_dir=~/$$r"
    )
    settings = read(folder, content, "--epochs", "5")
    assert settings.train_files == ("/home/me/x", "/data/y", "$z")
    assert (settings.valid_files, settings.model_dir, settings.epochs) == (
        (f"{folder}/valid-*",),
        "/home/me/$r",
        5,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epochs=3", "not a flag"),
        ("--epochs", "needs a value"),
        ("--epochs=3 --seed=1", "two flags"),
        ('--model="small', "never closed"),
        ('--train_files=a, "b', "never closed"),
        ("--model=$NO_SUCH_VARIABLE", r"\$NO_SUCH_VARIABLE is not set"),
        ("--bach_size=3", "Did you mean --batch_size"),
        ("--learning_rate=0,001", "a number"),
        ("--learning_rate=nan", "finite"),
        ("--batch_size=0", "at least 1"),
        ("--task=multilable", "Did you mean 'multilabel'"),
        ("--flagfile=$FLAGFILE_DIR/run.cfg", "includes itself"),
    ],
)
def test_what_is_ambiguous_names_the_file_and_the_line(line, message, tmp_path):
    with pytest.raises(InputError, match=rf"run\.cfg, line 5: .*{message}"):
        read(tmp_path, f"{CLEAN}{line}\n--seed=1\n")


TEXT = st.text(st.sampled_from("ab #$'\"=,-\\é*"), min_size=1, max_size=8)


@given(files=st.lists(TEXT, min_size=1, max_size=3), folder=TEXT)
def test_written_flags_read_back_unchanged(files, folder, tmp_path):
    settings = TrainSettings(
        train_files=tuple(files), model_dir=folder, learning_rate=1e-5, feature_shape=(96, -1)
    )
    assert read(tmp_path, flagfile.render(dataclasses.asdict(settings))) == settings


ODD_TEXT = st.text(
    st.sampled_from("a,'$\\n é\n\r\t\x1a\x85\u00a0\u200b\u2028\ufeff\udce9\u4e2d\U0001f426"),
    min_size=1,
    max_size=6,
)


@given(files=st.lists(ODD_TEXT, min_size=1, max_size=2), folder=ODD_TEXT, key=ODD_TEXT)
def test_characters_that_cannot_be_printed_read_back(files, folder, key, tmp_path):
    values = {"train_files": tuple(files), "model_dir": folder, "label_key": key}
    assert read(tmp_path, flagfile.render(values)) == TrainSettings(**values)


def test_an_impossible_path_or_escape_is_refused(tmp_path):
    for name in ("a\0b", "a\ud800"):
        with pytest.raises(InputError, match="no file can have the name"):
            read(tmp_path, CLEAN, f"--model_dir={name}")
    with pytest.raises(InputError, match=r"line 5: .*bad escape"):
        read(tmp_path, CLEAN + r"--model_dir=$'C:\users'")


@pytest.mark.parametrize(
    "command", ["train", "prepare", "describe", "evaluate", "predict", "export"]
)
def test_help_and_flag_errors_do_not_load_tensorflow(command):
    shown = support.python("-X", "importtime", "-m", f"tfloop.{command}", "--help")
    assert f"python -m tfloop.{command}" in shown.stdout and "--flagfile" in shown.stdout
    assert " tensorflow" not in shown.stderr
    refused = support.python("-m", f"tfloop.{command}", "stray", status=2)
    assert (
        refused.stderr.startswith("Error: Stray argument 'stray'")
        and refused.stderr.count("\n") == 1
    )


def test_importing_tfloop_defines_no_flag():
    support.python(
        "-c", "from absl import flags; import tfloop, tfloop.train; assert not list(flags.FLAGS)"
    )


@pytest.mark.parametrize(
    ("name", "value"), [("TF_USE_LEGACY_KERAS", "1"), ("KERAS_BACKEND", "jax")]
)
def test_another_keras_gets_a_clear_message(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert name in support.python("-m", "tfloop.describe", "--files=.", status=2).stderr
    assert (
        "InputError: tfloop needs Keras"
        in support.python("-c", "import tfloop; tfloop.Trainer", status=1).stderr
    )


def test_help_into_a_closed_pipe_ends_without_a_traceback():
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    command = [sys.executable, "-m", "tfloop.train", "--help"]
    ended = subprocess.run(command, stdout=writing_end, stderr=subprocess.PIPE)
    os.close(writing_end)
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGPIPE, b"")
