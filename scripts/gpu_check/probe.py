"""What this machine has. Run as a module, it is one rank of a trial job, and rank 0 prints a `Machine`."""

import json
import platform
import sys
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec

_OPTIONAL = ("deepspeed", "jsonargparse", "peft", "torchao", "torchdata", "transformers", "xdist")
PREFIX = "machine: "


@dataclass(frozen=True)
class Machine:
    description: str
    gpus: int
    simulated: bool
    missing: list[str]


def _run_rank(rank: int, world_size: int, store: str) -> None:
    import torch
    import torch.distributed as dist

    from tests import simulated_gpu
    from tests.support import hardware

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device.")
    hardware.accelerator = "cuda"
    backend = hardware.claim_device(rank, world_size)
    dist.init_process_group(init_method=store, rank=rank, world_size=world_size, **backend)
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    if total.item() != world_size:
        sys.exit(f"NCCL summed {world_size} ones to {total.item()}.")
    gpus, nccl = torch.cuda.device_count(), ".".join(map(str, torch.cuda.nccl.version()))
    description = (
        f"{gpus} x {torch.cuda.get_device_name()}, NCCL {nccl}, torch {torch.__version__}, "
        f"Lightning {metadata.version('lightning')}, Python {platform.python_version()}"
    )
    missing = [name for name in _OPTIONAL if not find_spec(name)]
    if rank == 0:
        print(PREFIX + json.dumps(asdict(Machine(description, gpus, simulated_gpu.is_installed(), missing))))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
