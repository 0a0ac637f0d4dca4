"""What our strategies are held to on the reference benchmark. A new target is one more row of `TARGETS`."""

from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from benchmarks.measure import Result
from benchmarks.settings import SOCKETS, STOCK_DDP


@dataclass(frozen=True)
class Target:
    contender: str
    measure: Literal["step", "mean step", "sent", "memory"]
    at_most: float
    peers: tuple[str, ...] = ()  # The best of them counts. Without any, see `_UNITS`.
    links: tuple[str, ...] = ("one host", "wire")


_UNITS = {"sent": "model size", "memory": "a byte a parameter"}
_ONE_HOST, _WIRE, _SLOW, _HOST_BOUND = ("one host",), ("wire",), ("slow link",), ("host",)
_STOCK_SHARDED = ("fsdp", "fully_shard")
_GPU_COUNTERPARTS = {
    **dict.fromkeys(("ldp_ddp", "ldp_zero1", "ldp_zero2", "ldp_fp8"), STOCK_DDP),
    **dict.fromkeys(("ldp_zero3", "ldp_fsdp2"), _STOCK_SHARDED),
    **dict.fromkeys(("ldp_zero3_offload", "ldp_fsdp2_offload"), ("fsdp_offload", "fully_shard_offload")),
    "ldp_fsdp2_float8": ("fully_shard_float8",),
}

TARGETS = (
    Target("ldp_ddp", "step", 1.0, STOCK_DDP, _HOST_BOUND),
    Target("ldp_zero1", "step", 1.15, STOCK_DDP, _HOST_BOUND),
    Target("ldp_zero2", "step", 1.2, STOCK_DDP, _HOST_BOUND),
    Target("ldp_zero3_all", "step", 0.6, ("fully_shard",), _HOST_BOUND),
    Target("ldp_fsdp2", "step", 1.05, ("fully_shard",), _HOST_BOUND),
    *(Target(name, "step", 1.0, peers, ("gpu",)) for name, peers in _GPU_COUNTERPARTS.items()),
    Target("ldp_ddp", "step", 1.08, ("sync_limit",), _ONE_HOST),
    Target("ldp_zero1", "step", 1.05, ("sync_limit",), _ONE_HOST),
    Target("ldp_zero2", "step", 1.08, ("sync_limit",), _ONE_HOST),
    Target("ldp_zero3", "step", 1.25, ("sync_limit",), _ONE_HOST),
    Target("ldp_fsdp2", "step", 0.8, ("fully_shard",), _ONE_HOST),
    Target("ldp_ddp", "step", 0.97, STOCK_DDP),
    Target("ldp_zero1", "step", 0.65, ("deepspeed1",)),
    Target("ldp_zero2", "step", 0.65, ("deepspeed2",)),
    Target("ldp_zero3", "step", 0.75, ("deepspeed3",)),
    Target("ldp_fsdp2", "step", 0.9, ("fully_shard",), _WIRE),
    Target("ldp_fp8", "step", 1.15, ("ldp_ddp",)),
    Target("ldp_zero2_offload_optimizer", "step", 1.0, ("deepspeed2_offload_optimizer",)),
    Target("ldp_zero3_offload_optimizer", "step", 1.0, ("deepspeed3_offload_optimizer",)),
    Target("ldp_ddp", "sent", 1.02, links=_WIRE),
    Target("ldp_zero1", "sent", 1.02, links=_WIRE),
    Target("ldp_zero2", "sent", 1.02, links=_WIRE),
    Target("ldp_zero3", "sent", 1.52, links=_WIRE),
    Target("ldp_fsdp2", "sent", 1.52, links=_WIRE),
    Target("ldp_ddp", "memory", 1.0, STOCK_DDP),
    Target("ldp_zero1", "memory", 0.85, ("deepspeed1",)),
    Target("ldp_zero2", "memory", 13.5),
    Target("ldp_zero3", "memory", 11.5),
    *(Target(name, "step", 0.95, STOCK_DDP, _SLOW) for name in ("ldp_zero1", "ldp_zero2")),
    Target("ldp_zero3", "step", 0.75, ("deepspeed3",), _SLOW),
    # DDP sends one model size a step.
    Target("ldp_fp8", "sent", 1 / 3.7, links=_SLOW),
    *(Target(f"ldp_{codec}", "sent", 1 / 20, links=_SLOW) for codec in ("powersgd", "topk", "onebit")),
    Target("ldp_powersgd", "step", 0.6, STOCK_DDP, links=_SLOW),
    *(Target(f"ldp_{codec}", "step", 1.0, (f"ddp_{codec}",), _SLOW) for codec in ("bf16", "powersgd")),
    Target("ldp_diloco", "sent", 1 / 99, links=_SLOW),
    Target("ldp_diloco_int4", "sent", 1 / 600, links=_SLOW),
    Target("ldp_streaming", "mean step", 1.05, ("limit",), links=_SLOW),
)


@dataclass(frozen=True)
class Verdict:
    target: Target
    against: str
    ratio: float | None  # None, like `met`, where the run left out what the target needs.
    met: bool | None


def _over_sockets(target: Target) -> Target:
    peers = tuple(name + SOCKETS if name.startswith("ldp_") else name for name in target.peers)
    return replace(target, contender=target.contender + SOCKETS, peers=peers)


def judge(results: dict[str, Result], link: str) -> list[Verdict]:
    """The targets of the contenders that ran."""
    targets = [target for target in TARGETS if link in target.links]
    if link == "one host":
        targets += [_over_sockets(target) for target in TARGETS if "wire" in target.links]
    verdicts = []
    for target in (target for target in targets if target.contender in results):
        if ratios := _ratios(target, results):
            against = max(ratios, key=ratios.__getitem__)
            verdicts.append(Verdict(target, against, ratios[against], ratios[against] <= target.at_most))
        else:
            verdicts.append(Verdict(target, ", ".join(target.peers) or _UNITS[target.measure], None, None))
    return verdicts


def _ratios(target: Target, results: dict[str, Result]) -> dict[str, float]:
    ours = results[target.contender]
    if target.measure == "sent":
        return {_UNITS["sent"]: ours.model_sizes_sent}
    if not target.peers:
        return {_UNITS["memory"]: ours.peak_bytes_per_parameter} if ours.peak_bytes_per_parameter else {}
    peers = {name: results[name] for name in target.peers if name in results}
    if target.measure == "step":
        return {name: median(ours.step_ratios(peer)) for name, peer in peers.items()}
    if target.measure == "mean step":
        return {name: ours.mean_step_ratio(peer) for name, peer in peers.items()}
    return {
        name: ours.peak_bytes_per_parameter / peer.peak_bytes_per_parameter
        for name, peer in peers.items()
        if ours.peak_bytes_per_parameter and peer.peak_bytes_per_parameter
    }
