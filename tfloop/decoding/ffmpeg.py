"""Sound that libsndfile does not read or misjudges, decoded by FFmpeg through PyAV."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfloop.decoding import lengths
from tfloop.util import lazy

# No playlists, which would make FFmpeg open other files and hosts.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,loas,matroska,mov,mp3,mpeg,mpegts,"
    "nistsphere,ogg,shn,tta,voc,w64,wav,wv"
)
# Other containers' lengths are guessed, or are a video's.
_STATED_LENGTHS = {"ape", "flac", "matroska", "mov", "tta", "wv"}
_RUN_UP_SECONDS, _DRIFT_SECONDS = 2, 0.002


class Unreadable(Exception):
    """Its text is the cause."""


class _Bytes:
    """`data` as a file, with `header` in place of its start."""

    def __init__(self, data: Any, header: bytes) -> None:
        self._data, self._header, self._at = data, header, 0

    def read(self, count: int) -> bytes:
        own = self._header[self._at : self._at + count]
        found = own + self._data[self._at + len(own) : self._at + count]
        self._at += len(found)
        return found

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = min(max((0, self._at, len(self._data))[whence] + offset, 0), len(self._data))
        return self._at

    def tell(self) -> int:
        return self._at


@contextlib.contextmanager
def opened(data: Any) -> Iterator["Track"]:
    """`data` is a file's bytes, or a memory map of them."""
    av = lazy.require("av", extra="audio", purpose="Reading this audio")
    unfinished = lengths.unfinished_wav(data)
    options = {"format_whitelist": _DEMUXERS, "ignore_length": str(int(unfinished))}
    file = _Bytes(data, lengths.mended_header(data))
    try:
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise Unreadable("it has no sound track")
            yield Track(av, container)
    except av.FFmpegError as error:
        if data[4:8] == b"ftyp":
            raise Unreadable("it is an MP4 or M4A file that is damaged or cut short") from error
        raise Unreadable("it is damaged, or not WAV, MP3 or another known format") from error


class Track:
    """A file's sound track, to be read once.

    After a whole reading, `broken` counts the packets that could not be decoded, and `steady` says
    whether time stamps tell a sample's place, so that another reading may seek.
    """

    def __init__(self, av: Any, container: Any) -> None:
        self._av, self._container = av, container
        streams = container.streams.audio
        self._stream = next(
            (s for s in streams if s.disposition & s.disposition.default), streams[0]
        )
        if not self._stream.codec_context:
            raise Unreadable("FFmpeg has no decoder for its sound track")
        self.broken, self.steady, self.ends_badly = 0, True, False
        self._frames = self._decoded()
        if (first := next(self._frames, None)) is None:
            raise Unreadable("it is damaged" if self.broken else "it holds no samples")
        # The header's rate is half the true one for some AAC.
        self._first, self.samplerate = first, first.sample_rate

    def stated_seconds(self, has_length_frame: bool) -> float | None:
        """None if the file states no length for this track."""
        stream, container = self._stream, self._container
        if container.format.name.split(",")[0] not in _STATED_LENGTHS and not has_length_frame:
            return None
        if stream.duration:
            return float(stream.duration * stream.time_base)
        start = self._first.time or 0
        if tag := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):
            return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) - start
        alone = len(container.streams) == 1 and container.duration
        return container.duration / 1e6 - start if alone else None

    def samples(self, first: int = 0, seek: bool = False) -> Iterator[np.ndarray]:
        """The mean of the channels from the sample `first` on, in small pieces."""
        origin, at = self._first.time, 0
        frame = self._first
        if seek and (target := first / self.samplerate - _RUN_UP_SECONDS) > 0:
            stamp = int((origin + target) / self._stream.time_base)
            self._container.seek(stamp, stream=self._stream)
            self._frames = self._decoded()
            if (frame := next(self._frames, None)) is None:
                return
            at = round((frame.time - origin) * self.samplerate)
            # WebM rounds its time stamps to milliseconds, but only Vorbis varies its frames' size.
            half = frame.samples // 2
            off = (at - self._first.samples + half) % frame.samples - half
            even = self._stream.codec_context.name != "vorbis"
            at -= off if even and abs(off) <= _DRIFT_SECONDS * self.samplerate else 0
        kind, converter = None, None
        while frame is not None:
            drift = (
                np.inf
                if None in (frame.time, origin)
                else frame.time - origin - at / self.samplerate
            )
            self.steady &= abs(drift) <= _DRIFT_SECONDS
            # Joined files and broadcasts change their rate or channels midway.
            if kind != (own := (frame.format.name, frame.layout.name, frame.sample_rate)):
                kind, converter = own, self._av.AudioResampler("flt", frame.layout, self.samplerate)
            frame.pts = None
            for part in converter.resample(frame) if converter else ():
                if at + part.samples > first:
                    frames = part.to_ndarray().reshape(part.samples, -1)[max(first - at, 0) :]
                    yield frames.mean(axis=1) if frames.shape[1] > 1 else frames[:, 0]
                at += part.samples
            frame = next(self._frames, None)

    def _decoded(self) -> Iterator[Any]:
        plain = self._stream.codec_context.name.startswith(("pcm", "adpcm"))
        try:
            for packet in self._container.demux(self._stream):
                if packet.size:  # The last packet of plain samples may be short.
                    self.ends_badly = packet.is_corrupt and not plain
                try:
                    yield from packet.decode()
                except self._av.FFmpegError:
                    self.broken, self.ends_badly = self.broken + 1, True
        except self._av.FFmpegError:
            self.ends_badly = True
