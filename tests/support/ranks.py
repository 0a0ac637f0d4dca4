"""Run a function on ranks forked from this interpreter, which takes a fraction of a second."""

import faulthandler
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import simulated_gpu
from tests.support import hardware, sequences


class RankError(Exception):
    """Holds the tracebacks of all ranks that failed."""


def run_ranks(world_size, function, *args, deadline=90, lost=(), **kwargs):
    """Each rank's result. `world_size=None` runs one process with no process group.

    The ranks in `lost` are expected to die or freeze: they are not waited for, and their result is None.
    """
    if world_size and hardware.ranks(world_size) < world_size:
        pytest.skip(f"needs {world_size} ranks")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def main(rank):
            os.chdir(folder)
            sequences.launched.clear()
            faulthandler.dump_traceback_later(deadline - 1, file=2)
            try:
                if world_size is not None:
                    os.environ["LOCAL_RANK"] = str(rank)
                    store = dist.FileStore(str(folder / "store"), world_size)
                    timeout = timedelta(seconds=deadline)
                    backend = hardware.claim_device(rank, world_size)
                    dist.init_process_group(
                        store=store, rank=rank, world_size=world_size, timeout=timeout, **backend
                    )
                result = function(*args, **kwargs)
                simulated_gpu.finish()
                torch.save(result, folder / f"{rank}.result")
            except BaseException:
                (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
            torch.save(dict(sequences.launched), folder / f"{rank}.partial")
            (folder / f"{rank}.partial").rename(folder / f"{rank}.collectives")
            os._exit(0)

        ranks = range(world_size or 1)
        processes = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in ranks]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            for process in processes:
                process.start()
        end = time.monotonic() + deadline
        awaited = [rank for rank in ranks if rank not in lost]
        for rank in awaited:
            processes[rank].join(max(0, end - time.monotonic()))
        hung = [rank for rank in awaited if processes[rank].is_alive()]
        for process in processes:
            process.kill()
            process.join()
        errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
        assert not hung, f"ranks {hung} hung\n{errors}"
        sequences.assert_same_order({path.stem: torch.load(path) for path in folder.glob("*.collectives")})
        if errors or any(processes[rank].exitcode for rank in awaited):
            raise RankError(errors or f"exit codes {[process.exitcode for process in processes]}")
        return [
            None if rank in lost else torch.load(folder / f"{rank}.result", "cpu", weights_only=False)
            for rank in ranks
        ]
