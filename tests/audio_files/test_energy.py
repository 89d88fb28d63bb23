"""When decoding reports that a conversion removed most of a synthetic recording's energy."""

import numpy as np
import pytest
import soundfile

from tfloop.audio_files import sound
from tfloop.audio_files.energy import Loss
from tfloop.data.clips.clips import FileClips
from tfloop.data.records.schema import Schema
from tfloop.data.spec import DataSpec

RATE = 48000
TIMES = np.arange(RATE // 2) / RATE
LOW = 0.3 * np.sin(2 * np.pi * 500 * TIMES)
HIGH = 0.3 * np.sin(2 * np.pi * 20000 * TIMES)
HISS = np.random.default_rng(0).normal(size=(len(TIMES), 8)) / 10


@pytest.mark.parametrize("by_ffmpeg", [False, True])
@pytest.mark.parametrize(
    "samples, expected",
    [
        (HIGH + LOW / 4, [Loss.RESAMPLING]),
        (HIGH + 0.5, [Loss.RESAMPLING]),
        (np.stack([LOW, -0.8 * LOW], axis=1), [Loss.MIXING]),
        (HIGH + LOW, []),
        (np.stack([LOW, 0 * LOW], axis=1), []),
        (HISS, []),
        (0 * LOW, []),
    ],
    ids=["ultrasound", "offset", "opposite", "half", "dead channel", "unrelated", "silence"],
)
def test_only_a_real_loss_is_reported(samples, expected, by_ffmpeg, tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, samples, RATE)
    facts = sound.examine(path)._replace(by_ffmpeg=by_ffmpeg)
    losses = []
    sound.decode(path, 22050, facts=facts, on_loss=losses.append)
    assert losses == expected


@pytest.mark.parametrize("repeats", [1, 200], ids=["whole", "streamed"])
def test_recordings_to_score_get_one_warning(repeats, tmp_path, caplog):
    path = str(tmp_path / "a.wav")
    soundfile.write(path, np.tile(HIGH, repeats), RATE)
    schema = Schema("waveform", "audio", "encoded", sample_rate=24000)
    clips = FileClips([path, path], DataSpec(schema, None, 100, "mean"), skip=False)
    for number, length in enumerate(clips.lengths):
        assert len(clips.open_clip(number)[0:length]) == length
    (warning,) = caplog.messages
    assert warning.startswith(f"Resampling removed most of the energy of {path}")
