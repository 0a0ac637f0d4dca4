"""DeepSpeed's engine on CPU, driven directly because Lightning refuses it there."""

import os
from typing import Any

import torch

os.environ["DS_ACCELERATOR"] = "cpu"  # Read on import.

import deepspeed

# The bucket size of torch's DDP and of ours. DeepSpeed's default would outweigh the model many times.
BUCKET_BYTES = 25 * 2**20


def build_config(
    stage: int,
    *,
    batch_size: int,
    precision: str = "32-true",
    accumulate: int = 1,
    clip_norm: float = 0.0,
    offload_optimizer: bool = False,
) -> dict[str, Any]:
    """A ZeRO config for a torch optimizer. `batch_size` is a rank's; `precision` is Lightning's name."""
    bucket = BUCKET_BYTES // (2 if precision == "bf16-true" else 4)  # DeepSpeed counts elements.
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:
        # With the default for either maximum a small model stays gathered, which is not stage 3 at all.
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": bucket,
            "stage3_max_reuse_distance": 0,
        }
    if offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu"}
    precisions: dict[str, dict[str, Any]] = {
        "32-true": {},
        "bf16-true": {"bf16": {"enabled": True}},
        "bf16-mixed": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    }
    return {
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": clip_norm,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **precisions[precision],
    }


def initialize(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]
) -> deepspeed.DeepSpeedEngine:
    """Wrap `model` in an engine. The caller has made the default Gloo group, with all ranks on this host."""
    rank, ranks = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks)
    # Only inference uses this extension, and DeepSpeed would stop to compile it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine
