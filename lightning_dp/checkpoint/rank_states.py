"""Save the state that differs between ranks, such as their random generators.

Each rank's state is a row of bytes in one sharded matrix, so rank 0 does not have to parse them all.
"""

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from lightning_dp.checkpoint.boxes import read_box
from lightning_dp.comm import messages
from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.layout import Geometry, LocalShard

KEY = "rank_states"
LISTED_KEY = "ranks"
"""This key holds a plain list of states, in format 1 and when an elastic replica has saved for all."""


def as_row(state: Mapping[str, Any], control: ControlPlane) -> LocalShard:
    """Serialise `state` as this rank's row of the matrix. All ranks must call it, after a negotiation."""
    own = messages.to_bytes(state)
    (width,) = control.maximum([len(own)])
    geometry = Geometry(torch.Size([control.world_size, width]), (width, 1))
    elements = range(control.rank * width, (control.rank + 1) * width)
    row = torch.nn.functional.pad(own, (0, width - len(own)))
    return LocalShard(geometry, elements, row.view(geometry.shape_of(elements)))


def read(private: Mapping[str, Any], rank: int) -> list[Any]:
    """A state for each rank that saved. Only those of `rank` and rank 0 are read; rank 0's fills the rest."""
    if KEY not in private:
        return list(private.get(LISTED_KEY, []))
    count, width = private[KEY].shape
    rows = [row for row in {0, rank} if row < count]
    found = {row: messages.from_bytes(read_box(private[KEY], (row, 0), (1, width))[0]) for row in rows}
    return [found.get(row, found[0]) for row in range(count)]


def capture_generators(device: torch.device) -> dict[str, Any]:
    """The states of this rank's random generators, as data that loads with `weights_only=True`."""
    version, words, gaussian = random.getstate()
    state = {"cpu": torch.get_rng_state(), "python": (version, torch.tensor(words, device="cpu"), gaussian)}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, torch.tensor(keys.tolist(), device="cpu"), *rest)
    return state


def restore_generators(state: Mapping[str, Any], device: torch.device) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        kind, keys, *rest = state["numpy"]
        numpy.random.set_state((kind, keys.tolist(), *rest))
