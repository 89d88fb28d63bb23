"""Files as phones, browsers and failing recorders leave them, against the ffmpeg program."""

import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import support

import tfloop
from tfloop import InputError
from tfloop.audio_files import sound
from tfloop.corpus import folders, inspection

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")

SECONDS = 7
VIDEO = f"-f lavfi -i color=size=32x32:rate=5:duration={SECONDS + 1}"
# A name that starts with 'piped' is written to a pipe, so its header is never finished.
KINDS = {
    "a.m4a": "",
    "first.m4a": "-movflags +faststart",
    "piped.m4a": "-movflags frag_keyframe+empty_moov -frag_duration 1000000 -f mp4",
    "lossless.m4a": "-c:a alac",
    "a.aac": "",
    "a.3gp": "-c:a aac -ar 16000 -ac 1",
    "a.webm": "",
    "piped.webm": "-f webm",
    "video.mp4": f"{VIDEO} -c:v mpeg4",
    "video.mov": f"{VIDEO} -c:v mpeg4 -ac 6",
    "video.mkv": f"{VIDEO} -c:v mpeg4 -c:a aac",
    "video.avi": f"{VIDEO} -c:v mpeg4",
    "piped.avi": "-f avi",
    "video.wmv": VIDEO,
    "a.flv": "-c:a aac",
    "a.ts": "",
    "a.wma": "",
    "a.ac3": "",
    "a.wv": "",
    "a.mp3": "-q:a 2",
    "bare.mp3": "-q:a 2 -write_xing 0",
    "constant.mp3": "-b:a 64k -write_xing 0 -write_id3v1 1 -metadata title=x",
    "low.mp3": "-q:a 2 -write_xing 0 -ar 8000",
    "a.ogg": "",
    "a.opus": "",
    "a.flac": "",
    "piped.flac": "-f flac",
    "a.wav": "",
    "piped.wav": "-f wav",
    "large.wav": "-rf64 always -c:a pcm_s24le",
    **{f"a.{suffix}": "" for suffix in ("w64", "aiff", "au", "caf")},
}


def ffmpeg(*arguments):
    command = ["ffmpeg", "-v", "quiet", "-y", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL).stdout


def by_ffmpeg(path, rate):
    data = ffmpeg("-i", path, "-af", "pan=mono|c0=c0", "-ar", rate, "-f", "f32le", "-")
    return np.frombuffer(data, "<f4")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A sweep that starts with noise, so that the first frames' bit rate misleads."""
    folder, count = tmp_path_factory.mktemp("kinds"), SECONDS * 44100
    wave = 0.3 * np.sin(np.cumsum(np.linspace(0.01, 0.05, count)))
    wave[:20000] += np.random.default_rng(0).normal(size=20000) * 0.1
    soundfile.write(source := folder / "source.wav", np.c_[wave, wave], 44100)

    def make(name):
        if not (path := folder / name).exists():
            target = "-" if name.startswith("piped") else path
            if data := ffmpeg("-i", source, *KINDS[name].split(), target):
                path.write_bytes(data)
        return path

    return make


@pytest.mark.parametrize("name", KINDS)
def test_length_samples_and_segments_are_ffmpegs(name, made):
    path = made(name)
    facts, (samples, rate) = sound.examine(path), sound.decode(path)
    expected = by_ffmpeg(path, rate)
    assert facts.frames == len(samples) == pytest.approx(len(expected), abs=0.05 * rate)
    assert facts.seconds == pytest.approx(SECONDS, abs=0.25) and not facts.flaw
    middle = slice(4 * rate, 5 * rate)
    if "-ac 6" not in KINDS[name]:
        assert np.abs(samples[middle] - expected[middle]).mean() < 0.01
    segment = sound.decode(path, None, (4, 5), facts)[0]
    assert len(segment) == rate and np.abs(segment - samples[middle]).mean() < 0.01
    data = path.read_bytes()
    assert sound.is_encoded(data) or name in ("a.ac3", "a.ts")
    np.testing.assert_array_equal(sound.decode(data)[0], samples)


@pytest.mark.parametrize(
    "name",
    [
        *("first.m4a", "a.aac", "a.webm", "video.mkv", "video.avi", "a.mp3", "bare.mp3", "a.ogg"),
        *("a.opus", "a.flac", "piped.flac", "a.wav", "large.wav", "a.w64", "a.aiff", "a.au"),
        *("a.caf", "piped.webm", "a.wma", "a.flv", "a.ts"),
    ],
)
def test_a_file_that_is_cut_short_is_named_and_read_as_far_as_it_goes(name, made, tmp_path, caplog):
    data, path = made(name).read_bytes(), tmp_path / "x" / name
    path.parent.mkdir()
    path.write_bytes(data[: len(data) * 7 // 10 + 1])
    facts = inspection.survey(folders.read(str(tmp_path))[0], 1, skip=False)[str(path)].facts
    assert "Cut short" in caplog.text and name in caplog.text
    expected = len(by_ffmpeg(path, facts.rate))
    assert (
        len(sound.decode(path)[0]) == facts.frames == pytest.approx(expected, abs=facts.rate / 20)
    )


@pytest.mark.parametrize("suffix", ["amr", "3gp"])
@pytest.mark.parametrize(
    ("magic", "mode", "size", "rate"), [(b"#!AMR\n", 7, 31, 8000), (b"#!AMR-WB\n", 2, 32, 16000)]
)
def test_amr_as_phones_record_it(magic, mode, size, rate, suffix, tmp_path):
    """Few builds of ffmpeg encode it, so the frames, of 20 ms each, hold random bits."""
    random = np.random.default_rng(0)
    frames = [bytes([mode << 3 | 4]) + random.bytes(size) for _ in range(150)]
    (tmp_path / "frames").write_bytes(magic + b"".join(frames))
    ffmpeg("-i", tmp_path / "frames", "-c", "copy", path := tmp_path / f"a.{suffix}")
    facts, samples = sound.examine(path), sound.decode(path)[0]
    assert facts[:3] == (3 * rate, rate, None) and sound.is_encoded(path.read_bytes())
    assert len(samples) == len(by_ffmpeg(path, rate)) == 3 * rate


@pytest.mark.parametrize("name", ["a.mp3", "bare.mp3", "a.ogg", "a.aac"])
def test_joined_files_are_read_to_the_end(name, made):
    samples, rate = sound.decode(made(name).read_bytes() * 2)
    assert len(samples) / rate == pytest.approx(2 * SECONDS, abs=0.15)


@pytest.mark.parametrize("stated", [0, 3000])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_wav_header_that_the_recorder_never_finished(subtype, stated, tmp_path):
    wave = np.random.default_rng(0).normal(size=9000) * 0.1
    soundfile.write(path := tmp_path / "a.wav", wave, 8000, subtype)
    data = bytearray(path.read_bytes())
    at = data.index(b"data") + 4
    data[4:8], data[at : at + 4] = (n.to_bytes(4, "little") for n in (at - 4 + stated, stated))
    path.write_bytes(data)
    for source in (path, bytes(data)):
        assert sound.probe(source) == (9000, 8000)
        np.testing.assert_allclose(sound.decode(source)[0], wave, atol=1e-4)


@pytest.mark.parametrize("early", [0, 1000])
@pytest.mark.parametrize("suffix", ["wav", "rf64", "w64", "aiff", "au", "caf"])
def test_a_recorder_that_died_after_it_last_wrote_its_header(suffix, early, tmp_path):
    wave = np.random.default_rng(0).normal(size=9000) * 0.1
    soundfile.write(before := tmp_path / f"before.{suffix}", wave[:early], 8000)
    soundfile.write(after := tmp_path / f"after.{suffix}", wave, 8000)
    header = after.stat().st_size - 2 * len(wave)
    data = before.read_bytes()[:header] + after.read_bytes()[header:]
    assert sound.examine(data)[:3] == (9000, 8000, None)
    np.testing.assert_allclose(sound.decode(data)[0], wave, atol=1e-4)


def test_what_follows_a_finished_wav_is_not_sound(made):
    data = made("a.wav").read_bytes()
    for tail in (b"LIST\x20\0\0\0" + b"x" * 32, b"ID3\3\0" + b"\1" * 200, bytes(512)):
        assert sound.probe(data + tail)[0] == SECONDS * 44100


def test_a_flac_header_that_states_too_little(made):
    data = bytearray(made("a.flac").read_bytes())
    data[22:26] = (50_000).to_bytes(4, "big")
    assert sound.probe(bytes(data))[0] == len(sound.decode(bytes(data))[0]) == SECONDS * 44100
    # Samples may look like the header of the frame that would then be the last.
    data += b"\xff\xf8\x59\x88" + bytes([49_999 // int.from_bytes(data[10:12], "big"), 0])
    assert sound.probe(bytes(data))[0] > 50_000


def test_a_whole_flac_is_not_decoded_to_be_counted(tmp_path):
    noise = np.random.default_rng(0).uniform(-1, 1, 600_000)
    for frames, rate in [(100, 8000), (4096, 44100), (4097, 11025), (600_000, 12000)]:
        soundfile.write(tmp_path / "a.flac", noise[:frames], rate)
        assert sound.examine(tmp_path / "a.flac") == sound.Facts(frames, rate)


def test_what_cannot_be_read_says_why_and_a_playlist_is_not_followed(made, tmp_path):
    ffmpeg(*VIDEO.split(), "-c:v", "mpeg4", mute := tmp_path / "mute.mp4")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:7,\n{made('a.aac')}\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(playlist)
    for source, cause in [
        (mute, "no sound track"),
        (made("a.m4a").read_bytes()[:9000], "cut short"),
        (tmp_path / "list.m3u8", "known format"),
        (f"ffconcat version 1.0\nfile {made('a.wav')}\n".encode(), "known format"),
    ]:
        with pytest.raises(InputError, match=cause):
            sound.examine(source)


def test_every_file_in_a_class_folder_is_used_or_counted(made, tmp_path, caplog):
    for name in ("a/phone.M4A", "a/no suffix", "a/take.001", "a/.hidden.m4a", "b/clip.webm"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(made("a.webm" if "webm" in name else "a.m4a"), tmp_path / name)
    soundfile.write(tmp_path / "b/1.sph", np.zeros(99), 8000, format="NIST")
    (tmp_path / "b/notes.txt").touch()
    (tmp_path / "c").mkdir()
    (tmp_path / "c/1.pcm").write_bytes(bytes(99))
    clips, notes = folders.read(str(tmp_path))
    assert len(clips) == 5 and "Passed over 3 file(s)" in notes[0]
    assert "2 file(s)" in caplog.text and "c/1.pcm" in caplog.text
    assert "no classes: c." in caplog.text


def test_records_may_hold_them(made, tmp_path):
    names = ("a.m4a", "piped.webm", "bare.mp3", "a.aac")
    rows = [support.example(audio=made(n).read_bytes(), label=i % 2) for i, n in enumerate(names)]
    path = support.write_records(tmp_path / "a.tfrecord", rows)
    source = tfloop.data.TFRecords(path, sample_rate=8000, window_seconds=8)
    for name, window in zip(names, support.loader(source, "predict", 4).load(0).x):
        assert np.linalg.norm(window) == pytest.approx(
            np.linalg.norm(by_ffmpeg(made(name), 8000)), rel=0.01
        )
