"""Augmentation and losses through the commands."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import support
from support import job

import tfloop
from tfloop.data.clip_source import ClipSource
from tfloop.data.clips import opening
from tfloop.data.clips.embedded import EmbeddedClips
from tfloop.data.settings import DataSettings
from tfloop.data.transforms import choice
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.training import defaults
from tfloop.experiment.training.backbone.augmented_versions import AugmentedVersions

OWN = """
import dataclasses
import tfloop

@dataclasses.dataclass
class Offset(tfloop.data.Transform):
    most: float = 0.01

    def plan(self, random, size):
        return random.uniform(0, self.most, size)

    def apply(self, batch, plan):
        return batch._replace(x=batch.x + plan[:, None])
"""


def write_noise(path, seed):
    path.write_bytes(support.wav_bytes(np.random.default_rng(seed).normal(0, 0.1, 3000)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("augmented")
    support.tone_records(folder / "a.tfrecord", 12)
    write_noise(folder / "noise.wav", seed=0)
    (folder / "room.wav").write_bytes(support.wav_bytes(0.9 ** np.arange(100)))
    (folder / "own.py").write_text(OWN)
    return folder


@pytest.fixture(scope="module")
def flags(folder):
    return [
        f"--train_files={folder}/a.tfrecord",
        f"--valid_files={folder}/a.tfrecord",
        f"--model={support.TINY}:stateless",
        "--window_seconds=0.25",
        "--batch_size=5",
        "--schedule=constant",
        "--nojit_compile",
        "--notensorboard",
        f"--noise_files={folder}/noise.wav",
        "--noise_snr_db=-3,10",
        "--noise_share=1",
        "--reverb",
        f"--room_files={folder}/room.wav",
        "--speed_change=0.1",
        "--filter_db=3",
        f"--transforms={folder}/own.py:Offset",
        "--loss=focal",
    ]


@pytest.fixture(scope="module")
def run(folder, flags):
    said = job("train", *flags, f"--model_dir={folder}/run", "--epochs=2")
    assert "SNR of -3 to 10 dB in 100% of the windows, Offset, focal loss" in said
    return folder / "run"


def test_a_run_resumes_exactly_with_its_noise_moved(folder, flags, run, tmp_path):
    job("train", *flags, f"--model_dir={tmp_path}/run", "--epochs=1")
    moved = shutil.copy(folder / "noise.wav", tmp_path / "moved.wav")
    job("train", f"--model_dir={tmp_path}/run", "--epochs=2", f"--noise_files={moved}")
    support.assert_same_run(tmp_path / "run", run)

    write_noise(moved, seed=1)
    with pytest.raises(tfloop.InputError, match=r"transforms was .*Noise\(files=.* and is now"):
        job("train", f"--model_dir={tmp_path}/run")
    with pytest.raises(tfloop.InputError, match=r"--speed_change was 0\.1 and is now 0\.2"):
        job("train", f"--model_dir={tmp_path}/run", "--speed_change=0.2")


def test_noise_lengthens_the_default_run_from_scratch(folder):
    clips = opening.open_and_infer(
        [f"{folder}/a.tfrecord"], DataSettings(), opening.Part(), labelled=True
    )

    def steps(**flags):
        settings = defaults.resolve(TrainSettings(**flags), clips, valid=None)
        return settings.epochs * settings.epoch_steps

    assert steps(noise_files=("a",)) == 3000
    assert steps() == steps(noise_files=("a",), backbone="b") == 1200


def test_a_transform_from_python_is_noticed_on_resuming(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(tfloop.InputError, match=r"is now .*Reverb2\(files=null, share=0\.25\)"):
        transform = type("Reverb2", (tfloop.data.Reverb,), {})(share=0.25)
        tfloop.Run.train(model_dir=copy, transforms=[transform])


def test_evaluate_gives_the_loss_of_validation_and_keeps_the_examples(folder, run, tmp_path):
    report = tmp_path / "report.html"
    flags = [f"--model_dir={run}", f"--files={folder}/a.tfrecord", f"--report={report}"]
    loss = json.loads(job("evaluate", *flags, "--json", "--resamples=0"))["loss"]
    best = min(epoch["val_loss"] for epoch in tfloop.Run(run).history)
    assert loss == pytest.approx(best, rel=1e-4)
    scores = tfloop.Run(run).predict(folder / "a.tfrecord").scores
    p = scores[np.arange(12), np.arange(12) % 3]
    assert loss == pytest.approx(np.mean(-((1 - p) ** 2) * np.log(p)), rel=1e-4)
    assert report.read_text().count("<audio") == 6


def test_the_report_plays_and_shows_windows_before_and_after(run):
    page = (run / "report.html").read_text()
    sounds = re.findall(r'<audio [^>]*src="data:audio/wav;base64,([^"]+)"', page)
    decoded = [soundfile.read(io.BytesIO(base64.b64decode(text))) for text in sounds]
    assert [(len(samples), rate) for samples, rate in decoded] == [(1000, support.RATE)] * 6
    assert page.count(" spectrogram") == 6
    for name, (original, _), (augmented, _) in zip(
        re.findall(r"<h3>clip(\d+)</h3>", page), decoded[::2], decoded[1::2], strict=True
    ):
        hertz = np.abs(np.fft.rfft(original)).argmax() * support.RATE / 1000
        assert hertz == pytest.approx(300 + 400 * (int(name) % 3), abs=4)
        assert not np.allclose(original, augmented, atol=0.05)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--noise_snr_db=10,0", "--noise_snr_db takes LOW,HIGH"),
        ("--noise_files=nowhere", "--noise_files: .*nowhere matches no file"),
        ("--transforms=builtins:dict", "builtins:dict must give tfloop.data.Transform"),
        ("--loss=asymmetric", "use the focal loss"),
    ],
)
def test_mistakes_are_named(flags, tmp_path, flag, message):
    with pytest.raises(tfloop.InputError, match=message):
        job("train", *flags, f"--model_dir={tmp_path}/run", flag)


@pytest.mark.parametrize("batch_size", [3, 8])
def test_a_windows_cached_version_follows_from_its_number_alone(batch_size, folder):
    clips = opening.open_and_infer(
        [f"{folder}/a.tfrecord"], DataSettings(window_seconds=0.25), opening.Part(), labelled=False
    )
    noise = choice.ready_for(clips.spec, [tfloop.data.Noise(folder / "noise.wav", share=1)])
    versions = AugmentedVersions(noise, count=2, seed=0, window=1000)

    def windows(version, size):
        loader = support.loader(versions.source(clips, version, "a"), "predict", size)
        return np.concatenate([loader.load(i).x for i in range(loader.sampler.batches)])

    np.testing.assert_allclose(windows(1, batch_size), windows(1, 100), atol=1e-5)
    assert np.abs(windows(2, 100) - windows(1, 100)).max(axis=1).min() > 0.01


def test_a_frozen_backbone_trains_on_each_cached_version(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TFLOOP_CACHE_DIR", str(tmp_path / "cache"))
    flags = [f"--train_files={folder}/a.tfrecord", f"--model_dir={tmp_path}/run", "--epochs=1"]
    flags += [f"--backbone={support.PRETRAINED}/whisper", "--window_seconds=0.7"]
    flags += [f"--noise_files={folder}/noise.wav", "--noise_share=1", "--augmented_versions=2"]
    said = job("train", *flags, "--nojit_compile", "--notensorboard")
    assert "cached embeddings, also of 2 augmented version(s)" in said
    parts = [np.load(path) for path in (tmp_path / "cache").glob("*.npy")]
    assert [len(part) for part in parts] == [12] * 3
    rows = {row[:-1].tobytes() for part in parts for row in part}
    assert len(rows) == 36

    settings = DataSettings(window_seconds=0.7)
    clips = opening.open_and_infer(
        [f"{folder}/a.tfrecord"], settings, opening.Part(), labelled=True
    )
    embedded = EmbeddedClips(clips, np.arange(12), np.arange(12), parts)
    loader = support.loader(ClipSource(embedded), "train", 12, seed=0)
    assert {row.tobytes() for number in range(30) for row in loader.load(number).x} == rows

    (tmp_path / "other.wav").write_bytes((folder / "room.wav").read_bytes())
    with pytest.raises(tfloop.InputError, match="transforms was AugmentedVersions"):
        job("train", f"--model_dir={tmp_path}/run", f"--noise_files={tmp_path}/other.wav")
