"""Who holds what of a nest of leaves, and which rank supplies each box. No tensor moves here.

Ranks describe their nests in lines of text, which are merged on the way to rank 0. Most lines are the same
on all ranks, so no rank handles much more than its own.

Make a nest of leaves whole on rank 0 alone.

Objects in a checkpoint that refer to sharded weights, such as a module among the hyperparameters.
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
from lightning_dp.checkpoint.boxes import (
    Box,
    dtype_of,
    is_copy,
    is_divisible,
    is_sharded,
    local_parts,
    shape_of,
)
from lightning_dp.checkpoint.collective import on_rank_zero, together
from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.comm import messages
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import Path, dotted, is_plain, leaves, map_leaves
from lightning_dp.comm.routes import fold, stream_to_rank_zero
from lightning_dp.engine.layout import LocalShard

_UNSENDABLE = "\0unsendable"
_DOING = "listing the state to save"

Lines = dict[str, Any]


class TensorEntry(NamedTuple):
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
    entries: dict[Path, TensorEntry] = field(default_factory=dict)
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
        found = TensorEntry(len(owners), torch.Size(shape), getattr(torch, dtype))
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


def _excess(held: list[int], entry: TensorEntry) -> int:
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


@torch.no_grad()
def gather(tree: Any, control: ControlPlane) -> Any:
    """Rank 0 gets copies on the CPU. The others keep their nest, with meta tensors for sharded leaves.

    All ranks must call it, after a meeting.
    """
    survey = take_survey(tree, control)
    wholes = on_rank_zero(control, "making room for the full state", lambda: _allocate(survey, tree))
    batches = (survey.mine[batch] for batch in _batches([part.values.nbytes for part in survey.mine]))
    for batch in stream_to_rank_zero(control, batches):
        assert wholes is not None
        for number, box, values in batch:
            Box(*box).of(wholes[number]).copy_(values)
    if wholes is None:
        return map_leaves(_placeholder, tree)
    entries = survey.entries
    return map_leaves(
        lambda path, value: wholes[entries[path].number] if path in entries else value, survey.skeleton
    )


def _allocate(survey: Survey, tree: Any) -> dict[int, Tensor]:
    own = dict(leaves(tree))
    wholes = {}
    for path, (number, shape, dtype) in survey.entries.items():
        if number not in wholes:
            # Strides are kept where rank 0 knows them: an optimizer's kernels may round by them.
            leaf = own.get(path)
            if type(leaf) is Tensor:
                wholes[number] = torch.empty_like(leaf, device="cpu")
            else:
                wholes[number] = torch.empty(shape, dtype=dtype, device="cpu")
    return wholes


def _placeholder(_: Path, leaf: Any) -> Any:
    if not boxes.is_sharded(leaf):
        return leaf
    return torch.empty(boxes.shape_of(leaf), dtype=boxes.dtype_of(leaf), device="meta")


def _batches(sizes: list[int]) -> Iterator[slice]:
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= boxes.PART_BYTES or stop == len(sizes):
            yield slice(start, stop)
            start, total = stop, 0


def copy_strays(checkpoint: dict[str, Any], is_sharded: Callable[[Tensor], bool]) -> None:
    """Replace them by whole copies, while the other ranks wait in a meeting and so can help."""
    memo: dict[int, Any] = {}

    def is_stray(leaf: Any) -> bool:
        return not (is_plain(leaf) or isinstance(leaf, LocalShard)) and _reaches(leaf, is_sharded)

    for key, value in checkpoint.items():
        if any(is_stray(leaf) for _, leaf in leaves(value)):
            checkpoint[key] = map_leaves(lambda _, x: copy.deepcopy(x, memo) if is_stray(x) else x, value)


def _reaches(value: Any, is_sharded: Callable[[Tensor], bool]) -> bool:
    if isinstance(value, Tensor):
        return is_sharded(value)
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            found.append(is_sharded(item))
            return 0

    with suppress(Exception):  # saving will report it
        Finder(io.BytesIO()).dump(value)
    return any(found)
