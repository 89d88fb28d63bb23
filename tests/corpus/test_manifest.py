"""Manifests as people save them."""

import pytest

from tfloop import InputError
from tfloop.corpus.manifests import manifest
from tfloop.corpus.settings import ManifestSettings

CLEAN = "path,label,split\nrec/a.wav,café,train\nrec/b.wav,dog,valid\nrec/c.wav,dog,test\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        path = tmp_path / "labels.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return manifest.read(str(path), ManifestSettings(**flags))[0]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("/", "\\").replace("\n", "\r\n").encode("cp1252"),
        'My "labels, May,,\n,,\n' + CLEAN.replace("\n", ",,\n\n,,\n"),
        CLEAN.replace("path,label,split", " Path ,LABEL,Split"),
        CLEAN.replace("train", "Training").replace("valid", "dev").replace("test", "eval"),
        CLEAN.replace("valid", "eval").replace("train", ""),
        CLEAN.replace("é", "e\u0301").replace("rec/", "./rec/"),
        CLEAN + "# second batch, unchecked\n" + CLEAN,
    ],
    ids=range(13),
)
def test_saved_in_any_way_it_gives_the_same_clips(read, content):
    assert [(clip.id, clip.labels, clip.split) for clip in read(content)] == [
        ("rec/a.wav", ("café",), "train"),
        ("rec/b.wav", ("dog",), "valid"),
        ("rec/c.wav", ("dog",), "test"),
    ]


@pytest.mark.parametrize(
    "rows, flags, expected",
    [
        ("a,dog; cat\nb,", {}, [("cat", "dog"), ()]),
        ("a,dog\nb,cat\na,cat", {}, [("cat", "dog"), ("cat",)]),
        ('a,"Hen, rooster|dog"', {}, [("dog", "Hen, rooster")]),
        ('a,"Hen, rooster"', {"label_separator": "none"}, [("Hen, rooster",)]),
        ('a,"dog,cat"', {"label_separator": ","}, [("cat", "dog")]),
        ('a,"dog, cat"\nb,dog\nc,cat', {}, [("cat", "dog"), ("dog",), ("cat",)]),
        ("a,dog cat", {"label_separator": "space"}, [("cat", "dog")]),
        ("a,\"['dog', 'cat']\"\nb,[]", {}, [("cat", "dog"), ()]),
        ("a,10;2.0", {}, [("2", "10")]),
    ],
)
def test_labels(read, rows, flags, expected):
    assert [clip.labels for clip in read(f"path,label\n{rows}", **flags)] == expected


def test_a_column_for_each_class(read):
    clips = read("path,dog,cat\na,1,0\nb,1,1\nc,0,0", label_column=("dog", "cat"))
    assert [clip.labels for clip in clips] == [("dog",), ("cat", "dog"), ()]


def test_folds_become_splits_by_flag(read):
    content = "filename,fold,target,category\na,1,0,dog\nb,4,0,dog\nc,5,1,train\n"
    assert {clip.split for clip in read(content)} == {"train"}
    assert [clip.fold for clip in read(content)] == ["1", "4", "5"]
    clips = read(content, split_column="fold", valid_values=("4",), test_values=("5",))
    assert [(clip.labels[0], clip.split) for clip in clips] == [
        ("dog", "train"),
        ("dog", "valid"),
        ("train", "test"),
    ]


def test_speakers_are_groups_unless_the_splits_share_them(read):
    content = "path,label,split,speaker\na,x,train,Ann\nb,x,test,"
    assert [clip.group for clip in read(content + "Bob")] == ["ann", "bob"]
    assert [clip.group for clip in read(content + "Ann")] == ["", ""]
    assert [clip.group for clip in read(content + "Ann", group_column="speaker")] == ["ann"] * 2


@pytest.mark.parametrize(
    "cells, span",
    [
        ("1,5;2,25", (1.5, 2.25)),
        ("1,250;2,500", (1.25, 2.5)),
        ("1.250;2.500", (1.25, 2.5)),
        ("1:02;1:04,5", (62, 64.5)),
        ("0:59:59.5;1:00:00", (3599.5, 3600)),
        ("1.200,5;1 300,5", (1200.5, 1300.5)),
        ("5e-1;2 s", (0.5, 2)),
        (";", None),
    ],
)
def test_times(read, cells, span):
    assert read(f"path;label;Start (s);End (s)\na;x;{cells}")[0].span == span


def test_paths_in_another_case_or_without_folder_or_suffix(read, tmp_path):
    for name in ("Rec/One.WAV", "Rec/2.flac", "fold1/3.wav", "fold1/4.wav", "fold2/4.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    clips = read("path,label\nrec\\one.wav,x\nRec/2,x\n3.wav,x\n4.wav,x", audio_dir=str(tmp_path))
    assert [clip.name for clip in clips] == ["Rec/One.WAV", "Rec/2.flac", "fold1/3.wav", "4.wav"]


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("path,lable\na,x", "--label_column.*Did you mean 'lable'"),
        ("a.wav,dog,x\nb.wav,cat,y", r"no header.*--label_column: 1 \(a.wav\), 2 \(dog\)"),
        ('path,text,label\na.wav,"So,x\nb.wav,no",y', "line 2: a quote opens"),
        ("path,title,tags\na,Go, now,pop", "line 2: the row has 4 cells"),
        ("path,loud,checked,bird\na,1,0,owl\nb,0,1,jay", "no column 'label'"),
        ('{"path": "a", "label": "x"}\n{"path": "b",', "line 2: this is not JSON"),
        ("path,label,label\na,x,y", "2 columns named 'label'"),
        ("path,label\na,dog,cat", "line 2: the row has 3 cells"),
        ("path,label\n\n,dog", "line 3: the row has no path"),
        ('path,label,note\na,x,"loud\nb,y,\n', "line 2: a quote opens"),
        ('path,label\na,"Hen, rooster"', "line 2.*--label_separator"),
        ("path,label,split\na,x,tarin", "line 2: the split is 'tarin'"),
        ("path,label,split\na,x,train\nb,x,", "line 3: the split is empty"),
        ("path,label,start\na,x,1", "--end_column"),
        ("path,label,start,end\na,x,2,1", "line 2: the end, 1, must be later"),
        ("path,label,start,end\na,x,-1,1", "'-1'.*not a time"),
        ("path,label,start,end\na,x,1,nan", "'nan'.*not a time"),
        ('path,label,start,end\na,x,0.5,"1,250"', "'1,250' could have three decimals"),
        ("path;label;start;end\na;x;0,5;1.250", "'1.250' could have three decimals"),
        ("path,label,split,start,end\na,x,train,0,1\na,x,test,2,3", "line 3.*on line 2"),
    ],
)
def test_a_doubtful_manifest_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
