"""Let a Trainer treat the meta device as its accelerator. Nothing here is undone, so use a new process."""

from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from torch import _meta_registrations
from torch._decomp import global_decomposition_table

from lightning_dp.comm.streams import Job

META = torch.device("meta")
_COMPOSITES = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
_library = torch.library.Library("aten", "IMPL", "Meta")


class MetaAccelerator(CPUAccelerator):
    def setup_device(self, device: torch.device) -> None:
        pass

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [META] * devices


class _CallersLane:
    """As on a GPU, the caller's thread launches the work."""

    def submit(self, job: Job) -> Job:
        with torch.no_grad():
            job()
        return tuple


def replace(name: str, value: Any) -> None:
    """It raises if there is nothing of that name."""
    patch(name, value).start()


def install() -> None:
    # The CPU's streams and events do nothing.
    vars(torch)["meta"] = SimpleNamespace(**vars(torch.cpu), get_rng_state=lambda _: torch.get_rng_state())
    replace("torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh", lambda _: META)
    replace("lightning.pytorch.strategies.Strategy.teardown", lambda _: None)  # it moves weights to the CPU
    loop = "lightning.pytorch.loops.training_epoch_loop._TrainingEpochLoop"
    replace(f"{loop}._broadcast_sigterm_tensor", lambda _: None)  # stock strategies read it from the device
    replace("torch.optim.adam._device_dtype_check_for_fused", lambda *_, **__: None)
    fsdp = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
    replace(f"{fsdp}.FSDPParamGroup._validate_no_meta_params", lambda _: None)
    for module in ("loop.checkpointing", "strategies.ddp", "strategies.zero", "strategies.fsdp2"):
        replace(f"lightning_dp.{module}.has_meta_tensors", lambda _: False)
    replace("lightning_dp.comm.transport.open_work_queue", lambda _: _CallersLane())
    replace("lightning_dp.checkpoint.folder_writer._copied", lambda part: part)
    _use_compiled_kernels()


def _use_compiled_kernels() -> None:
    """Those written in Python take ten times as long as a launch on a GPU, and would hide all else."""
    _meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    tables = global_decomposition_table
    for op, kernel in {**tables["pre_autograd"], **tables["post_autograd"], **tables["meta"]}.items():
        if isinstance(op, torch._ops.OpOverload) and not _is_compiled(op.name()):
            _library.impl(op, kernel)


def _is_compiled(name: str) -> bool:
    keys = ("Meta", *(f"Composite{kind}" for kind in _COMPOSITES))
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)
