"""Each rank's own state, as a row of bytes in one sharded matrix, so that rank 0 need not parse them all."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_dp.checkpoint.reading import read_box
from lightning_dp.comm import messages
from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.slots import Geometry, Piece

KEY = "rank_states"
LISTED_KEY = "ranks"
"""Holds a plain list of states in format 1, and where an elastic replica has saved one for all."""


def as_row(state: Mapping[str, Any], control: ControlPlane) -> Piece:
    """All ranks must call it, after a meeting."""
    own = messages.to_bytes(state)
    (width,) = control.maximum([len(own)])
    geometry = Geometry(torch.Size([control.world_size, width]), (width, 1))
    elements = range(control.rank * width, (control.rank + 1) * width)
    row = torch.nn.functional.pad(own, (0, width - len(own)))
    return Piece(geometry, elements, row.view(geometry.shape_of(elements)))


def read(private: Mapping[str, Any], rank: int) -> list[Any]:
    """A state for each rank that saved. Only `rank`'s and the first are read, which fills the rest."""
    if KEY not in private:
        return list(private.get(LISTED_KEY, []))
    count, width = private[KEY].shape
    found = {
        row: messages.from_bytes(read_box(private[KEY], (row, 0), (1, width))[0])
        for row in {0, rank}
        if row < count
    }
    return [found.get(row, found[0]) for row in range(count)]
