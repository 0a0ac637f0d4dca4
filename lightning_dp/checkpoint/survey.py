"""Who holds what of a nest of leaves, and which rank supplies each box. No tensor moves here."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_dp.checkpoint.boxes import Box, dtype_of, is_divisible, local_parts, shape_of
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.teamwork import collect, on_rank_zero, together
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.trees import Path, dotted, is_plain, leaves, map_leaves, merge

_UNSENDABLE = "\0unsendable"


@dataclass(eq=False)
class Entry:
    shape: torch.Size
    dtype: torch.dtype
    boxes: set[Box] = field(default_factory=set)


@dataclass
class Survey:
    mine: list[Tensor] = field(default_factory=list)
    """The boxes that this rank supplies. The other fields are filled on rank 0 alone."""
    skeleton: Any = None
    """All ranks' nests merged, with None for each tensor."""
    entries: dict[Path, Entry] = field(default_factory=dict)
    """Tied tensors share an entry."""
    supplies: list[list[tuple[Entry, Box]]] = field(default_factory=list)
    """What each rank's `mine` is."""


def take_survey(tree: Any, control: ControlPlane) -> Survey:
    """What several ranks hold comes from the lowest. All ranks must call it, after a meeting."""
    survey = Survey()
    parts: list[Tensor] = []
    doing = "listing the state to save"
    reports = collect(control, together(control, doing, lambda: _report(tree, parts, control.rank > 0)))
    duties = on_rank_zero(control, doing, lambda: _assign(reports, survey))
    if duties is None:
        duty = control.exchange({}, [0])[0]
    else:
        duty = duties[0]
        control.exchange(dict(enumerate(duties[1:], 1)), [])
    survey.mine = [parts[number] for number in duty]
    return survey


def _report(tree: Any, parts: list[Tensor], will_travel: bool) -> tuple[Any, list[Any]]:
    listing: list[Any] = []
    first_paths: dict[int, Path] = {}

    def note(path: Path, leaf: Any) -> Any:
        if not is_divisible(leaf):
            return _UNSENDABLE if will_travel and not is_plain(leaf) else leaf
        original = first_paths.setdefault(id(leaf), path)
        held = local_parts(leaf) if original == path else []
        parts.extend(values for _, values in held)
        dtype = str(dtype_of(leaf)).removeprefix("torch.")
        listing.append((path, original, list(shape_of(leaf)), dtype, [box for box, _ in held]))
        return None

    return map_leaves(note, tree), listing


def _assign(reports: list[Any], survey: Survey) -> list[list[int]]:
    duties = []
    for rank, (skeleton, listing) in enumerate(reports):
        survey.skeleton = merge(survey.skeleton, skeleton) if rank else skeleton
        offered: list[tuple[Entry, Box]] = []
        for path, original, shape, dtype, boxes in listing:
            new = survey.entries.get(original) or Entry(torch.Size(shape), getattr(torch, dtype))
            entry = survey.entries.setdefault(path, new)
            if list(entry.shape) != shape or entry.dtype != getattr(torch, dtype):
                raise CheckpointError(
                    f"'{dotted(path)}' is {dtype} {shape} on rank {rank}, but {entry.dtype} "
                    f"{list(entry.shape)} on a lower rank."
                )
            offered += [(entry, Box(*box)) for box in boxes]
        duty = [number for number, (entry, box) in enumerate(offered) if box not in entry.boxes]
        for entry, box in offered:
            entry.boxes.add(box)
        duties.append(duty)
        survey.supplies.append([offered[number] for number in duty])
    _require_complete(survey)
    return duties


def _require_complete(survey: Survey) -> None:
    for path, entry in survey.entries.items():
        if (held := sum(box.numel for box in entry.boxes)) != entry.shape.numel():
            raise CheckpointError(
                f"The ranks hold {held} of the {entry.shape.numel()} elements of '{dotted(path)}'. "
                "`on_save_checkpoint` must keep and drop the same keys on every rank."
            )
    for path, value in leaves(survey.skeleton):
        if isinstance(value, str) and value == _UNSENDABLE:
            raise CheckpointError(
                f"'{dotted(path)}' is not on rank 0, and only tensors, numbers, strings, lists and dicts "
                "can be sent there."
            )
