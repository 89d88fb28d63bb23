"""The rules that `prepare` shares with training: splitting, split names and walking folders."""

import numpy as np
import pytest

from tfloop.corpus import folders
from tfloop.data import paths, splitting
from tfloop.data.labels.labels import Labels


def one_class_each(classes):
    rows = np.arange(len(classes))
    return Labels((len(classes), classes.max() + 1), rows, classes, np.ones(len(classes)))


@pytest.mark.parametrize("rule", [splitting.hold_out_by_class, splitting.hold_out_parts])
def test_both_rules_set_aside_a_share_of_each_class_in_whole_groups(rule):
    classes = np.repeat([0, 1], [40, 20])
    groups = np.arange(60) // 2
    held = rule(groups, one_class_each(classes), 0.2)
    assert np.bincount(classes[held]).tolist() == [8, 4]
    assert not set(groups[held]) & set(groups[~held])


def test_the_rule_by_class_gives_rare_classes_one_clip_but_never_their_last():
    classes = np.repeat([0, 1, 2], [30, 2, 1])
    held = splitting.hold_out_by_class(np.arange(33), one_class_each(classes), 0.1)
    assert np.bincount(classes[held], minlength=3).tolist() == [3, 1, 0]


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "train", "dev": "valid", "test": "test"},
        {"development": "train", "evaluation": "test"},
        {"train": "train", "eval": "test"},
        {"trn": "train", "eval": "valid", "testset": "test"},
    ],
)
def test_shards_and_folders_of_recordings_name_their_splits_alike(expected, tmp_path):
    shards = {name: f"/test/{name}-00.tfrecord" for name in expected}
    by_split = paths.splits_among([*shards.values(), "/test/extra.tfrecord"])
    assert by_split.pop("") == ["/test/extra.tfrecord"]
    assert by_split == {split: [shards[name]] for name, split in expected.items()}

    for name in expected:
        (tmp_path / name / "dog").mkdir(parents=True)
        (tmp_path / name / "dog" / "a.wav").touch()
    clips, _ = folders.read(str(tmp_path))
    assert {clip.name.split("/")[0]: clip.split for clip in clips} == expected


def test_a_folder_with_two_paths_is_two_classes_but_trained_on_once(tmp_path):
    (tmp_path / "a" / ".hidden").mkdir(parents=True)
    for name in ("a/1.wav", "a/.2.wav", "a/.hidden/3.wav", "a-b.wav"):
        (tmp_path / name).touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    assert paths.expand(tmp_path) == [f"{tmp_path}/a-b.wav", f"{tmp_path}/a/1.wav"]
    recordings, others = folders.contents(str(tmp_path))
    assert recordings == ["a/1.wav", "a-b.wav", "b/1.wav"]
    assert others == ["a/.2.wav", "b/.2.wav"]
