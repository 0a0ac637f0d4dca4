"""What is trained, and what goes wrong. Imports nothing heavy."""

from dataclasses import dataclass

HOSTS, REPLICAS_A_HOST, MIN_REPLICAS = 2, 2, 2
REPLICAS = HOSTS * REPLICAS_A_HOST
TOLERANCE = 0.03


@dataclass(frozen=True)
class Recipe:
    steps: int = 1200
    kills: int = 20
    partition_seconds: int = 10
    heartbeat_timeout: int = 3
    hang_seconds: int = 90
    seed: int = 1
