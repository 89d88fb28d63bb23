"""The time to index synthetic records, on one core and on all, beside only parsing them."""

import os
import statistics
import tempfile
import time

import harness
import record_sets

SETS = {
    "A million records of embeddings": record_sets.LAYOUTS["embeddings"]._replace(clips=10**6),
    "2 GB of 10 s WAV": record_sets.LAYOUTS["10 s WAV"]._replace(clips=6_248),
}


def indexing(paths, cores=None):
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    from tfloop.data import TFRecords

    def turn():
        with tempfile.TemporaryDirectory() as os.environ["TFLOOP_CACHE_DIR"]:
            began = time.process_time()
            len(TFRecords(paths))
            return time.process_time() - began

    return turn


def parsing(paths):
    """Only reads and parses each record, and notes nothing."""
    import tensorflow as tf

    def turn():
        began = time.process_time()
        for path in paths:
            for record in tf.compat.v1.io.tf_record_iterator(path):
                tf.train.SequenceExample.FromString(record)
        return time.process_time() - began

    return turn


def main():
    for name, layout in SETS.items():
        with tempfile.TemporaryDirectory() as folder:
            harness.case(name, "seconds, and CPU seconds")
            paths = record_sets.write(folder, layout)
            variants = {"tfloop": (indexing, paths), "one core": (indexing, paths, 1)}
            results = harness.race({**variants, "parsing alone": (parsing, paths)}, 3)
        for variant, turns in results.items():
            cpu, wall = zip(*turns)
            print(f"  {variant:<26}{harness.spread(wall, 1)}; {harness.spread(cpu, 1)}")
        ours, single, plain = results.values()
        gain = statistics.median(b[1] / a[1] for a, b in zip(ours, single))
        harness.verdict("all cores / one core", gain)
        cost = statistics.median(a[0] / b[0] for a, b in zip(ours, plain))
        harness.verdict("CPU time, tfloop / parsing alone", cost)


if __name__ == "__main__":
    main()
