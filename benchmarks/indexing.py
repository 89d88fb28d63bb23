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
    """Returns a turn that indexes the files with an empty cache, and gives its CPU seconds."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    from tfloop.data import TFRecords

    def turn():
        with tempfile.TemporaryDirectory() as empty_cache:
            os.environ["TFLOOP_CACHE_DIR"] = empty_cache
            began = time.process_time()
            len(TFRecords(paths))
            return time.process_time() - began

    return turn


def parsing(paths):
    """Returns a turn that only reads and parses each record, and gives its CPU seconds."""
    import tensorflow as tf

    def turn():
        began = time.process_time()
        for path in paths:
            for record in tf.compat.v1.io.tf_record_iterator(path):
                tf.train.SequenceExample.FromString(record)
        return time.process_time() - began

    return turn


def report(results):
    """Prints each variant's times, and how tfloop on all cores compares with the other two."""
    cpu_seconds = {}
    wall_seconds = {}
    for variant, turns in results.items():
        cpu, wall = zip(*turns)
        cpu_seconds[variant] = cpu
        wall_seconds[variant] = wall
        print(f"  {variant:<26}{harness.spread(wall, 1)}; {harness.spread(cpu, 1)}")
    gain = median_ratio(wall_seconds["one core"], wall_seconds["tfloop"])
    harness.verdict("all cores / one core", gain)
    cost = median_ratio(cpu_seconds["tfloop"], cpu_seconds["parsing alone"])
    harness.verdict("CPU time, tfloop / parsing alone", cost)


def median_ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators))


def main():
    for name, layout in SETS.items():
        with tempfile.TemporaryDirectory() as folder:
            harness.case(name, "seconds, and CPU seconds")
            paths = record_sets.write(folder, layout)
            variants = {
                "tfloop": (indexing, paths),
                "one core": (indexing, paths, 1),
                "parsing alone": (parsing, paths),
            }
            results = harness.race(variants, 3)
        report(results)


if __name__ == "__main__":
    main()
