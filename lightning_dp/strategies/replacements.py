"""What to use in place of the arguments of Lightning's strategies that ours do not have."""

import re
from collections.abc import Collection

_CODECS = "use `compression`, such as 'bf16' or 'powersgd'"
_FROM_TRAINER = "choose devices with `Trainer(devices=...)`"
_WHOLE_WORLD = "all ranks form one data-parallel group"
_LEARNED_ORDER = "buckets follow the order in which gradients arrive; size them with `bucket_cap_mb`"

OF_DDP = {
    **dict.fromkeys(("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper"), _CODECS),
    "model_averaging_period": "use `DiLoCoStrategy(sync_every=..., outer_lr=1, outer_momentum=0)`",
    **dict.fromkeys(("device_ids", "output_device"), _FROM_TRAINER),
    "dim": "each rank gets whole batches from its own data loader",
    "init_sync": "rank 0's weights are always broadcast at the start",
    **dict.fromkeys(("process_group", "device_mesh"), _WHOLE_WORLD),
    "mixed_precision": "use `Trainer(precision=...)`",
    **dict.fromkeys(
        ("delay_all_reduce_named_params", "param_to_hook_all_reduce", "bucket_cap_mb_list"), _LEARNED_ORDER
    ),
}

_BY_ADVICE = {
    "give the device to `offload_optimizer` or `offload_parameters`": (
        "offload_optimizer_device offload_params_device remote_device"
    ),
    "use `offload_dir`": "nvme_path",
    "choose between `ZeROStrategy` and `BucketedDDPStrategy`": "zero_optimization",
    "use `bucket_cap_mb`, which is in MiB": "reduce_bucket_size allgather_bucket_size",
    "use `overlap`": "overlap_comm",
    "use `save_trainable_only`": "exclude_frozen_parameters",
    "see `optimizer_sharding`": "zero_allow_untested_optimizer",
    "use `activation_checkpointing_policy`": (
        "partition_activations cpu_checkpointing contiguous_memory_optimization "
        "synchronize_checkpoint_boundary"
    ),
    "give a `GradScaler` to Lightning's `MixedPrecision` plugin": (
        "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"
    ),
    "move its settings to `configure_optimizers()` and the `Trainer`": "config",
    "use `state_dict_type='sharded'`": "save_distributed_checkpoint",
    "leave it out, since it is not needed": (
        "load_full_weights logging_batch_size_per_gpu logging_level contiguous_gradients "
        "allgather_partitions reduce_scatter sub_group_size pin_memory max_in_cpu params_buffer_count "
        "params_buffer_size optimizer_buffer_count block_size queue_depth single_submit overlap_events "
        "thread_count data_parallel_size"
    ),
}


def advice_for(name: str, valid: Collection[str]) -> str | None:
    """On an argument of `DeepSpeedStrategy` or `ModelParallelStrategy`, if its replacement is `valid`."""
    advice = next((advice for advice, names in _BY_ADVICE.items() if name in names.split()), "")
    return advice if advice and set(re.findall(r"`([a-z_]+)[`=]", advice)) <= set(valid) else None
