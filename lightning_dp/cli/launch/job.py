"""What one host runs, and what each of its ranks is told."""

import ipaddress
import os
import socket
import sys
from dataclasses import dataclass

# By these Lightning would take another launcher's word for a rank's number.
_FOREIGN = ("SLURM_NTASKS", "TORCHELASTIC_", "JSM_NAMESPACE_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_")
_SRUN_HINT = "ignore:The `srun` command is available"


class LaunchError(Exception):
    """A failure whose message, of one line, tells the user all that is known."""


def say(message: str) -> None:
    """A closed terminal or pipe must not end the run."""
    try:
        sys.stderr.write(f"lightning-dp launch: {message}\n")
        sys.stderr.flush()
    except OSError:
        pass


def resolve(host: str) -> str:
    """The address behind a name, IPv4 if it has one."""
    try:
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))[4][0])
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"cannot resolve '{host}': {error}") from error


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


@dataclass(frozen=True)
class Job:
    replicas: int = 1
    """On this host. With none, the launcher only hosts the store."""
    replica_size: int = 1
    num_nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"
    max_restarts: int | None = None
    grace_period: float = 30.0

    @property
    def devices(self) -> int:
        return self.replicas * self.replica_size

    @property
    def numbers(self) -> range:
        """Of this host's replicas, among those of all hosts."""
        return range(self.node_rank * self.replicas, (self.node_rank + 1) * self.replicas)

    def ranks_of(self, replica: int) -> range:
        return range(replica * self.replica_size, (replica + 1) * self.replica_size)

    def environment(self, rank: int, incarnation: str, store: str, master: tuple[str, int]) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
        defaults = {}
        if self.devices > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        if is_loopback(self.address):
            defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        own = {
            "RANK": rank,
            "LOCAL_RANK": rank % self.devices,
            "NODE_RANK": self.node_rank,
            "LOCAL_WORLD_SIZE": self.devices,
            "WORLD_SIZE": self.devices * self.num_nodes,
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "LIGHTNING_DP_STORE": store,
            "LIGHTNING_DP_ADDRESS": self.address,
            "LIGHTNING_DP_NUM_NODES": self.num_nodes,
            "LIGHTNING_DP_REPLICA_SIZE": self.replica_size,
            "LIGHTNING_DP_INCARNATION": incarnation,
            # Lightning's defaults for a Trainer that names neither.
            "PL_TRAINER_DEVICES": self.devices,
            "PL_TRAINER_NUM_NODES": self.num_nodes,
            "PYTHONWARNINGS": ",".join(filter(None, (inherited.get("PYTHONWARNINGS"), _SRUN_HINT))),
        }
        return defaults | inherited | {name: str(value) for name, value in own.items()}
