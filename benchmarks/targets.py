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
    slow_link: bool = False


_STOCK_DDP = ("ddp", "ddp_view", "ddp_static")

TARGETS = (
    Target("ldp_ddp", "step", 1.05, _STOCK_DDP),
    Target("ldp_zero1", "step", 0.65, ("deepspeed1",)),
    Target("ldp_zero2", "step", 0.65, ("deepspeed2",)),
    Target("ldp_zero3", "step", 0.75, ("deepspeed3",)),
    Target("ldp_fsdp2", "step", 0.9, ("fully_shard",)),
    Target("ldp_ddp", "sent", 1.02),
    Target("ldp_zero1", "sent", 1.02),
    Target("ldp_zero2", "sent", 1.02),
    Target("ldp_zero3", "sent", 1.52),
    Target("ldp_fsdp2", "sent", 1.52),
    Target("ldp_ddp", "memory", 1.0, _STOCK_DDP),
    Target("ldp_zero1", "memory", 0.85, ("deepspeed1",)),
    Target("ldp_zero2", "memory", 0.85, ("deepspeed2",)),
    Target("ldp_zero3", "memory", 1.0, ("fully_shard",)),
    # DDP sends one model size a step.
    Target("ldp_fp8", "sent", 1 / 3.7, slow_link=True),
    *(Target(f"ldp_{codec}", "sent", 1 / 20, slow_link=True) for codec in ("powersgd", "topk", "onebit")),
    Target("ldp_powersgd", "step", 0.6, _STOCK_DDP, slow_link=True),
    Target("ldp_diloco", "sent", 1 / 99, slow_link=True),
    Target("ldp_diloco_int4", "sent", 1 / 600, slow_link=True),
    Target("ldp_streaming", "mean step", 1.05, ("limit",), slow_link=True),
)


@dataclass(frozen=True)
class Verdict:
    target: Target
    against: str
    ratio: float | None  # None, like `met`, where the run left out what the target needs.
    met: bool | None


def judge(results: dict[str, Result], slow_link: bool) -> list[Verdict]:
    verdicts = []
    for target in (target for target in TARGETS if target.slow_link == slow_link):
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
