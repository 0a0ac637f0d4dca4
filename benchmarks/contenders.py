"""Who takes part. A new contender is one more row of `CONTENDERS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)

import lightning_dp
from benchmarks.ddp_hooks import Bf16HookModule, PowerSGDHookModule
from benchmarks.deepspeed_loop import DeepSpeedLoop
from benchmarks.lightning_loop import (
    BarrierModule,
    Float8FullyShardModule,
    FullyShardModule,
    LightningLoop,
    OffloadedFullyShardModule,
    OneBitModule,
    PlainModule,
    ZeroRedundancyModule,
)
from benchmarks.other_models import Residual, TinyBlock
from benchmarks.pacer import Pacer
from benchmarks.settings import CODECS, SOCKETS, BenchmarkError, Settings
from benchmarks.workload import Block

LIMIT, SYNC_LIMIT = "limit", "sync_limit"


@dataclass(frozen=True)
class Contender:
    name: str
    description: str
    train: Callable[[Settings, int, Pacer], None]
    imports: tuple[str, ...] = ()  # Loaded before ranks are forked, and only if the contender runs.
    needs: str | None = None  # A package without which it is skipped.


def _alone(settings: Settings) -> Strategy:
    index = torch.cuda.current_device() if settings.device == "cuda" else None
    return SingleDeviceStrategy(torch.device(settings.device, index))


def _stock_fsdp(**arguments: Any) -> LightningLoop:
    return LightningLoop(lambda _: FSDPStrategy(auto_wrap_policy={Block, Residual, TinyBlock}, **arguments))


def _model_parallel(settings: Settings) -> Strategy:
    return ModelParallelStrategy(data_parallel_size=settings.ranks, tensor_parallel_size=1)


def _stock_ddp(module: type[PlainModule] = PlainModule, **arguments: Any) -> LightningLoop:
    return LightningLoop(lambda _: DDPStrategy(**arguments), module)


def _deepspeed(stage: int, offload: bool = False) -> Contender:
    name, description = f"deepspeed{stage}", f"DeepSpeed stage {stage}"
    if offload:
        name, description = f"{name}_offload_optimizer", f"{description}, optimizer offloaded"
    return Contender(name, description, DeepSpeedLoop(stage, offload), ("benchmarks.deepspeed_engine",))


def _lightnings_deepspeed(stage: int) -> Contender:
    def strategy(settings: Settings) -> Strategy:
        return DeepSpeedStrategy(stage=stage, logging_batch_size_per_gpu=settings.batch_size)

    description = f"Lightning's `DeepSpeedStrategy(stage={stage})`"
    return Contender(f"deepspeed_stage_{stage}", description, LightningLoop(strategy), needs="deepspeed")


def _ours(
    name: str,
    class_name: str,
    *,
    whole_weights: bool = True,
    module: type[PlainModule] = PlainModule,
    **arguments: Any,
) -> Contender:
    def strategy(settings: Settings) -> Strategy:
        return getattr(lightning_dp, class_name)(**{"transport": settings.transport, **arguments})

    call = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    loop = LightningLoop(strategy, module, drain_by_reading_weights=whole_weights)
    optimizer = " with `OneBitAdam`" if module is OneBitModule else ""
    needs = "torchao" if arguments.get("float8") else None
    return Contender(name, f"`{class_name}({call})`{optimizer}", loop, needs=needs)


def _our_five(suffix: str = "", **arguments: Any) -> tuple[Contender, ...]:
    return (
        _ours(f"ldp_ddp{suffix}", "BucketedDDPStrategy", **arguments),
        _ours(f"ldp_zero1{suffix}", "ZeROStrategy", stage=1, **arguments),
        _ours(f"ldp_zero2{suffix}", "ZeROStrategy", stage=2, **arguments),
        _ours(f"ldp_zero3{suffix}", "ZeROStrategy", whole_weights=False, stage=3, **arguments),
        _ours(f"ldp_fsdp2{suffix}", "FSDP2Strategy", whole_weights=False, **arguments),
    )


# They take turns in this order. The machine's speed drifts, so those that are compared stand close together.
REFERENCE = (
    Contender(LIMIT, "the same ranks, no communication", LightningLoop(_alone)),
    Contender(SYNC_LIMIT, "the limit with one barrier a step", LightningLoop(_alone, BarrierModule)),
    *_our_five(),
    Contender("ddp", "Lightning DDP, defaults", _stock_ddp()),
    Contender("ddp_view", "DDP, `gradient_as_bucket_view`", _stock_ddp(gradient_as_bucket_view=True)),
    Contender(
        "ddp_static",
        "DDP, bucket views and `static_graph`",
        _stock_ddp(gradient_as_bucket_view=True, static_graph=True),
    ),
    *_our_five(SOCKETS, transport="p2p"),
    Contender(
        "fully_shard", "torch `fully_shard` by block", LightningLoop(_model_parallel, FullyShardModule)
    ),
    Contender(
        "torch_zero",
        "torch `ZeroRedundancyOptimizer`",
        _stock_ddp(ZeroRedundancyModule, gradient_as_bucket_view=True),
    ),
    *map(_deepspeed, (1, 2, 3)),
)
CONTENDERS = (
    *REFERENCE,
    _ours("ldp_zero3_all", "ZeROStrategy", whole_weights=False, stage=3, persistence_threshold=0),
    _deepspeed(2, offload=True),
    _ours("ldp_zero2_offload_optimizer", "ZeROStrategy", stage=2, offload_optimizer="cpu"),
    _deepspeed(3, offload=True),
    _ours(
        "ldp_zero3_offload_optimizer", "ZeROStrategy", whole_weights=False, stage=3, offload_optimizer="cpu"
    ),
    Contender("ddp_bf16", "DDP, torch's bf16 hook", _stock_ddp(Bf16HookModule, gradient_as_bucket_view=True)),
    Contender(
        "ddp_powersgd",
        "DDP, torch's PowerSGD hook",
        _stock_ddp(PowerSGDHookModule, gradient_as_bucket_view=True),
    ),
    # Lightning runs these on GPUs only.
    Contender("fsdp", "Lightning's `FSDPStrategy`, by block", _stock_fsdp()),
    Contender("fsdp_offload", "`FSDPStrategy(cpu_offload=True)`", _stock_fsdp(cpu_offload=True)),
    Contender(
        "fully_shard_offload",
        "`fully_shard` with `CPUOffloadPolicy`",
        LightningLoop(_model_parallel, OffloadedFullyShardModule),
    ),
    Contender(
        "fully_shard_float8",
        "`fully_shard` with torchao's FP8",
        LightningLoop(_model_parallel, Float8FullyShardModule),
        needs="torchao",
    ),
    *map(_lightnings_deepspeed, (1, 2, 3)),
    _ours(
        "ldp_zero3_offload",
        "ZeROStrategy",
        whole_weights=False,
        stage=3,
        offload_optimizer="cpu",
        offload_parameters="cpu",
    ),
    _ours("ldp_fsdp2_offload", "FSDP2Strategy", whole_weights=False, cpu_offload=True),
    _ours("ldp_fsdp2_float8", "FSDP2Strategy", whole_weights=False, float8=True),
    *(_ours(f"ldp_{codec}", "BucketedDDPStrategy", compression=codec) for codec in CODECS),
    _ours(f"ldp_fp8{SOCKETS}", "BucketedDDPStrategy", compression="fp8", transport="p2p"),
    _ours("ldp_onebit", "BucketedDDPStrategy", module=OneBitModule),
    _ours("ldp_diloco", "DiLoCoStrategy", sync_every=100),
    _ours("ldp_diloco_int4", "DiLoCoStrategy", sync_every=100, compression="int4"),
    _ours("ldp_streaming", "DiLoCoStrategy", sync_every=100, fragments=10, overlap_steps=2),
)


def reference(settings: Settings) -> list[str]:
    """The default contenders. Ours run a second time over sockets if the first is over shared memory."""
    names = [contender.name for contender in REFERENCE]
    if settings.link == "one host":  # Each holds over 1 GB, so two that differ little from others make room.
        return [name for name in names if name not in (LIMIT, "ddp_static")]
    return [name for name in names if not name.endswith(SOCKETS)]


def load(names: Sequence[str]) -> list[Contender]:
    """The named contenders, with their libraries imported."""
    known = [contender.name for contender in CONTENDERS]
    if unknown := [name for name in names if name not in known]:
        raise BenchmarkError(f"unknown contender {', '.join(unknown)}; choose from {', '.join(known)}")
    chosen = [contender for contender in CONTENDERS if contender.name in names]
    for contender in [
        contender for contender in chosen if contender.needs and not find_spec(contender.needs)
    ]:
        print(f"Skipped {contender.name}, which needs {contender.needs}.\n")
        chosen.remove(contender)
    if not chosen:
        raise BenchmarkError("every contender was skipped")
    for contender in chosen:
        for module in contender.imports:
            try:
                import_module(module)
            except ModuleNotFoundError as error:
                raise BenchmarkError(
                    f"{contender.name} needs {error.name}: install the `dev` extra, or leave it out with "
                    "--contenders"
                ) from error
    return chosen
