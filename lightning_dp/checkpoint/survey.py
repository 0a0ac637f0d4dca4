"""Who holds what of a nest of leaves, and which rank supplies each box. No tensor moves here.

Ranks describe their nests in lines of text, which are merged on the way to rank 0. Most lines are the same
on all ranks, so no rank handles much more than its own.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp.checkpoint.boxes import (
    Box,
    dtype_of,
    is_copy,
    is_divisible,
    is_sharded,
    local_parts,
    shape_of,
)
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.teamwork import on_rank_zero, together
from lightning_dp.comm import messages
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.routes import fold
from lightning_dp.comm.trees import Path, dotted, is_plain, leaves, map_leaves

_UNSENDABLE = "\0unsendable"
_DOING = "listing the state to save"

Lines = dict[str, Any]


class Entry(NamedTuple):
    number: int
    shape: torch.Size
    dtype: torch.dtype


class Part(NamedTuple):
    entry: int
    box: Box
    values: Tensor


@dataclass
class Survey:
    mine: list[Part] = field(default_factory=list)
    """What this rank supplies. The other fields are filled on rank 0 alone."""
    skeleton: Any = None
    """All ranks' nests merged, with None for each tensor."""
    entries: dict[Path, Entry] = field(default_factory=dict)
    """Tied tensors share an entry."""


def take_survey(tree: Any, control: ControlPlane) -> Survey:
    """What several ranks hold comes from the lowest. All ranks must call it, after a meeting."""
    survey = Survey()
    own = together(control, _DOING, lambda: _Listing(tree, control.rank))
    tensors, others = _merged(control, own.tensors), _merged(control, own.others)
    plan = control.share(on_rank_zero(control, _DOING, lambda: _plan(survey, own.skeleton, tensors, others)))
    numbers, owners = json.loads(plan)
    # What every rank will read comes first in a file, so that few requests fetch it: counters, then copies.
    ordered = sorted(own.parts.items(), key=lambda x: (any(b.numel > 1 for b, _ in x[1][0]), not x[1][1]))
    for line, (parts, is_whole) in ordered:
        if not is_whole or owners[numbers[line]] == control.rank:
            survey.mine += [Part(numbers[line], box, values) for box, values in parts]
    held = _count_elements(survey, len(owners), control)
    if repeated := set(control.share([e.number for e in survey.entries.values() if _excess(held, e) > 0])):
        _drop_repeats(survey, repeated, control)
        held = _count_elements(survey, len(owners), control)
    on_rank_zero(control, _DOING, lambda: _require_complete(survey, held))
    return survey


class _Listing:
    def __init__(self, tree: Any, rank: int) -> None:
        self.tensors: Lines = {}
        """For each tensor's description, this rank's number if it has all of it."""
        self.parts: dict[str, tuple[list[tuple[Box, Tensor]], bool]] = {}
        self._rank = rank
        self._first_paths: dict[int, Path] = {}
        self.skeleton = map_leaves(self._note, tree)
        self.others: Lines = {
            _line(path): messages.to_text(value) if rank else None for path, value in _by_key(self.skeleton)
        }

    def _note(self, path: Path, leaf: Any) -> Any:
        if not is_divisible(leaf):
            return _UNSENDABLE if self._rank and not is_plain(leaf) else leaf
        original = self._first_paths.setdefault(id(leaf), path)
        line = _line([path, original, shape_of(leaf), str(dtype_of(leaf)).removeprefix("torch.")])
        self.tensors[line] = None if is_sharded(leaf) else self._rank
        if original == path and not is_copy(leaf):
            self.parts[line] = local_parts(leaf), not is_sharded(leaf)
        return None


def _merged(control: ControlPlane, own: Lines) -> Lines:
    """On rank 0, every rank's lines, each with the first value that is not None."""

    def merge(lower: str, higher: str) -> str:
        if lower == higher:
            return lower
        lines = json.loads(lower)
        lines.update((line, value) for line, value in json.loads(higher).items() if lines.get(line) is None)
        return json.dumps(lines)

    return json.loads(fold(control, json.dumps(own), merge) or "{}")


def _plan(survey: Survey, skeleton: Any, tensors: Lines, others: Lines) -> str:
    """Returns each line's entry number, and for each entry the lowest rank that has it whole."""
    survey.skeleton = skeleton
    own_paths = {_line(path): path for path, _ in leaves(skeleton)}  # whose keys need not be plain data
    known = {_line(path) for path, _ in _by_key(skeleton)}
    for line in (line for line in others if line not in known):
        _add(skeleton, _path(json.loads(line)), messages.from_text(others[line]))
    numbers: dict[str, int] = {}
    owners: list[int | None] = []
    for line, rank in tensors.items():
        *paths, shape, dtype = json.loads(line)
        path, original = (own_paths.get(_line(keys)) or _path(keys) for keys in paths)
        found = Entry(len(owners), torch.Size(shape), getattr(torch, dtype))
        entry = survey.entries.setdefault(path, survey.entries.get(original, found))
        if entry[1:] != found[1:]:
            raise CheckpointError(
                f"'{dotted(path)}' is {dtype} {shape} on some ranks, but {entry.dtype} {list(entry.shape)} "
                "on a lower rank."
            )
        owners += [None] * (entry is found)
        numbers[line], before = entry.number, owners[entry.number]
        if rank is not None and path == original:
            owners[entry.number] = rank if before is None else min(before, rank)
    return json.dumps([numbers, owners])


def _count_elements(survey: Survey, entries: int, control: ControlPlane) -> list[int]:
    """On rank 0, how many of each entry's the ranks supply."""
    counts = [0] * entries
    for part in survey.mine:
        counts[part.entry] += part.box.numel
    total = fold(control, torch.tensor(counts, dtype=torch.int64, device="cpu"), torch.add)
    return [] if total is None else total.tolist()


def _excess(held: list[int], entry: Entry) -> int:
    return held[entry.number] - entry.shape.numel()


def _drop_repeats(survey: Survey, repeated: set[int], control: ControlPlane) -> None:
    """For shards that several groups of ranks hold alike. It takes time with the number of their boxes."""
    own = {_line(part[:2]): control.rank for part in survey.mine if part.entry in repeated}
    lowest = json.loads(control.share(json.dumps(_merged(control, own))))
    survey.mine = [part for part in survey.mine if lowest.get(_line(part[:2]), control.rank) == control.rank]


def _require_complete(survey: Survey, held: list[int]) -> None:
    for path, entry in survey.entries.items():
        if _excess(held, entry):
            raise CheckpointError(
                f"The ranks hold {held[entry.number]} of the {entry.shape.numel()} elements of "
                f"'{dotted(path)}'. `on_save_checkpoint` must keep and drop the same keys on every rank, "
                "and so must code that changes `optimizer.state`."
            )
    for path, value in leaves(survey.skeleton):
        if isinstance(value, str) and value == _UNSENDABLE:
            raise CheckpointError(
                f"'{dotted(path)}' is not on rank 0, and only tensors, numbers, strings, lists and dicts "
                "can be sent there."
            )


def _by_key(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """What nested dicts hold. Only their keys may differ between ranks."""
    if isinstance(tree, dict) and tree:
        for key, value in tree.items():
            yield from _by_key(value, (*path, key))
    elif path:
        yield path, tree


def _add(tree: Any, path: Path, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {}) if isinstance(tree, dict) else None
    if isinstance(tree, dict):
        tree.setdefault(path[-1], value)


_line = json.JSONEncoder(default=repr).encode


def _path(keys: Any) -> Any:
    return tuple(map(_path, keys)) if isinstance(keys, list) else keys
