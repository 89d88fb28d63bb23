"""Reads the cluster that a Slurm job step describes in its environment variables.

In this module a *task* is Slurm's word for one process of a job step.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping

from tfloop.errors import InputError

# Slurm numbers its batch, extern and interactive steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

# Ports are taken below Linux's ephemeral range. A step gets a slot: a run of consecutive ports,
# one for each task on a node. The strides keep the slots of a job's steps and restarts far apart.
_FIRST_PORT = 10_000
_SLOTS = 1373
_PORTS_IN_A_SLOT = 16
_STEP_STRIDE = 101
_RESTART_STRIDE = 211

_HOSTLIST_ENTRY = re.compile(r"(?:[^,\s\[]|\[[^\]]*\])+")  # It ends at a comma outside brackets.
_IN_BRACKETS = re.compile(r"\[([^\]]*)\]")
_COUNT_AND_REPEATS = re.compile(r"(\d+)(?:\(x(\d+)\))?")


@dataclasses.dataclass(frozen=True)
class Step:
    """A Slurm job step (one call of srun) of several tasks (processes), as one task sees it.

    Attributes:
        addresses: The `host:port` address of each task.
        index: This task's number among all tasks.
        local_index: This task's number among those on its node.
        local_tasks: How many tasks there are on its node.
        gpus_bound: Whether Slurm shows each task only the GPUs that are meant for it.
    """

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
        """Returns the numbers of the GPUs that this task is to use, given how many it can see.

        The tasks of a node take equal shares. A task takes all that it sees if Slurm has bound
        GPUs to tasks, or if there are too few to share out.
        """
        if self.gpus_bound or visible < self.local_tasks:
            return range(visible)
        share = visible // self.local_tasks
        return range(self.local_index * share, (self.local_index + 1) * share)


def read_step(env: Mapping[str, str]) -> Step | None:
    """Returns the Slurm job step that this process is a task of.

    It returns None outside srun, for a step of one task, and in the shell of `srun --pty`.

    Args:
        env: The process's environment variables.

    Raises:
        InputError: If Slurm's variables are missing or do not fit together.
    """
    try:
        return _read_step(env)
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"Slurm's variables do not describe a cluster ({error!r}). Start the tasks with srun, "
            "or set TF_CONFIG."
        ) from error


def _read_step(env: Mapping[str, str]) -> Step | None:
    """Returns the Slurm job step of this process, or None if it is not one of several tasks.

    A variable that is missing or wrong raises a KeyError, a ValueError or an IndexError.
    """
    launched = _launched_by_srun(env)
    tasks = int(_first_nonempty(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)
    if not launched or tasks < 2 or _in_interactive_shell(env):
        return None
    hostlist = _first_nonempty(env, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    hosts = expand_hosts(hostlist)
    counts = _parse_task_counts(env.get("SLURM_STEP_TASKS_PER_NODE") or env["SLURM_TASKS_PER_NODE"])
    task_locations: list[tuple[int, int]] = []  # Each task's node, and its number on that node.
    for node, count in enumerate(counts):
        task_locations += [(node, local_index) for local_index in range(count)]
    if len(hosts) != len(counts) or len(task_locations) != tasks:
        raise ValueError(f"{tasks} tasks do not fit {counts} on {len(hosts)} nodes")
    if "SLURM_NODEID" in env and "SLURM_LOCALID" in env:  # These are right for any --distribution.
        index = task_locations.index((int(env["SLURM_NODEID"]), int(env["SLURM_LOCALID"])))
    else:
        index = int(env["SLURM_PROCID"])
    first_port = _first_port(env)
    addresses = [
        f"{hosts[node]}:{first_port + local_index}" for node, local_index in task_locations
    ]
    this_node, this_local_index = task_locations[index]
    return Step(
        addresses=addresses,
        index=index,
        local_index=this_local_index,
        local_tasks=counts[this_node],
        gpus_bound=_gpus_bound(env),
    )


def _first_nonempty(env: Mapping[str, str], *names: str) -> str:
    """Returns the value of the first of these variables that is not empty, or else ""."""
    for name in names:
        if env.get(name):
            return env[name]
    return ""


def _step_id(env: Mapping[str, str]) -> str:
    return _first_nonempty(env, "SLURM_STEP_ID", "SLURM_STEPID")


def _launched_by_srun(env: Mapping[str, str]) -> bool:
    """Tells whether srun started this process, as a task of an ordinary Slurm job step.

    That is false in a batch script, which sees the job's count of tasks but is a single process.
    """
    step_id = _step_id(env)
    if step_id:
        return int(step_id) < _FIRST_SPECIAL_STEP
    return "SLURM_STEP_NUM_TASKS" in env


def _first_port(env: Mapping[str, str]) -> int:
    """Returns the port of each node's first task. The node's other tasks take the next ones.

    Unless TFLOOP_PORT sets it, it follows from the numbers of the job, the step and the restart.
    So all tasks compute the same port, and other jobs on the node are unlikely to have it too.
    """
    job_id = int(_first_nonempty(env, "SLURM_JOB_ID", "SLURM_JOBID"))
    step_id = int(_step_id(env) or 0)
    restarts = int(env.get("SLURM_RESTART_COUNT", 0))
    if env.get("TFLOOP_PORT"):
        return int(env["TFLOOP_PORT"])
    slot = (job_id + _STEP_STRIDE * step_id + _RESTART_STRIDE * restarts) % _SLOTS
    return _FIRST_PORT + slot * _PORTS_IN_A_SLOT


def _in_interactive_shell(env: Mapping[str, str]) -> bool:
    """Tells whether this process was started from the shell of `srun --pty`.

    The other Slurm tasks then do not run it, so there is no cluster. Slurm job steps that are
    started from that shell inherit SLURM_PTY_PORT, but not its terminal.
    """
    started_by_srun_itself = env.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" not in env or started_by_srun_itself:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _gpus_bound(env: Mapping[str, str]) -> bool:
    """Tells whether Slurm shows each task only the GPUs that are meant for it.

    Asking for GPUs per task implies such a binding. An explicit binding, `none` too, overrules it.
    """
    binding = env.get("SLURM_GPU_BIND", "")
    tres_binding = re.search(r"gpu:([^+]*)", env.get("SLURM_TRES_BIND", ""))
    if tres_binding:
        binding = tres_binding[1]
    kinds = set(binding.split(",")) - {"verbose", ""}
    if kinds:
        return "none" not in kinds
    return "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def expand_hosts(hostlist: str) -> list[str]:
    """Returns the hosts of a list such as `r[1-2]n[09-11,20]-ib,login`, in Slurm's order."""
    hosts = []
    for entry in _HOSTLIST_ENTRY.findall(hostlist):
        choices = []
        for index, part in enumerate(_IN_BRACKETS.split(entry)):
            was_in_brackets = index % 2 == 1
            choices.append(_expand_ranges(part) if was_in_brackets else [part])
        hosts += ["".join(parts) for parts in itertools.product(*choices)]
    return hosts


def _expand_ranges(ranges: str) -> list[str]:
    """Expands a text such as `09-11,20` into its numbers, which keep their leading zeros."""
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            numbers.append(str(number).zfill(len(first)))
    return numbers


def _parse_task_counts(text: str) -> list[int]:
    """Returns each node's number of tasks. For example, `2(x3),1` gives [2, 2, 2, 1]."""
    counts = []
    for count, repeats in _COUNT_AND_REPEATS.findall(text):
        counts += [int(count)] * int(repeats or 1)
    return counts
