"""TFRecords in object storage: finding them, streaming them, and their shuffle."""

import json

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from support import RATE, example, job, loader, write_records

import tfloop
from tfloop import InputError, RunError, storage
from tfloop.data import TFRecords, paths
from tfloop.data.loaders import read_ahead
from tfloop.data.readers import bucket as bucket_reader
from tfloop.data.sampler import BlockShuffle, Placement, Sampler

CLIPS, FILES, BATCH = 1600, 4, 32
FLAGS = {"sample_rate": RATE, "window_seconds": 0.025}


@pytest.fixture
def shards(bucket, tmp_path, monkeypatch):
    """Sorted by class, and four times the buffer, in blocks of four. Samples tell their clip."""
    for file, numbers in enumerate(np.arange(CLIPS).reshape(FILES, -1).tolist()):
        records = [example(audio=np.full(250, i / 2048), label=i // 100) for i in numbers]
        path = write_records(tmp_path / "data" / f"{file}.tfrecord", records)
        storage.upload(tmp_path / path, f"{bucket}/data/{file}.tfrecord")
    for name, size in {"BUFFER": 400 << 10, "_LEAST_BLOCK": 4096, "_MOST_BLOCK": 4096}.items():
        monkeypatch.setattr(bucket_reader, name, size)
    monkeypatch.setattr(read_ahead, "_MOST_BUNDLED", 2)
    return f"{bucket}/data"


def numbers_in(x):
    return (x[:, 0] * 2048).astype(int)


def downloads(proxy):
    return [request for request in proxy.log if request.range and ".tfrecord" in request.path]


@given(st.integers(1, 500), st.integers(1, 40), st.integers(1, 9), st.integers(1, 64))
def test_a_block_shuffle_is_a_permutation_that_follows_from_the_seed(size, batch, block, at_once):
    def lap(number):
        sampler = Sampler(size, batch, 3, blocks=BlockShuffle(block, at_once))
        batches = range(number * sampler.batches, (number + 1) * sampler.batches)
        return np.concatenate([sampler.examples(n) for n in batches]).tolist()

    assert sorted(lap(0)) == sorted(lap(1)) == list(range(size)) and lap(1) == lap(1)


def test_a_block_shuffle_mixes_sorted_classes_nearly_as_a_full_one_does():
    """As for 32 GB of 10 s clips in 50 classes."""

    def variety(blocks):
        sampler = Sampler(100_000, 64, 0, blocks=blocks)
        return [len(set(sampler.examples(n) // 2000)) for n in range(sampler.batches - 1)]

    ours, full = variety(BlockShuffle(13, 129)), variety(None)
    assert np.mean(ours) > 0.85 * np.mean(full) and min(ours) > 0.5 * np.mean(full)


def test_folders_and_globs_in_a_bucket(bucket):
    for name in ("a.tfrecord", "b.tfrecord", "deep/c.tfrecord", ".hidden.tfrecord", "notes.txt"):
        storage.write(f"{bucket}/set/{name}", b"x")
    storage.write(f"{bucket}/set2/d.tfrecord", b"x")
    a, b, c = (f"{bucket}/set/{name}.tfrecord" for name in ("a", "b", "deep/c"))
    for pattern in ("set", "set/", "set/**/*.tfrecord", "se[t]"):
        assert paths.expand(f"{bucket}/{pattern}") == [a, b, c]
    assert paths.expand(f"{b},{bucket}/set/[a].tfrecord") == [b, a]
    with pytest.raises(InputError, match=r"set/\*\.gz matches no file\.$"):
        paths.expand(f"{bucket}/set/*.gz")


def test_streaming_downloads_each_block_once_a_pass_and_holds_few(shards, proxy):
    opened = loader(TFRecords(shards, **FLAGS), "train", BATCH, 0).inner
    seen, held = [], []
    proxy.log.clear()
    for x in support.read_ahead(opened, CLIPS // BATCH):
        seen.append(numbers_in(x))
        held.append(len(opened.reader._blocks))
    assert sorted(np.concatenate(seen)) == list(range(CLIPS))
    assert np.mean([len(set(numbers // 100)) for numbers in seen]) > 12  # A full shuffle has 14.
    assert max(held) < 130 and CLIPS // 4 <= len(downloads(proxy)) <= CLIPS // 4 + 50


def test_workers_download_their_own_blocks_through_faults(shards, proxy):
    source = TFRecords(shards, **FLAGS)
    whole = loader(source, "train", BATCH, 0).sampler
    opened = loader(source, "train", BATCH, 0, Placement(4, 1, 1)).inner
    proxy.log.clear()
    for fault in ("throttle", "cut", "drop"):
        proxy.fail(fault, times=3, method="GET")
    for number, x in enumerate(support.read_ahead(opened, CLIPS // BATCH)):
        assert numbers_in(x).tolist() == whole.examples(number)[8:16].tolist()
    assert sum(request.fault is not None for request in proxy.log) == 9
    assert len(downloads(proxy)) < 0.4 * CLIPS / 4


def test_a_set_that_fits_is_downloaded_once_and_shuffled_as_on_a_disk(shards, proxy, tmp_path):
    remote, local = (
        loader(TFRecords(f"{place}/0.tfrecord", **FLAGS).split(0.5)[0], "train", BATCH, 0)
        for place in (shards, tmp_path / "data")
    )
    proxy.log.clear()
    for number in range(20):
        np.testing.assert_array_equal(remote.load(number).x, local.load(number).x)
    assert len(downloads(proxy)) == 200 / 4


def test_balanced_compressed_and_replaced_objects(shards, tmp_path):
    balanced = loader(TFRecords(shards, balance=True, **FLAGS), "train", BATCH, 0)
    assert numbers_in(balanced.load(0).x).tolist() == balanced.sampler.examples(0).tolist()
    packed = write_records(tmp_path / "packed", [example(audio=[0.5, 0.25], label=1)], "GZIP")
    for file in range(FILES):
        storage.upload(tmp_path / packed, f"{shards}/{file}.tfrecord")
    assert loader(TFRecords(shards)).load(0).x.tolist() == [[0.5, 0.25]] * FILES
    with pytest.raises(RunError, match="has changed during the run"):
        balanced.load(1)


@pytest.mark.slow
def test_a_run_keeps_its_batches_when_its_data_moves(shards, tmp_path):
    def train(folder, data, epochs):
        flags = [
            f"--model={support.TINY}:build",
            f"--model_dir={tmp_path / folder}",
            "--nojit_compile",
        ]
        flags += [
            f"--sample_rate={RATE}",
            "--batch_size=64",
            "--steps_per_epoch=3",
            "--schedule=constant",
        ]
        job("train", *flags, f"--train_files={data}", f"--epochs={epochs}")

    train("stays", shards, 2)
    train("moves", shards, 1)
    train("moves", tmp_path / "data", 2)
    support.assert_same_run(tmp_path / "moves", tmp_path / "stays")
    assert json.loads((tmp_path / "moves" / "data.json").read_text())["shuffle"] == [4, 99]


def test_every_command_with_all_in_a_bucket(bucket, proxy, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for i in range(20):
        (folder := tmp_path / "sounds" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{i}.wav").write_bytes(support.wav_bytes(support.tone(i % 2, 900, random)))
    storage.upload(folder / "1.wav", f"{bucket}/new/1.wav")
    tfloop.prepare_data(audio_dir=tmp_path / "sounds", output_dir=f"{bucket}/data")
    assert f"--flagfile={bucket}/data/data.cfg" in job("describe", f"--files={bucket}/data")
    monkeypatch.setenv("TFLOOP_CACHE_DIR", str(tmp_path / "cache"))
    flags = {"model": f"{support.TINY}:build", "epochs": 1, "jit_compile": False}
    run = tfloop.Run.train(flagfile=f"{bucket}/data/data.cfg", model_dir=f"{bucket}/run", **flags)
    assert not list((tmp_path / "cache").glob("*.npz"))  # Nothing was scanned.
    figures = run.evaluate(f"{bucket}/data/valid-*", resamples=2)
    assert figures["loss"] == pytest.approx(run.history[0]["val_loss"], abs=1e-6)
    remote, local = run.predict(f"{bucket}/new"), run.predict(folder / "1.wav")
    assert remote.ids == [f"{bucket}/new/1.wav"] and (remote.scores == local.scores).all()
