"""The two ways in which we change what belongs to others, apart from Lightning's methods (`loop/hooks.py`).

`override_on` changes one object. `patch` changes a class or a module, and so the whole process, which is why
`PROCESS_WIDE` must list its target. Both raise if the target does not exist.
"""

from contextlib import ExitStack
from typing import Any

PROCESS_WIDE = {
    # From the first guard on a ZeRO parameter, and for good, since guards outlive a run.
    "Parameter.__new__": "`nn.Parameter(weight)` would refuse a guarded parameter.",
    "eager_transforms._wrap_for_grad": "`torch.func` would read a parameter past its guard.",
    "vmap._add_batch_dim": "So would `torch.vmap`.",
    # Likewise, but by `torch.library`: the `Negative` kernels of `aten::copy_` and of
    # `aten::_has_compatible_shallow_copy_type` catch reads below Python (`engine/interop/param_data.py`).
    # While ZeRO-3 parameters are in use and autograd is recording.
    "graph.disable_saved_tensors_hooks": "`torch.func.grad` would refuse to run under our hooks.",
    # During a run, and afterwards while a model stays sharded. NCCL's `send` and `recv` are for good.
    "ProcessGroup.*": "Users' collectives are counted and negotiated, so that they cannot deadlock.",
    # During a run.
    "autograd._engine_run_backward": "A backward that user code starts may raise on some ranks only.",
    "Metric._sync_dist": "The collectives of torchmetrics are negotiated.",
    "_LRCallback.on_train_batch_end": "`lr_find` follows the mean loss. It makes its callback in mid-run.",
    "BaseProcess.start": "Loader workers must survive a signal that is sent to the whole job.",
    "signal_handling._error_if_any_worker_fails": "torch would raise at any line when a worker dies.",
    "DTensor.*": "Under tensor parallelism, `.item()` of a partial sum must reduce it.",
    # During a step on a GPU, or during a run with `ScalingEfficiency`.
    "Stream.*": "The streams of user code are discovered, and waits are timed.",
    "Work.wait": "Waits are timed.",
    "AsyncCollectiveTensor.*": "Waits are timed.",
    "NeighbourSockets.shift": "Waits are timed.",
    # While `configure_model` runs under ZeRO-3 or FSDP2.
    "modeling_utils.caching_allocator_warmup": "transformers would reserve the whole model on the GPU.",
    "modeling_utils.safe_open": "The pages of a mapped checkpoint would stay resident until all is loaded.",
    # During one call of ours.
    "distributed.init_process_group": "Ranks that `torchrun` has restarted need unused keys in the store.",
    "distributed_c10d._process_group_name": "The ranks of a subgroup must derive the same name for it.",
    "distributed_c10d.ProcessGroupGloo": "`new_group` has no argument for the address to listen on.",
    "forkserver.connect_to_new_process": "Loader workers get a fork server that blocks signals.",
    "checkpoint_connector.get_filesystem": "Only a complete checkpoint counts as the last one.",
    "_CheckpointConnector._hpc_resume_path": "The same holds for the checkpoint of a requeued job.",
    # In a loader worker's own process.
    "signal_handling._set_worker_signal_handlers": "The worker ignores the job's signals.",
    "_DatasetKind.create_fetcher": "A persistent worker's random state is saved with checkpoints.",
}
"""Every target of `patch`, with the reason."""


def override_on(instance: object, name: str, value: Any, undo: ExitStack) -> None:
    """Shadow an attribute of one object until `undo` is closed. Its class stays as it is."""
    fields = vars(instance)
    if name in fields:
        undo.callback(fields.__setitem__, name, fields[name])
    else:
        require_attribute(instance, name)
        undo.callback(fields.pop, name, None)
    fields[name] = value


def patch(owner: Any, name: str, value: Any, undo: ExitStack | None) -> None:
    """Replace an attribute of a class or a module, until `undo` is closed or else for good."""
    label = owner.__name__.rpartition(".")[2]
    assert f"{label}.{name}" in PROCESS_WIDE or f"{label}.*" in PROCESS_WIDE, f"{label}.{name} is not listed"
    require_attribute(owner, name)
    if undo is not None and name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    elif undo is not None:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def require_attribute(owner: object, name: str) -> None:
    """Without this check, a rename in torch or Lightning would silently switch a safeguard off."""
    if not hasattr(owner, name):
        raise RuntimeError(
            f"lightning_dp needs `{getattr(owner, '__name__', type(owner).__name__)}.{name}`, which the "
            "installed version of torch or Lightning lacks. Install the versions that lightning_dp requires."
        )
