"""What workers receive from each other, and what the chief does, with 2, 4 and 8 on loopback.

The bytes are the kernel's counts for each worker's sockets. The workers rank and prefetch as those
with GPUs do. Each has 16 rows of a batch, and the validation data is the same for any number.
"""

import argparse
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
from typing import NamedTuple

import harness
import numpy as np

LABELS = 527
POSITIVES_PER_EXAMPLE = 2.4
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


class Cost(NamedTuple):
    """What one part of a run costs a worker."""

    bytes_received: float
    seconds: float
    cpu_seconds: float  # Of the main thread.


class Meter:
    """Measures the parts of a run on one worker. A part inside another counts for the outer one."""

    def __init__(self, exchange):
        self._exchange = exchange
        self._costs = {part: [] for part in PARTS.values()}
        self._is_measuring = False

    def wrap(self, method, part):
        """Returns `method`, which then adds the cost of each call to those of `part`."""

        def measured(*arguments, **keywords):
            if self._is_measuring:
                return method(*arguments, **keywords)
            self._is_measuring = True
            self._exchange.meet()
            bytes_before = bytes_received()
            time.sleep(_QUIET_SECONDS)
            start = time.perf_counter()
            cpu_start = time.thread_time()
            result = method(*arguments, **keywords)
            seconds = time.perf_counter() - start
            cpu_seconds = time.thread_time() - cpu_start
            self._costs[part].append(Cost(bytes_received() - bytes_before, seconds, cpu_seconds))
            time.sleep(_QUIET_SECONDS)
            self._is_measuring = False
            return result

        return measured

    def medians(self):
        """Returns each part's median cost. The first call is left out, since it also traces."""
        return {part: Cost(*np.median(costs[1:], axis=0)) for part, costs in self._costs.items()}


@functools.cache
def synthetic(examples):
    """Returns random inputs, and labels that are as sparse as AudioSet's."""
    random = np.random.default_rng(0)
    x = random.normal(size=(examples, 128)).astype("float32")
    y = random.random((examples, LABELS)) < POSITIVES_PER_EXAMPLE / LABELS
    return x, y.astype("float32")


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
    ReplicaGroup.on_host = False  # So that it takes the paths that it takes for a GPU.
    group = ReplicaGroup(strategy)
    meter = Meter(group.exchange)
    for name, part in PARTS.items():
        setattr(Controller, name, meter.wrap(getattr(Controller, name), part))

    with strategy.scope():
        layers = keras.layers
        hidden = [layers.Dense(256), layers.BatchNormalization(), layers.ReLU()]
        model = keras.Sequential([keras.Input([128]), *hidden, layers.Dense(LABELS)])
        options = {"model_dir": folder / "run", "log_interval": 5, "callbacks": [SingleSteps()]}
        task = tfloop.MultiLabel(LABELS)
        trainer = tfloop.Trainer(model, keras.optimizers.Adam(), task, **options)
    train = synthetic(ROWS_OF_A_WORKER * group.workers * STEPS_IN_AN_EPOCH)
    valid = tfloop.data.PerWorker(lambda epoch, context: validation_shard(context))
    trainer.fit(train, valid, epochs=EPOCHS, batch_size=ROWS_OF_A_WORKER * group.workers)
    (folder / f"{group.index}.json").write_text(json.dumps(meter.medians()))


def validation_shard(context):
    """Returns this worker's part of the validation data."""
    import tensorflow as tf

    rows = slice(context.input_pipeline_id, None, context.num_input_pipelines)
    x, y = synthetic(VALID_EXAMPLES)
    return tf.data.Dataset.from_tensor_slices((x[rows], y[rows])).batch(1024)


def costs_with(workers):
    """Runs a cluster on loopback. Returns each worker's costs by part, the chief's first."""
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
        return [read_costs(folder / f"{index}.json") for index in range(workers)]


def read_costs(path):
    """Returns the costs that `work` wrote, by part."""
    return {part: Cost(*numbers) for part, numbers in json.loads(path.read_text()).items()}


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
        for part, cost in chief.items():
            others_bytes = statistics.median(costs[part].bytes_received for costs in others)
            sizes = f"{cost.bytes_received / 1e3:>10,.1f}{others_bytes / 1e3:>10,.1f}"
            times = f"{1e3 * cost.seconds:>9,.1f}{1e3 * cost.cpu_seconds:>9,.1f}"
            print(f"  {part:<30}{sizes}{times}", flush=True)


if __name__ == "__main__":
    main()
