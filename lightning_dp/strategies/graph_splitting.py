"""Have `torch.compile` split a graph into parts of about a bucket, as it does under torch's DDP.

A compiled graph hands over all its gradients at once, when its backward ends. In one piece nothing would
overlap that backward, and stage 2 would hold every gradient. `torch._dynamo.config.optimize_ddp` rules it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch.nn.parallel import DistributedDataParallel

_FIRST_BUCKET_BYTES = 2**20  # Dynamo refuses a size below that of its own first part


@contextmanager
def splitting_graphs(bucket_bytes: int) -> Iterator[None]:
    """Dynamo looks for an active DDP module, and reads only its bucket size."""
    bucket_bytes = max(bucket_bytes, _FIRST_BUCKET_BYTES)
    ddp: Any = DistributedDataParallel
    usual, ddp._active_ddp_module = ddp._active_ddp_module, SimpleNamespace(bucket_bytes_cap=bucket_bytes)
    try:
        yield
    finally:
        ddp._active_ddp_module = usual
