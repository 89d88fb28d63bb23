"""Decoding, checked against signals whose samples are known."""

import io
import subprocess
import sys
import wave

import numpy as np
import pytest
import soundfile

from tfloop import InputError
from tfloop.audio_files import sound


def tone(rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


def encoded(samples, rate, kind="WAV", subtype=None):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format=kind, subtype=subtype)
    return buffer.getvalue()


def plain_wav(values, channels=1):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.array(values, "<i2").tobytes())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "kind, subtype, tolerance",
    [
        ("WAV", "PCM_U8", 1e-2),
        ("WAV", "PCM_16", 1e-4),
        ("WAV", "PCM_24", 1e-6),
        ("WAV", "PCM_32", 1e-6),
        ("WAV", "FLOAT", 1e-6),
        ("WAVEX", "PCM_16", 1e-4),
        ("RF64", "PCM_16", 1e-4),
        ("AIFF", "PCM_16", 1e-4),
        ("FLAC", "PCM_24", 1e-6),
        ("OGG", "VORBIS", 2e-2),
        ("MP3", None, 2e-2),
    ],
)
def test_every_format_gives_the_mean_of_its_channels(tmp_path, kind, subtype, tolerance):
    left, right = tone(16000), tone(16000, 700)
    data = encoded(np.stack([left, right], axis=1), 16000, kind, subtype)
    path = tmp_path / "misnamed.raw"
    path.write_bytes(data)
    assert sound.is_encoded(data)
    for source in (data, path, str(path)):
        samples, rate = sound.decode(source)
        assert sound.probe(source) == (len(samples), rate) == (16000, 16000)
        assert samples.dtype == np.float32
        assert np.abs(samples - (left + right) / 2).mean() < tolerance


def test_plain_wav_with_an_odd_chunk_and_no_stated_length():
    data = plain_wav([-32768, 16384, 1])
    data = data[:36] + b"LIST\3\0\0\0abc\0" + b"data\xff\xff\xff\xff" + data[44:]
    assert sound.probe(data) == (3, 8000)
    assert sound.decode(data)[0].tolist() == [-1, 0.5, 1 / 32768]


def test_plain_wav_needs_only_numpy():
    code = (
        "import sys; from tfloop.audio_files import sound; data = sys.stdin.buffer.read();"
        "print(sound.probe(data), sound.decode(data, 8000)[0].tolist(),"
        "{'soundfile', 'soxr', 'tensorflow'} & set(sys.modules))"
    )
    data = plain_wav([16384, 0], channels=2)
    result = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert result.stdout.decode().strip() == "(1, 8000) [0.25] set()"


def test_raw_samples_are_not_taken_for_a_file():
    noise = np.random.default_rng(0).integers(-2000, 2000, 8000).astype("<i2").tobytes()
    for start in (b"", b"\xff\xff", b"\xff\xfb\x90\x00", b"ID3", b"RIFF", b"OggS", b"fLaC"):
        assert not sound.is_encoded(start + noise)
    for data in (b"", b"\xff" * 4000, bytes(4000), b"\xff\xfb\x90\x00"):
        assert not sound.is_encoded(data)


def test_resampling_keeps_what_fits_and_removes_what_would_alias():
    data = encoded(tone(44100) + tone(44100, 6000) / 2, 44100, subtype="FLOAT")
    samples, rate = sound.decode(data, 8000)
    assert (len(samples), rate) == (8000, 8000)
    np.testing.assert_allclose(samples[200:-200], tone(8000)[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (b"<html>Not found</html>" * 9, "not WAV"),
        (plain_wav([1, 2])[:30], "damaged"),
        (b"\0\0\0\x20ftypM4A " + bytes(99), "M4A"),
        (encoded([0.1, np.nan], 8000, subtype="FLOAT"), "NaN"),
    ],
    ids=["empty", "page", "cut", "m4a", "nan"],
)
def test_bad_audio_is_refused_with_the_cause(tmp_path, data, cause):
    path = tmp_path / "bad.wav"
    path.write_bytes(data)
    with pytest.raises(InputError, match=cause):
        sound.decode(data)
    with pytest.raises(InputError, match=rf"bad\.wav: .*{cause}"):
        sound.decode(path)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_a_long_recording_is_read_in_blocks_as_if_whole(suffix, tmp_path, monkeypatch):
    import soxr

    path, wave = (
        str(tmp_path / f"long.{suffix}"),
        np.sin(np.arange(50_000) / 9)[:, None] * [0.5, 0.3],
    )
    soundfile.write(path, wave, 16000)
    expected = soxr.resample(soundfile.read(path, dtype="float32")[0].mean(1), 16000, 11025)
    monkeypatch.setattr(sound, "_BLOCK", 4096)
    np.testing.assert_allclose(sound.decode(path, 11025)[0], expected, atol=1e-5)
    stream = sound.Stream(path, 11025)
    for start in (0, 500, 20_000, 21_000, 100, 33_000):
        np.testing.assert_allclose(
            stream[start : start + 3000], expected[start : start + 3000], atol=1e-5
        )
        assert len(stream._held) < 3000 + 2 * 4096
