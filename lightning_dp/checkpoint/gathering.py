"""Decide which rank supplies each box of a sharded state dict, and gather such a state dict to rank 0.

Each rank describes its state dict in lines of JSON, which are merged on the way to rank 0. Most lines are the
same on all ranks, so no rank handles much more than its own.
"""

import copy
import io
import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp.checkpoint import boxes
from lightning_dp.checkpoint.boxes import Box, dtype_of, is_divisible, is_sharded, local_parts, shape_of
from lightning_dp.checkpoint.collective import on_rank_zero, together
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.comm import messages
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import Path, dotted, dtype_name, is_plain, leaves, map_leaves
from lightning_dp.comm.routes import fold, stream_to_rank_zero
from lightning_dp.engine.layout import LocalShard

_UNSENDABLE = "\0unsendable"
_DOING = "listing the state to save"

Lines = dict[str, Any]
_line = json.JSONEncoder(default=repr).encode


class TensorEntry(NamedTuple):
    """One full tensor of the checkpoint."""

    number: int
    shape: torch.Size
    dtype: torch.dtype


class Part(NamedTuple):
    """A box of the entry with that number, and its values."""

    entry: int
    box: Box
    values: Tensor


@dataclass
class SavePlan:
    """What a checkpoint consists of, and which parts of it this rank supplies."""

    own_parts: list[Part] = field(default_factory=list)
    """Every rank has this field. The others are filled on rank 0 only."""
    skeleton: Any = None
    """The state dicts of all ranks merged, with None in the place of each tensor."""
    entries: dict[Path, TensorEntry] = field(default_factory=dict)
    """Tied tensors share an entry."""


@torch.no_grad()
def gather(tree: Any, control: ControlPlane) -> Any:
    """Gather a sharded state dict to the CPU of rank 0. All ranks must call it, after a negotiation.

    The other ranks get their own state dict back, with meta tensors in the place of sharded leaves.
    """
    plan = plan_save(tree, control)
    full_tensors = on_rank_zero(control, "making room for the full state", lambda: _allocate(plan, tree))
    batches = (plan.own_parts[batch] for batch in _batches([part.values.nbytes for part in plan.own_parts]))
    for batch in stream_to_rank_zero(control, batches):
        assert full_tensors is not None
        for number, box, values in batch:
            Box(*box).of(full_tensors[number]).copy_(values)
    if full_tensors is None:
        return map_leaves(_placeholder, tree)
    entries = plan.entries
    return map_leaves(
        lambda path, value: full_tensors[entries[path].number] if path in entries else value, plan.skeleton
    )


def plan_save(tree: Any, control: ControlPlane) -> SavePlan:
    """Assign each box to the lowest rank that has it. All ranks must call it, after a negotiation."""
    plan = SavePlan()
    own = together(control, _DOING, lambda: _LocalListing(tree, control.rank))
    tensors, others = _merge_on_rank_zero(control, own.tensors), _merge_on_rank_zero(control, own.others)
    assignment = on_rank_zero(control, _DOING, lambda: _assign_entries(plan, own.skeleton, tensors, others))
    numbers, owners = json.loads(control.share(assignment))
    # Counters and unsharded tensors come first in a file: every rank reads them, and so needs few requests.
    ordered = sorted(own.parts.items(), key=lambda x: (any(b.numel > 1 for b, _ in x[1][0]), not x[1][1]))
    for line, (parts, is_whole) in ordered:
        if not is_whole or owners[numbers[line]] == control.rank:
            plan.own_parts += [Part(numbers[line], box, values) for box, values in parts]
    held = _count_elements(plan, len(owners), control)
    if repeated := set(control.share([e.number for e in plan.entries.values() if _excess(held, e) > 0])):
        _drop_duplicates(plan, repeated, control)
        held = _count_elements(plan, len(owners), control)
    on_rank_zero(control, _DOING, lambda: _require_complete(plan, held))
    return plan


class _LocalListing:
    """One rank's state dict, described in lines of JSON."""

    def __init__(self, tree: Any, rank: int) -> None:
        self.tensors: Lines = {}
        """Maps each tensor's description to this rank, or to None if the tensor is sharded."""
        self.parts: dict[str, tuple[list[tuple[Box, Tensor]], bool]] = {}
        self._rank = rank
        self._first_paths: dict[int, Path] = {}
        self.skeleton = map_leaves(self._add_leaf, tree)
        self.others: Lines = {
            _line(path): messages.to_text(value) if rank else None
            for path, value in _dict_leaves(self.skeleton)
        }

    def _add_leaf(self, path: Path, leaf: Any) -> Any:
        if not is_divisible(leaf):
            return _UNSENDABLE if self._rank and not is_plain(leaf) else leaf
        original = self._first_paths.setdefault(id(leaf), path)
        line = _line([path, original, shape_of(leaf), dtype_name(dtype_of(leaf))])
        self.tensors[line] = None if is_sharded(leaf) else self._rank
        if original == path and not boxes.is_copy(leaf):
            self.parts[line] = local_parts(leaf), not is_sharded(leaf)
        return None


def _merge_on_rank_zero(control: ControlPlane, own: Lines) -> Lines:
    """On rank 0, return the lines of all ranks, each with its first value that is not None."""

    def merge(lower: str, higher: str) -> str:
        if lower == higher:
            return lower
        lines = json.loads(lower)
        lines.update((line, value) for line, value in json.loads(higher).items() if lines.get(line) is None)
        return json.dumps(lines)

    return json.loads(fold(control, json.dumps(own), merge) or "{}")


def _assign_entries(plan: SavePlan, skeleton: Any, tensors: Lines, others: Lines) -> str:
    """Fill `plan`. Return each line's entry number, and the lowest rank that has each entry unsharded."""
    plan.skeleton = skeleton
    own_paths = {_line(path): path for path, _ in leaves(skeleton)}  # keys may be any objects
    known = {_line(path) for path, _ in _dict_leaves(skeleton)}
    for line in (line for line in others if line not in known):
        _insert_if_missing(skeleton, _path(json.loads(line)), messages.from_text(others[line]))
    numbers: dict[str, int] = {}
    owners: list[int | None] = []
    for line, rank in tensors.items():
        *paths, shape, dtype = json.loads(line)
        path, original = (own_paths.get(_line(keys)) or _path(keys) for keys in paths)
        found = TensorEntry(len(owners), torch.Size(shape), getattr(torch, dtype))
        entry = plan.entries.setdefault(path, plan.entries.get(original, found))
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


def _count_elements(plan: SavePlan, entries: int, control: ControlPlane) -> list[int]:
    """On rank 0, return how many elements of each entry the ranks supply together."""
    counts = [0] * entries
    for part in plan.own_parts:
        counts[part.entry] += part.box.numel
    total = fold(control, torch.tensor(counts, dtype=torch.int64, device="cpu"), torch.add)
    return [] if total is None else total.tolist()


def _excess(held: list[int], entry: TensorEntry) -> int:
    return held[entry.number] - entry.shape.numel()


def _drop_duplicates(plan: SavePlan, repeated: set[int], control: ControlPlane) -> None:
    """Leave a box that several ranks hold to the lowest of them. The cost grows with the number of boxes."""
    own = {_line(part[:2]): control.rank for part in plan.own_parts if part.entry in repeated}
    lowest = json.loads(control.share(json.dumps(_merge_on_rank_zero(control, own))))
    plan.own_parts = [p for p in plan.own_parts if lowest.get(_line(p[:2]), control.rank) == control.rank]


def _require_complete(plan: SavePlan, held: list[int]) -> None:
    for path, entry in plan.entries.items():
        if _excess(held, entry):
            raise CheckpointError(
                f"The ranks hold {held[entry.number]} of the {entry.shape.numel()} elements of "
                f"'{dotted(path)}'. `on_save_checkpoint` must keep and drop the same keys on every rank, "
                "and so must code that changes `optimizer.state`."
            )
    for path, value in leaves(plan.skeleton):
        if isinstance(value, str) and value == _UNSENDABLE:
            raise CheckpointError(
                f"'{dotted(path)}' is not on rank 0, and only tensors, numbers, strings, lists and dicts "
                "can be sent there."
            )


def _dict_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The paths and values in nested dicts. Only the keys of dicts may differ between ranks."""
    if isinstance(tree, dict) and tree:
        for key, value in tree.items():
            yield from _dict_leaves(value, (*path, key))
    elif path:
        yield path, tree


def _insert_if_missing(tree: Any, path: Path, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {}) if isinstance(tree, dict) else None
    if isinstance(tree, dict):
        tree.setdefault(path[-1], value)


def _path(keys: Any) -> Any:
    return tuple(map(_path, keys)) if isinstance(keys, list) else keys


def _allocate(plan: SavePlan, tree: Any) -> dict[int, Tensor]:
    own = dict(leaves(tree))
    full_tensors = {}
    for path, (number, shape, dtype) in plan.entries.items():
        if number not in full_tensors:
            # Keep the strides if rank 0 knows them, since an optimizer's rounding may depend on them.
            leaf = own.get(path)
            if type(leaf) is Tensor:
                full_tensors[number] = torch.empty_like(leaf, device="cpu")
            else:
                full_tensors[number] = torch.empty(shape, dtype=dtype, device="cpu")
    return full_tensors


def _placeholder(_: Path, leaf: Any) -> Any:
    if not is_sharded(leaf):
        return leaf
    return torch.empty(shape_of(leaf), dtype=dtype_of(leaf), device="meta")


def _batches(sizes: list[int]) -> Iterator[slice]:
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= boxes.PART_BYTES or stop == len(sizes):
            yield slice(start, stop)
            start, total = stop, 0


def copy_sharded_references(checkpoint: dict[str, Any], is_sharded: Callable[[Tensor], bool]) -> None:
    """Deep-copy the objects that refer to sharded weights, such as a module among the hyperparameters.

    Copying gathers those weights, so the other ranks must be waiting in a negotiation, where they take part.
    """
    memo: dict[int, Any] = {}

    def refers_to_shards(leaf: Any) -> bool:
        return not (is_plain(leaf) or isinstance(leaf, LocalShard)) and _reaches(leaf, is_sharded)

    for key, value in checkpoint.items():
        if any(refers_to_shards(leaf) for _, leaf in leaves(value)):
            checkpoint[key] = map_leaves(
                lambda _, x: copy.deepcopy(x, memo) if refers_to_shards(x) else x, value
            )


def _reaches(value: Any, is_sharded: Callable[[Tensor], bool]) -> bool:
    if isinstance(value, Tensor):
        return is_sharded(value)
    found = []

    class TensorFinder(pickle.Pickler):
        """Visits every tensor that pickling would reach, without serialising any."""

        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            found.append(is_sharded(item))
            return 0

    with suppress(Exception):  # the save itself will report an object that cannot be pickled
        TensorFinder(io.BytesIO()).dump(value)
    return any(found)
