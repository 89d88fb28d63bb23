"""Local files that are whole or absent, and the stored formats."""

import errno
import json
import os

import numpy as np
import pytest

from tfloop import InputError, RunError
from tfloop.storage import atomic, stored_files


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    with pytest.raises(RunError, match="No space left"), atomic.replacing(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["a"]


def test_numpy_reads_an_archive_and_one_changed_bit_is_noticed(tmp_path):
    path = tmp_path / "a.npz"
    values = np.arange(100, dtype="<i4")
    stored_files.write_archive(path, {"step": 7}, {"weights/00000": values})
    with np.load(path) as by_numpy:
        np.testing.assert_array_equal(by_numpy["weights/00000"], values)
    archive = stored_files.read_archive(path)
    assert archive.header == {"step": 7}
    np.testing.assert_array_equal(archive.arrays["weights/00000"], values)
    assert stored_files.is_whole(path)

    content = bytearray(path.read_bytes())
    content[content.index(values.tobytes()) + 50] ^= 1
    path.write_bytes(content)
    assert not stored_files.is_whole(path)
    with pytest.raises(stored_files.Damaged):
        stored_files.read_archive(path)


def test_json_is_strict_and_carries_its_format(tmp_path):
    path = tmp_path / "a.json"
    stored_files.write_json(path, {"loss": float("nan"), "step": 7})
    assert json.loads(path.read_text()) == {"format": stored_files.FORMAT, "loss": None, "step": 7}
    assert stored_files.read_json(path) == {"loss": None, "step": 7}
    path.write_text(json.dumps({"format": stored_files.FORMAT + 1}))
    with pytest.raises(InputError, match="from a newer tfloop"):
        stored_files.read_json(path)
