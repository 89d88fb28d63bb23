"""Finds the clips that hold the same audio as others do, or a part of the same recording."""

from collections import defaultdict

import numpy as np

from tfloop.audio_files import formats
from tfloop.data import grouping
from tfloop.data.clips.clips import RecordClips

# Copies of a recording that were resampled may differ in length by this many samples.
_LENGTH_TOLERANCE = 4


def among(clips: RecordClips, originals: RecordClips) -> np.ndarray:
    """Returns a mask of the `clips` that are copies of any of the `originals`.

    A copy has the same stored audio and id, or it names the same recording. Both sets must be read
    at one rate.
    """
    contents = set(zip(originals.checksums.tolist(), originals.lengths.tolist()))
    recordings = _Recordings(originals)
    rows = zip(clips.checksums.tolist(), clips.lengths.tolist(), clips.ids())
    is_copy = []
    for checksum, length, clip_id in rows:
        is_copy.append((checksum, length) in contents or recordings.have(clip_id, length))
    return np.array(is_copy, bool)


class _Recordings:
    """The audio files that the ids of some clips name."""

    def __init__(self, clips: RecordClips) -> None:
        self._segmented: set[str] = set()
        self._whole_lengths = defaultdict[str, list[int]](list)
        for clip_id, length in zip(clips.ids(), clips.lengths.tolist()):
            name = grouping.recording_of(clip_id)
            if not formats.named_as_audio(name):  # Ids such as "clip1" repeat in unrelated sets.
                continue
            if name == clip_id:
                self._whole_lengths[name].append(length)
            else:
                self._segmented.add(name)

    def have(self, clip_id: str, length: int) -> bool:
        """Tells whether a clip is from one of the files. Its path may have more folders in front.

        Two whole recordings must be equally long as well, since a name such as "1.wav" says little.
        """
        path = grouping.recording_of(clip_id)
        is_segment = path != clip_id
        folders = path.split("/")
        for first in range(len(folders)):
            name = "/".join(folders[first:])
            if name in self._segmented:
                return True
            for whole_length in self._whole_lengths.get(name, ()):
                if is_segment or abs(whole_length - length) <= _LENGTH_TOLERANCE:
                    return True
        return False
