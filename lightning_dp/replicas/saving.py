"""The state of the rounds as a nest of plain data and tensors, by parameter name.

Each rank gives what it owns, and a checkpoint merges the ranks' dicts.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from lightning_dp.comm.control import Intent
from lightning_dp.engine.paged_weights import checksum
from lightning_dp.replicas import followers
from lightning_dp.replicas.global_view import GlobalView
from lightning_dp.replicas.outer import OuterState
from lightning_dp.replicas.rounds import Flight, Rounds


def rounds_state(rounds: Rounds, view: GlobalView) -> dict[str, Any]:
    """Take it while `view` is open, which also means that the results in flight have arrived."""
    world, parts = rounds.link.world, list(rounds.parts)
    state: dict[str, Any] = {
        "layout": _layout(rounds),
        "parts": [[list(part.owners) for part in fragment.parts] for fragment in rounds.fragments],
        "replaced": view.owners,
        "local": {world.replica_number: view.local},
        "ranks": {
            world.rank: {
                "clock": rounds.clock,
                "work": [fragment.work for fragment in rounds.fragments],
                "spreads": [fragment.spread for fragment in rounds.fragments],
                "flights": [fragment.flight and asdict(fragment.flight) for fragment in rounds.fragments],
                "codec": {
                    n: s for p in parts if p.channel is not None for n, s in p.channel.state_dict().items()
                },
            }
        },
    }
    if world.replica_number == 0:
        anchors = {name: values for part in parts for name, values in part.views(part.anchor).items()}
        state["anchors"] = anchors
        state["momentum"] = {
            n: m for p in parts if p.momentum is not None for n, m in p.views(p.momentum).items()
        }
        state["checksums"] = {name: checksum(values) for name, values in {**anchors, **view.shown}.items()}
    return state


def resume_rounds(rounds: Rounds, saved: Mapping[str, Any]) -> bool:
    """Continue the saved round, or begin a new one if the schedule, the replicas or the weights differ.

    The model must hold the checkpoint's global weights. Returns whether the round is continued.
    """
    world = rounds.link.world
    world.meet(Intent.SET_UP)
    with rounds.weights.opened():
        # An exception may have stopped the replicas at different steps.
        is_level = world.catch_up is not None or len({own["clock"] for own in saved["ranks"].values()}) == 1
        continues = is_level and saved.get("layout") == _layout(rounds) and _rebuild_parts(rounds, saved)
        if continues:
            _restore_round(rounds, saved)
    if not continues:
        rounds.start(saved["ranks"][0]["clock"])
    for part in rounds.parts:
        if part.momentum is not None:
            _fill(part.views(part.momentum), saved.get("momentum", {}))
    return continues


def _layout(rounds: Rounds) -> dict[str, int]:
    world, settings = rounds.link.world, rounds.settings
    return {
        "replicas": world.replicas,
        "replica_size": world.replica.world_size,
        "sync_every": settings.sync_every,
        "fragments": settings.fragments,
        "overlap_steps": settings.overlap_steps,
    }


def _rebuild_parts(rounds: Rounds, saved: Mapping[str, Any]) -> bool:
    """Only if the model is the one that was saved: a hook or a script may have edited the checkpoint."""
    weights, expected = rounds.weights, saved["checksums"]
    present = followers.checksums(weights, [name for name in expected if name in weights.tensors])
    if any(rounds.link.world.maximum([weights.control.rank == 0 and present != dict(expected)])):
        return False
    for fragment, parts in zip(rounds.fragments, saved["parts"], strict=True):
        fragment.parts = [OuterState(names, weights, rounds.link, rounds.settings) for names in parts]
    return True


def _restore_round(rounds: Rounds, saved: Mapping[str, Any]) -> None:
    world = rounds.link.world
    own, local = saved["ranks"][world.rank], saved["local"][world.replica_number]
    rounds.clock, rounds.is_started = own["clock"], True
    for number, fragment in enumerate(rounds.fragments):
        flight = own["flights"][number]
        fragment.work, fragment.spread = own["work"][number], own["spreads"][number]
        fragment.flight = flight and Flight(**flight)
    for part in rounds.parts:
        _fill(part.views(part.anchor), saved["anchors"])
        if part.channel is not None:
            part.channel.load_state_dict(own["codec"])
    for name, owner in saved["replaced"].items():
        rounds.weights.write(name, local[name].clone() if owner == world.replica.rank else None, owner)


def _fill(views: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name, view in views.items():
        if name in saved and saved[name].shape == view.shape:
            view.copy_(saved[name])
