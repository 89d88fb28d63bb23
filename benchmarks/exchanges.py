"""What workers receive from each other, and what the chief does, with 2, 4 and 8 on loopback.

The bytes are the kernel's counts for each worker's sockets. The workers rank and prefetch as those
with GPUs do. Each has 16 rows of a batch, and the validation data is the same for any number.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

LABELS = 527
VALID_EXAMPLES = 20_371
ROWS_OF_A_WORKER = 16
STEPS_IN_AN_EPOCH = 10
EPOCHS = 4
# The parts of a run, by the method of the loop's controller that does each.
PARTS = {
    "_run_block": "a step, with its block's end",
    "_agree": "a block's end",
    "_log": "a log",
    "_validate": "a validation",
    "_save": "a checkpoint",
}
_BYTES_RECEIVED_IN_TCP_INFO = 128  # The field's offset in Linux's struct.
# Around each part, so that no worker sends while another still counts its bytes.
_QUIET_SECONDS = 0.2


def bytes_received():
    """Returns how many bytes this process's open TCP sockets have received."""
    total = 0
    for path in Path("/proc/self/fd").iterdir():
        if not path.is_socket():
            continue
        with (
            contextlib.suppress(OSError),  # It is a socket of another kind.
            socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as connection,
        ):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", info, _BYTES_RECEIVED_IN_TCP_INFO)[0]
    return total


def metered(method, exchange, samples, busy):
    """Returns `method`, which then notes its bytes, seconds and the main thread's CPU seconds."""

    def run(*arguments, **keywords):
        if busy:  # It is inside another part.
            return method(*arguments, **keywords)
        busy.append(method)
        exchange.meet()
        bytes_before = bytes_received()
        time.sleep(_QUIET_SECONDS)
        start = np.array([time.perf_counter(), time.thread_time()])
        result = method(*arguments, **keywords)
        seconds = np.array([time.perf_counter(), time.thread_time()]) - start
        samples.append([bytes_received() - bytes_before, *seconds])
        time.sleep(_QUIET_SECONDS)
        busy.pop()
        return result

    return run


@functools.cache
def synthetic(examples):
    random = np.random.default_rng(0)
    x = random.normal(size=(examples, 128)).astype("float32")
    return x, np.float32(random.random((examples, LABELS)) < 2.4 / LABELS)  # As in AudioSet.


def work(folder):
    """Trains as one worker, and writes its median costs into the folder."""
    import keras

    import tfloop
    from tfloop.cluster.replica_group import ReplicaGroup
    from tfloop.loop.controller import Controller

    class SingleSteps(tfloop.Callback):
        def before_steps(self, trainer):
            return 1

    strategy = tfloop.make_strategy(cpu_replicas=1)
    ReplicaGroup.on_host = False
    group = ReplicaGroup(strategy)
    samples = collections.defaultdict(list)
    busy = []
    for name, part in PARTS.items():
        method = metered(getattr(Controller, name), group.exchange, samples[part], busy)
        setattr(Controller, name, method)

    with strategy.scope():
        layers = keras.layers
        hidden = [layers.Dense(256), layers.BatchNormalization(), layers.ReLU()]
        model = keras.Sequential([keras.Input([128]), *hidden, layers.Dense(LABELS)])
        options = {"model_dir": folder / "run", "log_interval": 5, "callbacks": [SingleSteps()]}
        task = tfloop.MultiLabel(LABELS)
        trainer = tfloop.Trainer(model, keras.optimizers.Adam(), task, **options)
    train = synthetic(ROWS_OF_A_WORKER * group.workers * STEPS_IN_AN_EPOCH)
    valid = tfloop.data.PerWorker(lambda epoch, context: own_validation_data(context))
    trainer.fit(train, valid, epochs=EPOCHS, batch_size=ROWS_OF_A_WORKER * group.workers)
    # The first of each also traces.
    costs = {part: np.median(found[1:], axis=0).tolist() for part, found in samples.items()}
    (folder / f"{group.index}.json").write_text(json.dumps(costs))


def own_validation_data(context):
    import tensorflow as tf

    rows = slice(context.input_pipeline_id, None, context.num_input_pipelines)
    x, y = synthetic(VALID_EXAMPLES)
    return tf.data.Dataset.from_tensor_slices((x[rows], y[rows])).batch(1024)


def costs_with(workers):
    """Returns each worker's costs, the chief's first."""
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(workers)]
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
        for server in servers:
            server.close()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = []
        for index in range(workers):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            process = subprocess.Popen(
                [sys.executable, __file__, "--work_in", folder],
                env={**os.environ, "TF_CONFIG": json.dumps(config)},
                stdout=stack.enter_context(open(folder / f"{index}.log", "w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(process.kill)
            processes.append(process)
        for index, process in enumerate(processes):
            if process.wait():
                raise SystemExit((folder / f"{index}.log").read_text())
        return [json.loads((folder / f"{index}.json").read_text()) for index in range(workers)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--work_in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work_in:
        work(args.work_in)
        return
    harness.print_machine()
    for workers in args.workers:
        columns = "kB received by the chief and by another worker; ms; the chief's CPU ms"
        harness.case(f"{workers} workers", columns)
        chief, *others = costs_with(workers)
        for part, (received, seconds, cpu_seconds) in chief.items():
            theirs = statistics.median(costs[part][0] for costs in others)
            sizes = f"{received / 1e3:>10,.1f}{theirs / 1e3:>10,.1f}"
            print(
                f"  {part:<30}{sizes}{1e3 * seconds:>9,.1f}{1e3 * cpu_seconds:>9,.1f}", flush=True
            )


if __name__ == "__main__":
    main()
