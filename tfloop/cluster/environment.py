"""The cluster that the environment describes, read without TensorFlow."""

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
    """The jobs with their addresses, and this process's place among them."""

    jobs: dict[str, list[str]]
    job: str
    index: int
    step: slurm.Step | None = None

    @property
    def addresses(self) -> list[str]:
        return [address for group in self.jobs.values() for address in group]

    @property
    def is_chief(self) -> bool:
        return self.index == 0 and (self.job == "chief" or not self.jobs.get("chief"))


def described_cluster() -> Cluster | None:
    """From TF_CONFIG, else from Slurm; None if this process is alone."""
    if os.environ.get("TF_CONFIG", "").strip() not in ("", "{}"):
        cluster = _read_tf_config(os.environ["TF_CONFIG"])
        return cluster if len(cluster.addresses) > 1 else None
    step = slurm.read_step(os.environ)
    return Cluster({"worker": step.addresses}, "worker", step.index, step) if step else None


def _read_tf_config(text: str) -> Cluster:
    try:
        config = json.loads(text)
        cluster = Cluster(config["cluster"], config["task"]["type"], int(config["task"]["index"]))
        if set(cluster.jobs) - {"chief", "worker"}:
            raise ValueError("the only jobs that tfloop knows are chief and worker")
        if not 0 <= cluster.index < len(cluster.jobs.get(cluster.job, ())):
            raise ValueError(f"there is no {cluster.job} with index {cluster.index}")
        if not all(address.rpartition(":")[2].isdigit() for address in cluster.addresses):
            raise ValueError("each job needs a list of host:port addresses")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"TF_CONFIG is not valid: {cause}. Its form: {_TF_CONFIG_FORM}") from error
    return cluster
