"""The `cluster` keys, checked."""

import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import Any

from gensocket._base import checks
from gensocket._base.errors import UsageError

_MAX_REPLICAS = 4096
_MAX_PREFETCH = 256


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See conf/cluster/ray.yaml."""

    address: str | None = None
    replicas: int | None = None
    cpus: float | None = None
    gpus: float | None = None
    prefetch: int = 2
    max_lead: int = 32
    timeout: float = 10

    def __post_init__(self) -> None:
        if self.replicas is not None:
            checks.whole("cluster.replicas", self.replicas, most=_MAX_REPLICAS)
        checks.whole("cluster.prefetch", self.prefetch, most=_MAX_PREFETCH)
        checks.whole("cluster.max_lead", self.max_lead)
        if not 2 <= checks.seconds("cluster.timeout", self.timeout) < math.inf:
            raise UsageError(f"cluster.timeout must be 2 seconds or more, not {self.timeout!r}.")
        _check_share("cluster.cpus", self.cpus)
        _check_share("cluster.gpus", self.gpus)
        if self.address not in (None, "auto"):
            self.host_and_port()

    @classmethod
    def read(cls, node: Any) -> "Settings":
        keys = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(node, dict) or not node.keys() <= set(keys):
            raise UsageError(
                f"Cannot read cluster: {node!r}. Write cluster=ray. Its keys are {', '.join(keys)}."
            )
        return cls(**node)

    def host_and_port(self) -> tuple[str, int]:
        host, _, port = str(self.address).rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise UsageError(
                f"cluster.address must be auto or the head's host:port, not {self.address!r}. "
                "Run the command on a machine of the cluster: a ray:// client cannot share memory."
            )
        return host.strip("[]"), int(port)

    def count(self, gpus: int) -> int:
        """How many replicas to run, given the GPUs that they may use."""
        if self.replicas is not None:
            return self.replicas
        share = 1 if self.gpus is None else self.gpus
        if share == 0:
            return 1
        return max(1, gpus * int(1 / share) if share < 1 else gpus // int(share))

    def gpu_share(self, gpus: int) -> float:
        """Each replica's GPUs: unless set, the largest share of one that lets them all fit."""
        if self.gpus is not None:
            return self.gpus
        return 10_000 // math.ceil(self.count(gpus) / gpus) / 10_000 if gpus else 0


def _check_share(name: str, value: Any) -> None:
    if value is None:
        return
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value == 0 or 0.001 <= value <= 1 or (value > 1 and value % 1 == 0))):
        raise UsageError(f"{name} must be a whole number or a fraction of 1, not {value!r}.")
