"""The layouts of real tools and data sets, with made-up rows; and events on their way back."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import support
from corpus.test_prepare import in_scratch_folder, load, record  # noqa: F401
from support import job

import tfloop
from tfloop import InputError

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"


def prepared(tables, recordings=("a.wav", "b.wav"), split="*", **flags):
    for name in recordings:
        record(name, seconds=3)
    for name, text in tables.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())
    flags = {"manifest": list(tables), "valid_fraction": 0, "overwrite": True, **flags}
    tfloop.prepare_data(output_dir="out", **flags)
    return {each.id: ";".join(each.labels) for each in load(split)}


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


WHOLE, TAGS = {"a.wav": "x", "b.wav": "y"}, {"a.wav": "x", "b.wav": "x;y"}
EVENTS = {"a.wav@0.5-1": "x", "a.wav@2-2.75": "y"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('path\ttext\tlabel\na.wav\t"It began.\tx\nb.wav\tIt ended."\ty\n', WHOLE),
        ('path\tlabel\ttext\na\tx\t"It began.\nb\ty\tIt ended."\n', WHOLE),
        ('path\ttext\tlabel\na.wav\t"Open\tx\nb.wav\t"So," he said\ty\n', WHOLE),
        ('path\ttext\tlabel\na.wav\t"Two\nlines"\tx\nb.wav\t"A ""b"""\ty\n', WHOLE),
        ('path,label,text\na.wav,x,"One\ntwo, three, four"\nb.wav,y,\n', WHOLE),
        ("TRACK_ID\tPATH\tDURATION\tTAGS\n1\ta.wav\t3.0\tx\n2\tb.wav\t3.0\ty\tx\n", TAGS),
        ('"clip_id"\t"x"\t"y"\t"mp3_path"\n"2"\t"1"\t"0"\t"a.wav"\n"6"\t"1"\t"1"\t"b.wav"\n', TAGS),
        ("file,start,group\na,1,0\nb,0,1\n", {"a.wav": "start", "b.wav": "group"}),
        ("a.wav,x\nb.wav,y\n", WHOLE),
        ("My list\n\nx\ta.wav\ny\tb.wav\n", WHOLE),
        ("a.wav x\nb.wav y\n", WHOLE),
        ('path,label\na.wav,"[1, 0]"\nb.wav,"[1, 1]"', {"a.wav": "0", "b.wav": "0;1"}),
        (json.dumps({"data": [{"wav": f, "labels": v} for f, v in WHOLE.items()]}), WHOLE),
        ("a.wav,x\nb.wav,x,y\n", TAGS),
        ("a.wav\t0.5\t1.0\tx\na.wav\t2.0\t2.75\ty\n", EVENTS),
        (lines(*({"file_name": f, "label": v} for f, v in WHOLE.items())), WHOLE),
        (
            json.dumps([{"audio": {"path": f}, "label": v} for f, v in WHOLE.items()], indent=1),
            WHOLE,
        ),
        (lines(*({"wav": f, "labels": v.split(";")} for f, v in TAGS.items())), TAGS),
        (
            lines(
                {"audio_filepath": "a.wav", "offset": 0.5, "duration": 0.5, "label": 0},
                {"audio_filepath": "a.wav", "offset": 2, "duration": None, "label": 1},
                {"audio_filepath": "b.wav", "duration": 2.96, "label": 1},
            ),
            {"a.wav@0.5-1": "0", "a.wav@2-3": "1", "b.wav": "1"},
        ),
    ],
    ids=range(19),
)
def test_a_manifest_needs_no_flag(text, expected):
    assert prepared({"m.txt": text}) == expected


def test_columns_by_range_and_by_number(capsys):
    text = "path,bird,w,x,y,z\na.wav,owl,0,1,0,0\nb.wav,jay,0,1,1,0\n"
    assert prepared({"m.csv": text}, label_column="w..z") == TAGS
    assert "label from 4 columns ('w' to 'z')" in capsys.readouterr().out
    assert prepared({"m.csv": "a,1,x\nb,2,y\n"}, path_column=1, label_column=3) == WHOLE


@pytest.mark.parametrize(
    "header", ["", "# Made today\n# YTID, start_seconds, end_seconds, positive_labels\n"]
)
def test_an_audioset_list_finds_cut_clips_and_whole_videos(header):
    rows = '--a, 30.000, 33.000, "/m/01,/t/dd02"\nb_1, 1.000, 2.000, "/m/01"\n'
    rows += "c, 0.000, 10.000, /t/dd02"
    files = "Y--a.wav", "b_1.flac", "c_0_10000.wav"
    expected = {"Y--a.wav": "/m/01;/t/dd02", "b_1.flac@1-2": "/m/01", "c_0_10000.wav": "/t/dd02"}
    assert prepared({"eval_segments.csv": header + rows}, files) == expected
    Path("class_labels_indices.csv").write_text('index,mid,display_name\n0,/m/01,"Hen, rooster"\n')
    assert prepared({"eval_segments.csv": header + rows}, files)["b_1.flac@1-2"] == "Hen, rooster"


def test_unknown_tags_reach_training_as_unknown():
    text = "path,y,x\na.wav,1,-1\nb.wav,?,1\nc.wav,0,0\n"
    for name in "abc":
        record(f"{name}.wav")
    Path("m.csv").write_text(text)
    config = tfloop.prepare_data(manifest="m.csv", output_dir="out", valid_fraction=0)
    assert "--mask_key=known" in config.read_text()
    source = tfloop.data.TFRecords("out/train-*", mask_key="known", class_names="out/classes.txt")
    found = dict(zip(source.ids, np.nan_to_num(source.labels, nan=-1).tolist()))
    assert found == {"a.wav": [-1, 1], "b.wav": [1, -1], "c.wav": [0, 0]}


def test_a_folder_loses_no_table_and_no_tag(caplog):
    tables = {
        "train.csv": "a.wav,x\nb.wav,x,y",
        "test.txt": "c.wav,y,x",
        "names.csv": "id,name\n1,x",
    }
    assert prepared(tables, [*TAGS, "c.wav"], manifest=".") == {**TAGS, "c.wav": "x;y"}
    assert "no tables of recordings: ./names.csv" in caplog.text


def test_a_manifest_for_each_split():
    files = [f"{split}/{name}" for split in ("train", "dev") for name in WHOLE]
    text = lines(*({"file_name": f, "label": v} for f, v in WHOLE.items()))
    tables = {"train/metadata.jsonl": text, "dev/metadata.jsonl": text, "README.txt": "Hello"}
    assert prepared(tables, files, "valid", manifest=".") == {"dev/a.wav": "x", "dev/b.wav": "y"}
    tables = {"my_train.csv": "path,label\na.wav,x\nb.wav,y", "test.tsv": "Label\tPath\nx\tc.wav"}
    assert prepared(tables, ["a.wav", "b.wav", "c.wav"], "test") == {"c.wav": "x"}
    assert len(prepared(tables, split="train", split_column="none")) == 3
    for name, text, message in [
        ("test.csv", "path\nc.wav", "test.csv lacks the label column"),
        ("other.csv", "path,label\nc.wav,x", "other.csv is not"),
        ("valid.csv", "path,label\ngone.wav,x", "line 2 of valid.csv"),
    ]:
        with pytest.raises(InputError, match=message):
            prepared({**tables, name: text})


def raven(*rows, more="Species"):
    """Raven writes each selection once for every view."""
    views = ("Waveform 1", "Spectrogram 1")
    body = (
        f"{n}\t{v}\t1\t{a}\t{b}\t0.0\t900.0\t{c}"
        for n, (a, b, c) in enumerate(rows, 1)
        for v in views
    )
    return "\r\n".join([f"{RAVEN}\t{more}", *body]) + "\r\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.Table.1.selections.txt", raven((0.5, 1, "x"), (2, 2.75, "y"))),
        ("a.txt", raven(("0,5", "1,0", "3.1\tx"), (2, 2.75, "9\ty"), more="Energy (dB FS)\tCall")),
        (
            "any.txt",
            raven((0.5, 1, "C:\\x\\a.wav\tx"), (2, 2.75, "\ty"), more="Begin Path\tAnnotation"),
        ),
        (
            "a.txt",
            "0.500000\t1.000000\tx\n\\\t100.0\t900.0\n1.5\t1.5\tpoint\n2.000000\t2.750000\ty\n",
        ),
        ("a_labels.txt", "0,500000\t1,000000\tx\r\n2,000000\t2,750000\ty\r\n"),
        ("a.wav.txt", "0.5\t1\tx\n2\t2.75\ty"),
    ],
    ids=range(6),
)
def test_an_annotators_table_finds_its_recording(name, text):
    assert prepared({name: text}) == EVENTS


def test_a_raven_table_over_several_files_counts_from_each():
    rows = (0.5, 1, "a.wav\t0.5000\tx"), (5, 5.75, "b.wav\t2.0000\ty")
    text = raven(*rows, more="Begin File\tFile Offset (s)\tAnnotation")
    assert prepared({"night.txt": text}) == {"a.wav@0.5-1": "x", "b.wav@2-2.75": "y"}
    across = raven(
        (2, 4, "a.wav\tb.wav\t2\t7"), more="Begin File\tEnd File\tFile Offset (s)\tPFC Pts"
    )
    found = prepared({"night.txt": across}, negatives=True)
    assert {name for name in found if found[name] == "event"} == {"a.wav@2-3", "b.wav@0-1"}
    over_three = raven((2, 7, "a.wav\tb.wav\t2"), more="Begin File\tEnd File\tFile Offset (s)")
    with pytest.raises(InputError, match=r"line 2.*one selection for each file"):
        prepared({"night.txt": over_three})
    with pytest.raises(InputError, match="File Offset"):
        prepared({"night.txt": text.replace("File Offset", "Delta Time")})


def test_a_folder_of_tables(caplog):
    files = [f"sound/{name}.wav" for name in ("may/1", "june/1", "june/1.2", "june/3")]
    tables = {"t/may/1.txt": "0\t1\t\n", "t/june/1.txt": "1\t3\t\n", "t/june/1.2.txt": ""}
    flags = {"manifest": "t", "audio_dir": "sound", "negatives": True, "negative_seconds": 3}
    assert prepared({**tables, "t/README.txt": "Hello"}, files, **flags) == {
        **{"may/1.wav@0-1": "event", "june/1.wav@1-3": "event"},
        **{"may/1.wav@1-3": "", "june/1.2.wav@0-3": ""},
    }
    assert "README.txt" in caplog.text and "no table: june/3.wav" in caplog.text
    with pytest.raises(InputError, match=r"No recording.*3\.1\.txt"):
        prepared({"t/june/3.1.txt": "0\t1\tx"}, files, **flags)


def test_events_are_the_joined_windows_and_go_through_prepare_again():
    random, names = np.random.default_rng(0), ["=owl()", "Hen, rooster"]
    rows = ["path,label"]
    for i in range(48):
        wave = support.tone(2 * (i % 3), 1000, random) * (i % 3 < 2) + random.normal(size=1000) / 99
        soundfile.write(f"{i}.wav", wave, support.RATE)
        rows.append(f'{i}.wav,"{[*names, ""][i % 3]}"')
    Path("m.csv").write_text("\n".join(rows))
    config = tfloop.prepare_data(manifest="m.csv", output_dir="data", label_separator="none")
    run = tfloop.Run.train(
        flagfile=config, model_dir="run", epochs=15, batch_size=8, jit_compile=False
    )
    wave = random.normal(size=5 * support.RATE) / 99
    for start, tone in ((1, 0), (3, 2)):
        wave[start * support.RATE :][: support.RATE] += support.tone(tone, support.RATE, random)
    for name in ("long/may/a.wav", "long/june/a.flac"):
        record(name, samples=wave, rate=support.RATE)

    windows = run.predict("long/may/a.wav", per_window=True)
    cuts = json.loads(Path("run/best/thresholds.json").read_text())["thresholds"]
    covered = np.zeros((2, len(wave) + 2), int)
    for span, scores in zip(np.rint(windows.spans * support.RATE).astype(int), windows.scores):
        covered[scores >= cuts, span[0] + 1 : span[1] + 1] = 1
    expected = {
        (names[c], *(edges / support.RATE))
        for c in (0, 1)
        for edges in np.flatnonzero(np.diff(covered[c])).reshape(-1, 2)
    }
    assert any(name == names[1] and a < 3.3 and b > 3.7 for name, a, b in expected)

    for kind, flags in (("raven", {}), ("audacity", {"audio_dir": "long"})):
        command = (
            "predict",
            "--model_dir=run",
            "--files=long",
            f"--events={kind}",
            f"--output={kind}",
        )
        job(*command)
        found = prepared({}, (), manifest=kind, negatives=True, **flags)
        for name, start, end in expected:
            (labels,) = (v for k, v in found.items() if k.endswith(f"may/a.wav@{start:g}-{end:g}"))
            assert name in labels
        with pytest.raises(InputError, match="may hold corrections"):
            job(*command)
    table = Path("raven/may/a.Table.1.selections.txt").read_text().splitlines()
    rows = list(csv.DictReader(table, delimiter="\t"))
    times = "Begin Time (s)", "End Time (s)"
    assert {(r["Annotation"].lstrip("'"), *(float(r[t]) for t in times)) for r in rows} == expected
    assert "\t=owl" not in "".join(table)


def test_tags_beside_a_column_of_text_need_the_flag_that_the_message_gives():
    tables = {"m.csv": "file,x,y,remark\na.wav,1,0,faint\nb.wav,1,1,\n"}
    with pytest.raises(InputError, match=r"give --label_column=x,y\. .* one of: remark"):
        prepared(tables)
    assert prepared(tables, label_column="x,y") == TAGS


@pytest.mark.parametrize(("row", "cell"), [("Total,3,1", "3"), ("d.wav,1,about 1", "about 1")])
def test_a_cell_that_spoils_one_of_a_few_tags_is_named(row, cell):
    text = f"file,x,y\na.wav,1,0\nb.wav,1,1\nc.wav,1,0\n{row}\n"
    with pytest.raises(InputError, match=f"line 5: '{cell}' in the column '.' is no mark"):
        prepared({"m.csv": text})


def test_the_encoding_may_be_given_for_a_folder_without_a_manifest():
    for name in ("сова/a.wav", "сова/b.wav", "сыч/c.wav", "сыч/d.wav"):
        record(f"in/{name}")
    Path("in/testing_list.txt").write_bytes("сыч/c.wav".encode("cp1251"))
    job("prepare", "--audio_dir=in", "--encoding=cp1251", "--output_dir=out", "--valid_fraction=0")
    assert [each.id for each in load("test")] == ["сыч/c.wav"]
