"""Clips per second from TFRecords into a model that costs next to nothing.

Beside tfloop stand a `tf.data` pipeline and the limit: one thread that only reads the windows'
bytes and makes floats of them. The files lie in the page cache.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import record_sets
from record_sets import BATCH, CLASSES, LAYOUTS

SECONDS = 1.5  # The length of a timed turn.
DELAY = 0.005  # What a read waits in the variant with slow storage, in seconds.


def training(paths, layout, source="tfloop", cores=None, delay=0):
    """Returns a turn that trains for about `SECONDS`, and gives the number of clips it took."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    ctypes.c_int.in_dll(ctypes.CDLL(None), "delay_microseconds").value = round(delay * 1e6)
    import keras

    import tfloop

    inputs = keras.Input(layout.window)
    model = keras.Model(inputs, keras.layers.Dense(CLASSES)(keras.layers.Flatten()(inputs[:, :1])))
    task = tfloop.MultiLabel(CLASSES, metrics=[])
    trainer = tfloop.Trainer(model, keras.optimizers.SGD(0.0), task, verbose=0, jit_compile=False)
    if source == "tfloop":
        data = tfloop.data.TFRecords(paths, **layout.flags)
        batch = BATCH
    else:
        data = record_sets.pipeline(paths, layout)
        batch = None
    next_steps = 20

    def turn():
        nonlocal next_steps
        steps = next_steps
        began = time.perf_counter()
        trainer.fit(data, epochs=trainer.epoch, steps_per_epoch=steps, batch_size=batch)
        # Enough steps that those prefetched between turns do not count for much.
        next_steps = max(round(steps * SECONDS / (time.perf_counter() - began)), 60)
        return steps * BATCH

    turn()  # The first traces the step, and the second settles the number of steps.
    turn()
    return turn


def plain_reads(paths, layout):
    """Returns a turn that only reads windows and makes floats of them, and gives their number."""
    stored = np.empty(layout.window, {"WAV": "i2", "frames": "u1"}.get(layout.form, "u4"))
    files = [os.open(path, os.O_RDONLY) for path in paths]
    random = np.random.default_rng(0)
    batch = np.empty((BATCH, *layout.window), "f4")
    room = os.path.getsize(paths[0]) - stored.nbytes

    def turn():
        places = random.integers(room, size=max(layout.clips, 8192)).tolist()
        for row, file, place in zip(itertools.cycle(batch), itertools.cycle(files), places):
            os.preadv(file, [stored], place)
            row[:] = stored
        return len(places)

    return turn


def lock_holding(paths, layout):
    """Returns a turn that gives one thread's clips a second, and its share of time in the GIL."""
    import tfloop
    from tfloop.data.loaders.loader import Request
    from tfloop.data.sampler import Placement
    from tfloop.data.tfrecords import loader_of

    request = Request(
        "train",
        BATCH,
        0,
        Placement(),
        task=None,
        num_classes=None,
        window=layout.window[0],
        stored=None,
    )
    loader = loader_of(tfloop.data.TFRecords(paths, **layout.flags), request, training=None)
    numbers = itertools.count()
    spy = Path(sys.executable).with_name("py-spy")

    def samples(which):
        """Returns how many of py-spy's samples, of the kind that a flag picks, are in loading."""
        with tempfile.NamedTemporaryFile("r") as stacks:
            flags = ["--format=raw", "--rate=300", "--duration=2", f"--output={stacks.name}", which]
            with subprocess.Popen([spy, "record", f"--pid={os.getpid()}", *flags], stdout=2) as run:
                while run.poll() is None:
                    loader.load(next(numbers))
            return sum(int(line.split()[-1]) for line in stacks if "load_rows" in line)

    def turn():
        first = next(numbers)
        began = time.perf_counter()
        while time.perf_counter() - began < SECONDS:
            last = next(numbers)
            loader.load(last)
        rate = (last - first) * BATCH / (time.perf_counter() - began)
        return rate, max(samples("--gil"), 1) / samples("--idle")

    return turn


def rates(results):
    """Prints and returns each variant's clips per second in each of its turns."""
    for name, turns in results.items():
        assert not isinstance(turns, str), f"{name}: {turns}"
    clip_rates = {
        name: [clips / seconds for clips, seconds in turns] for name, turns in results.items()
    }
    for name, values in clip_rates.items():
        print(f"  {name:<26}{harness.spread(values)}")
    return clip_rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    harness.print_machine()
    for name in args.layouts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TFLOOP_CACHE_DIR"] = f"{folder}/cache"
            os.environ["LD_PRELOAD"] = compiled(Path(__file__).with_name("slow_reads.c"), folder)
            measure(name, record_sets.write(folder, LAYOUTS[name]), args.rounds)


def compiled(source, folder):
    """Compiles a C file into a library that can be preloaded, and returns its path."""
    os.environ.pop("LD_PRELOAD", None)
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", f"{folder}/lib.so", "-ldl"], check=True)
    return f"{folder}/lib.so"


def measure(name, paths, rounds):
    """Times all the variants on one layout of records, and prints how they compare."""
    harness.case(name, "clips/s, median (least-most)")
    layout = LAYOUTS[name]
    case = (paths, layout)
    variants = {"tfloop": (training, *case), "one core": (training, *case, "tfloop", 1)}
    if layout.target:
        variants |= {"tf.data": (training, *case, "tf.data"), "plain reads": (plain_reads, *case)}
    if name == "10 s WAV":
        variants["5 ms a read"] = (training, *case, "tfloop", None, DELAY)
    clip_rates = rates(harness.race(variants, rounds))

    def ratio(ours, theirs):
        return statistics.median(a / b for a, b in zip(clip_rates[ours], clip_rates[theirs]))

    if layout.target:
        harness.verdict("tfloop / tf.data", ratio("tfloop", "tf.data"), layout.target)
        harness.verdict("tfloop / plain reads", ratio("tfloop", "plain reads"))
    harness.verdict("all cores / one core", ratio("tfloop", "one core"))
    if "5 ms a read" in clip_rates:
        harness.verdict("5 ms a read / local", ratio("5 ms a read", "tfloop"), 0.7)
    (turns,) = harness.race({"": (lock_holding, *case)}, 1).values()
    if isinstance(turns, str):
        print(f"  The serial share needs py-spy, and the right to trace a process: {turns}")
    else:
        (rate, share), _ = turns[0]
        harness.verdict("serial share", share)
        harness.verdict("bound on any number of cores, 1,000 clips/s", rate / share / 1000)


if __name__ == "__main__":
    main()
