"""The statistics of texture, on sounds whose statistics are known, and the model that uses them."""

import numpy as np
import pytest
import support

from tfloop import Run
from tfloop.audio.texture import ModulationSpectrum, SpectralRoughness

QUIET = {"jit_compile": False, "tensorboard": False, "verbose": 0}


@pytest.mark.parametrize(("swings", "rate_range", "width"), [(1, 0, 1), (12, 5, 7), (60, 8, 22)])
def test_a_swing_shows_at_its_rate_and_in_its_region_alone(swings, rate_range, width):
    """128 frames have 65 frequencies, whose ranges end at 2, 3, 5, 8, 12, 19, 28, 43 and 65."""
    spectrogram = np.full((1, 128, 16), -7, "float32")
    spectrogram[0, :, 4] += 2 * np.sin(2 * np.pi * swings * np.arange(128) / 128)
    power = np.exp(ModulationSpectrum()(spectrogram).numpy().reshape(-1, 8)) - 1e-4
    expected = np.zeros((9, 8))
    # A sine of amplitude 2 has the power 128, which its range and its region of 2 bands share.
    expected[rate_range, 2] = 128 / width / 2
    np.testing.assert_allclose(power, expected, atol=1e-3)


def test_a_tone_is_lasting_roughness_and_a_click_in_one_band_is_changing_roughness():
    spectrogram = np.zeros((1, 10, 17), "float32")
    spectrogram[0, :, 3] = 3
    spectrogram[0, 5, 11] = 10
    lasting, changing = np.exp(SpectralRoughness()(spectrogram).numpy().reshape(2, 8)) - 1e-3
    np.testing.assert_allclose(lasting, [0, 9, 0, 0, 0, 1, 0, 0], atol=1e-5)
    np.testing.assert_allclose(changing, [0, 0, 0, 0, 0, np.var([10] + [0] * 9), 0, 0], atol=1e-5)


@pytest.mark.slow
def test_folds_that_began_under_another_default_keep_their_model(tmp_path):
    random = np.random.default_rng(0)
    clips = [support.tone(i % 2, 3 * support.RATE, random) for i in range(8)]
    rows = [support.example(audio=support.wav_bytes(c), label=i % 2) for i, c in enumerate(clips)]
    flags = {"folds": 2, "valid_fraction": 0.4, "epochs": 1, "model_dir": tmp_path / "cv", **QUIET}
    train_files = support.write_records(tmp_path / "a.tfrecord", rows)
    Run.train(train_files=train_files, model="scene", fold=1, **flags)
    shared = tmp_path / "cv/folds.cfg"
    shared.write_text(shared.read_text().replace("--model=scene\n", ""))
    assert "scene" not in shared.read_text()
    assert Run.train(model_dir=tmp_path / "cv", verbose=0).settings["model"] == "scene"
    assert (tmp_path / "cv/folds.json").exists()


def test_long_clips_get_the_ambient_model_which_hears_how_fast_a_noise_throbs(tmp_path):
    random = np.random.default_rng(0)
    seconds = np.arange(3 * support.RATE) / support.RATE
    rows = []
    for number in range(48):
        hertz = (45, 52)[number % 2]  # The convolutions alone cannot tell these rates apart.
        level = 1.1 + np.sin(2 * np.pi * hertz * seconds + random.uniform(0, 7))
        samples = level * random.normal(0, 0.05, len(seconds))
        rows.append(support.example(audio=support.wav_bytes(samples), label=number % 2))
    train_files = support.write_records(tmp_path / "train.tfrecord", rows[:32])
    run = Run.train(
        train_files=train_files,
        valid_fraction=0.25,
        model_dir=tmp_path / "run",
        epochs=10,
        batch_size=8,
        **QUIET,
    )
    assert run.settings["model"] == "ambient"
    assert run.settings["best_from_epoch"] == 8
    test_files = support.write_records(tmp_path / "test.tfrecord", rows[32:])
    assert run.evaluate(test_files, resamples=0)["auc_roc"] == 1
