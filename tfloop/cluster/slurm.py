"""The cluster that a Slurm job step describes in its environment."""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping

from tfloop.errors import InputError

# Slurm numbers its batch, extern and interactive steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
# Ports are taken below Linux's ephemeral range, in slots of 16 tasks a node.
_FIRST_PORT, _SLOTS, _SLOT_WIDTH = 10_000, 1373, 16


@dataclasses.dataclass(frozen=True)
class Step:
    """A job step of several tasks, as one of them sees it."""

    addresses: list[str]
    index: int
    local_index: int
    local_tasks: int
    gpus_bound: bool

    @property
    def hides_neighbours_gpus(self) -> bool:
        """Whether other tasks on this node may have GPUs that this task cannot reach."""
        return self.gpus_bound and self.local_tasks > 1

    def own_gpus(self, visible: int) -> range:
        """Which visible GPUs are this task's: all if Slurm bound them, else an equal share."""
        if self.gpus_bound or visible < self.local_tasks:
            return range(visible)
        share = visible // self.local_tasks
        return range(self.local_index * share, (self.local_index + 1) * share)


def read_step(env: Mapping[str, str]) -> Step | None:
    """The step that this process is a task of; None if it has nobody to wait for."""
    try:
        return _read_step(env)
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"Slurm's variables do not describe a cluster ({error!r}). Start the tasks with srun, "
            "or set TF_CONFIG."
        ) from error


def _read_step(env: Mapping[str, str]) -> Step | None:
    def either(*names: str) -> str:
        return next((env[name] for name in names if env.get(name)), "")

    step = either("SLURM_STEP_ID", "SLURM_STEPID")
    # A batch script sees the job's task count, but it is one process.
    launched = int(step) < _SPECIAL_STEPS if step else "SLURM_STEP_NUM_TASKS" in env
    tasks = int(either("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)
    if not launched or tasks < 2 or _in_interactive_shell(env):
        return None
    hosts = expand_hosts(either("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    counts = _task_counts(env.get("SLURM_STEP_TASKS_PER_NODE") or env["SLURM_TASKS_PER_NODE"])
    places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    if len(hosts) != len(counts) or len(places) != tasks:
        raise ValueError(f"{tasks} tasks do not fit {counts} on {len(hosts)} nodes")
    if "SLURM_NODEID" in env and "SLURM_LOCALID" in env:  # Right for any --distribution.
        index = places.index((int(env["SLURM_NODEID"]), int(env["SLURM_LOCALID"])))
    else:
        index = int(env["SLURM_PROCID"])
    slot = int(either("SLURM_JOB_ID", "SLURM_JOBID")) + 101 * int(step or 0)
    slot += 211 * int(env.get("SLURM_RESTART_COUNT", 0))
    port = int(env.get("TFLOOP_PORT") or _FIRST_PORT + slot % _SLOTS * _SLOT_WIDTH)
    node, local = places[index]
    return Step(
        addresses=[f"{hosts[n]}:{port + offset}" for n, offset in places],
        index=index,
        local_index=local,
        local_tasks=counts[node],
        gpus_bound=_gpus_bound(env),
    )


def _in_interactive_shell(env: Mapping[str, str]) -> bool:
    """Whether this runs in the shell of `srun --pty`, whose other tasks do something else.

    Steps that are started from that shell inherit SLURM_PTY_PORT, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _gpus_bound(env: Mapping[str, str]) -> bool:
    """An explicit binding, `none` too, overrules the one that GPUs per task imply."""
    binding = re.search(r"gpu:([^+]*)", env.get("SLURM_TRES_BIND", ""))
    stated = binding[1] if binding else env.get("SLURM_GPU_BIND", "")
    if kinds := set(stated.split(",")) - {"verbose", ""}:
        return "none" not in kinds
    return "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def expand_hosts(hostlist: str) -> list[str]:
    """The hosts of a list such as `r[1-2]n[09-11,20]-ib,login`, in Slurm's order."""
    hosts = []
    for entry in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", hostlist):
        parts = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        hosts += ["".join(choice) for choice in itertools.product(*choices)]
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        low, _, high = span.partition("-")
        numbers += [str(n).zfill(len(low)) for n in range(int(low), int(high or low) + 1)]
    return numbers


def _task_counts(text: str) -> list[int]:
    """`2(x3),1` is two tasks on each of three nodes, then one."""
    pairs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in pairs for _ in range(int(times or 1))]
