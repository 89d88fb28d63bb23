"""Reads the cluster that the environment describes, without importing TensorFlow."""

import dataclasses
import json
import os

from tfloop.cluster import slurm
from tfloop.errors import InputError

_TF_CONFIG_FORM = (
    '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The processes of a cluster, and which of them this process is.

    Attributes:
        jobs: The processes' `host:port` addresses by job. As in TF_CONFIG, a job is a role here:
            "chief" or "worker".
        job: The job that this process belongs to.
        index: This process's number within its job.
        step: The Slurm job step that describes the cluster, or None if TF_CONFIG does.
    """

    jobs: dict[str, list[str]]
    job: str
    index: int
    step: slurm.Step | None = None

    @property
    def addresses(self) -> list[str]:
        """The addresses of all processes."""
        return [address for job_addresses in self.jobs.values() for address in job_addresses]

    @property
    def address(self) -> str:
        """The address on which this process listens."""
        return self.jobs[self.job][self.index]

    @property
    def is_chief(self) -> bool:
        """Whether this process is the chief. If no job is called "chief", worker 0 is."""
        return self.index == 0 and (self.job == "chief" or not self.jobs.get("chief"))


def described_cluster() -> Cluster | None:
    """Returns the cluster that TF_CONFIG or else Slurm describes, or None for a lone process."""
    tf_config = os.environ.get("TF_CONFIG", "")
    if tf_config.strip() not in ("", "{}"):
        cluster = _read_tf_config(tf_config)
        return cluster if len(cluster.addresses) > 1 else None
    step = slurm.read_step(os.environ)
    if not step:
        return None
    return Cluster(jobs={"worker": step.addresses}, job="worker", index=step.index, step=step)


def _read_tf_config(text: str) -> Cluster:
    """Parses the JSON of TF_CONFIG, or raises an InputError that shows its proper form."""
    try:
        config = json.loads(text)
        cluster = Cluster(
            jobs=config["cluster"], job=config["task"]["type"], index=int(config["task"]["index"])
        )
        _check_cluster(cluster)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = str(error)
        if isinstance(error, KeyError):
            cause += " is missing"
        raise InputError(f"TF_CONFIG is not valid: {cause}. Its form: {_TF_CONFIG_FORM}") from error
    return cluster


def _check_cluster(cluster: Cluster) -> None:
    """Raises a ValueError for an unknown job, an index out of range or an address with no port."""
    if set(cluster.jobs) - {"chief", "worker"}:
        raise ValueError("the only jobs that tfloop knows are chief and worker")
    if not 0 <= cluster.index < len(cluster.jobs.get(cluster.job, ())):
        raise ValueError(f"there is no {cluster.job} with index {cluster.index}")
    for address in cluster.addresses:
        _, _, port = address.rpartition(":")
        if not port.isdigit():
            raise ValueError("each job needs a list of host:port addresses")
