"""Audio that needs a package which is not installed is not mistaken for damaged audio."""

import io
import sys

import numpy as np
import pytest
import soundfile
from support import RATE, example, wav_bytes, write_records

from tfloop import InputError, prepare_data
from tfloop.data import TFRecords
from tfloop.data.clips import opening, unlabeled
from tfloop.data.settings import DataSettings

SAMPLES = np.sin(np.arange(1000)) / 2
ONLY_THE_CAUSE = r"needs the package [^\n]* in its checkout\.$"


@pytest.mark.parametrize("wav_count", [0, 300])
def test_records_are_not_skipped_and_are_all_there_after_installing(
    wav_count, tmp_path, monkeypatch
):
    flac = io.BytesIO()
    soundfile.write(flac, SAMPLES, RATE, format="FLAC")
    audio = [wav_bytes(SAMPLES)] * wav_count + [flac.getvalue()] * 3
    path = write_records(tmp_path / "a.tfrecord", [example(audio=each, label=1) for each in audio])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "soundfile", None)
        with pytest.raises(InputError, match=ONLY_THE_CAUSE):
            len(TFRecords(path, skip_damaged=True))
    assert len(TFRecords(path, skip_damaged=True)) == wav_count + 3


@pytest.mark.parametrize("package", ["soundfile", "soxr"])
def test_recordings_are_not_skipped(package, tmp_path, monkeypatch):
    settings = DataSettings(skip_damaged=True)
    path = write_records(tmp_path / "a.tfrecord", [example(audio=wav_bytes(SAMPLES), label=1)])
    spec = opening.open_and_infer([path], settings, opening.Part(), labelled=True).spec
    soundfile.write(tmp_path / "same.wav", SAMPLES, RATE)
    soundfile.write(tmp_path / "faster.wav", SAMPLES, 2 * RATE)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=ONLY_THE_CAUSE):
        unlabeled.open_files([f"{tmp_path}/same.wav", f"{tmp_path}/faster.wav"], settings, spec)


def test_prepare_does_not_skip_what_only_ffmpeg_could_read(tmp_path, monkeypatch):
    for name in ("cat", "dog"):
        (tmp_path / "in" / name).mkdir(parents=True)
        soundfile.write(tmp_path / "in" / name / "a.wav", SAMPLES, RATE)
    (tmp_path / "in/cat/b.m4a").write_bytes(b"\0\0\0\x18ftypM4A " + bytes(100))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=ONLY_THE_CAUSE):
        prepare_data(audio_dir=tmp_path / "in", output_dir=tmp_path / "out", skip_damaged=True)
