"""Let ranks that `torchrun` has restarted find each other.

Its store outlives the workers, so a rank that is early reads the address of a dead peer, and fails or hangs.
The restart count cannot tell the attempts apart, since each node keeps its own.
"""

import os
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_NONCE_LENGTH = 16
_POLL_SECONDS = 0.01


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def init_on_unused_keys(
    backend: str, *, rank: int, world_size: int, timeout: timedelta | None, **kwargs: Any
) -> None:
    """`init_process_group`, in a part of the store that no earlier attempt has written to."""
    store, _, _ = next(
        dist.rendezvous("env://", rank, world_size, timeout=timeout or dist.default_pg_timeout)
    )
    own = dist.PrefixStore("lightning_dp", store)
    init_in_store(own, backend, rank=rank, world_size=world_size, timeout=timeout, **kwargs)


def init_in_store(
    store: dist.Store, backend: str, *, rank: int, world_size: int, timeout: timedelta | None, **kwargs: Any
) -> None:
    patience = timeout or dist.default_pg_timeout
    prefix = _announce_prefix(store, world_size, patience) if rank == 0 else _ask_for_prefix(store)
    dist.distributed_c10d.init_process_group(
        backend,
        store=dist.PrefixStore(prefix, store),
        rank=rank,
        world_size=world_size,
        timeout=timeout,
        **kwargs,
    )


def _ask_for_prefix(store: dist.Store) -> str:
    nonce = secrets.token_hex(_NONCE_LENGTH // 2)
    store.append("questions", nonce)  # type: ignore[attr-defined]
    prefix = store.get(nonce).decode()
    store.add(f"{prefix}/joined", 1)
    return prefix


def _announce_prefix(store: dist.Store, world_size: int, patience: timedelta) -> str:
    """Answer all questions, since those of earlier attempts look the same."""
    prefix, answered = secrets.token_hex(8), 0
    deadline = time.monotonic() + patience.total_seconds()
    while (missing := world_size - 1 - store.add(f"{prefix}/joined", 0)) > 0:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"{missing} of {world_size} ranks did not start within the timeout.")
        questions = store.get("questions").decode()
        for start in range(answered, len(questions), _NONCE_LENGTH):
            store.set(questions[start : start + _NONCE_LENGTH], prefix)
        answered = len(questions)
        time.sleep(_POLL_SECONDS)
    return prefix
