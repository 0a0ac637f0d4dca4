"""What our strategies are held to on the reference benchmark. A new target is one more row of `TARGETS`."""

from dataclasses import dataclass
from statistics import median
from typing import Literal

from benchmarks.measure import Result


@dataclass(frozen=True)
class Target:
    contender: str
    measure: Literal["step", "mean step", "sent", "memory"]
    at_most: float
    peers: tuple[str, ...] = ()  # The best of them counts. "sent" has none: its unit is the model's size.
    links: tuple[str, ...] = ("one host", "wire")


_STOCK_DDP = ("ddp", "ddp_view", "ddp_static")
_ONE_HOST, _WIRE, _SLOW = ("one host",), ("wire",), ("slow link",)
_STOCK_SHARDED = ("fsdp", "fully_shard")
_GPU_COUNTERPARTS = {
    **dict.fromkeys(("ldp_ddp", "ldp_zero1", "ldp_zero2", "ldp_fp8"), _STOCK_DDP),
    **dict.fromkeys(("ldp_zero3", "ldp_fsdp2"), _STOCK_SHARDED),
    **dict.fromkeys(("ldp_zero3_offload", "ldp_fsdp2_offload"), ("fsdp_offload", "fully_shard_offload")),
    "ldp_fsdp2_float8": ("fully_shard_float8",),
}

TARGETS = (
    Target("ldp_ddp", "step", 1.0, _STOCK_DDP, ("host",)),
    Target("ldp_zero1", "step", 1.15, _STOCK_DDP, ("host",)),
    Target("ldp_zero2", "step", 1.2, _STOCK_DDP, ("host",)),
    Target("ldp_zero3_all", "step", 0.6, ("fully_shard",), ("host",)),
    Target("ldp_fsdp2", "step", 1.05, ("fully_shard",), ("host",)),
    *(Target(name, "step", 1.0, peers, ("gpu",)) for name, peers in _GPU_COUNTERPARTS.items()),
    *(Target(name, "step", 1.12, ("limit",), _ONE_HOST) for name in ("ldp_ddp", "ldp_zero1", "ldp_zero2")),
    Target("ldp_zero3", "step", 1.35, ("limit",), _ONE_HOST),
    Target("ldp_fsdp2", "step", 0.8, ("fully_shard",), _ONE_HOST),
    Target("ldp_ddp", "step", 1.05, _STOCK_DDP),
    Target("ldp_zero1", "step", 0.65, ("deepspeed1",)),
    Target("ldp_zero2", "step", 0.65, ("deepspeed2",)),
    Target("ldp_zero3", "step", 0.75, ("deepspeed3",)),
    Target("ldp_fsdp2", "step", 0.9, ("fully_shard",), _WIRE),
    Target("ldp_ddp", "sent", 1.02, links=_WIRE),
    Target("ldp_zero1", "sent", 1.02, links=_WIRE),
    Target("ldp_zero2", "sent", 1.02, links=_WIRE),
    Target("ldp_zero3", "sent", 1.52, links=_WIRE),
    Target("ldp_fsdp2", "sent", 1.52, links=_WIRE),
    Target("ldp_ddp", "memory", 1.0, _STOCK_DDP),
    Target("ldp_zero1", "memory", 0.85, ("deepspeed1",)),
    Target("ldp_zero2", "memory", 0.85, ("deepspeed2",)),
    Target("ldp_zero3", "memory", 1.0, ("fully_shard",)),
    *(Target(name, "step", 0.95, _STOCK_DDP, _SLOW) for name in ("ldp_zero1", "ldp_zero2")),
    Target("ldp_zero3", "step", 0.75, ("deepspeed3",), _SLOW),
    # DDP sends one model size a step.
    Target("ldp_fp8", "sent", 1 / 3.7, links=_SLOW),
    *(Target(f"ldp_{codec}", "sent", 1 / 20, links=_SLOW) for codec in ("powersgd", "topk", "onebit")),
    Target("ldp_powersgd", "step", 0.6, _STOCK_DDP, links=_SLOW),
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


def judge(results: dict[str, Result], link: str) -> list[Verdict]:
    verdicts = []
    for target in (target for target in TARGETS if link in target.links):
        if ratios := _ratios(target, results):
            against = max(ratios, key=ratios.__getitem__)
            verdicts.append(Verdict(target, against, ratios[against], ratios[against] <= target.at_most))
        else:
            verdicts.append(Verdict(target, ", ".join(target.peers) or "model size", None, None))
    return verdicts


def _ratios(target: Target, results: dict[str, Result]) -> dict[str, float]:
    ours = results.get(target.contender)
    if ours is None:
        return {}
    if target.measure == "sent":
        return {"model size": ours.model_sizes_sent}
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
