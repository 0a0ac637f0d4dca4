"""Divide a model into stages: its blocks by cost, and every other tensor by where the model defines it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain

from torch import nn

STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zero_bubble": 2}
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class Placement:
    """Which stages need which parts of a model. Stage `s` runs on pipeline rank `s % ranks`."""

    ranks: int
    blocks: tuple[str, ...]
    """The paths of the blocks, in the order in which they must be called."""
    starts: tuple[int, ...]
    """For each stage, the position of its first block."""
    holders: dict[str, tuple[int, ...]]
    """The pipeline ranks that have each parameter or buffer, under all its names. Others are on all ranks."""

    def blocks_of(self, stage: int) -> range:
        return range(self.starts[stage], (*self.starts, len(self.blocks))[stage + 1])

    def stages_of(self, rank: int) -> range:
        return range(rank, len(self.starts), self.ranks)


def place(
    model: nn.Module, candidates: list[nn.Module], ranks: int, stages: int, split_points: Sequence[str] | None
) -> Placement:
    nested = {inner for block in candidates for inner in block.modules() if inner is not block}
    outermost = set(candidates) - nested - {model}
    blocks = {path: module for path, module in model.named_modules() if module in outermost}
    if len(blocks) < stages:
        raise ValueError(
            f"The model has {len(blocks)} repeated blocks, which is too few for {stages} stages. Name the "
            "class of its blocks in `auto_wrap_policy`, or use fewer stages. The interleaved and zero-bubble "
            "schedules have two stages on each rank."
        )
    paths = tuple(blocks)
    needs = _blocks_that_need(model, paths)
    if split_points is None:
        costs = [0] * len(paths)
        for name, param in model.named_parameters(remove_duplicate=False):
            for position in needs[name]:
                costs[position] += param.numel()
        starts = balance(costs, stages)
    else:
        starts = (0, *_positions(split_points, paths, stages))
    rank_of = [(sum(start <= position for start in starts) - 1) % ranks for position in range(len(paths))]
    tensors = dict(
        chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    )
    by_tensor: dict[int, set[int]] = {}
    for name, positions in needs.items():
        by_tensor.setdefault(id(tensors[name]), set()).update(rank_of[position] for position in positions)
    holders = {name: tuple(sorted(by_tensor[id(t)])) for name, t in tensors.items() if id(t) in by_tensor}
    return Placement(ranks, paths, starts, holders)


def balance(costs: Sequence[int], parts: int) -> tuple[int, ...]:
    """Return where each part starts, so that the dearest is as cheap as it can be, and the rest are even."""
    sums = [0, *accumulate(costs)]

    @cache
    def lowest_maximum(start: int, count: int) -> int:
        if count == 1:
            return sums[-1] - sums[start]
        return min(max(sums[at] - sums[start], lowest_maximum(at, count - 1)) for at in cuts(start, count))

    @cache
    def evenest(start: int, count: int) -> tuple[int, tuple[int, ...]]:
        if count == 1:
            return (sums[-1] - sums[start]) ** 2, (start,)
        allowed = (
            at
            for at in cuts(start, count)
            if max(sums[at] - sums[start], lowest_maximum(at, count - 1)) <= limit
        )
        options = (((sums[at] - sums[start]) ** 2, *evenest(at, count - 1)) for at in allowed)
        return min((own + rest, (start, *starts)) for own, rest, starts in options)

    def cuts(start: int, count: int) -> range:
        return range(start + 1, len(costs) - count + 2)

    limit = lowest_maximum(0, parts)
    return evenest(0, parts)[1]


def _blocks_that_need(model: nn.Module, blocks: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """Return, for each tensor's name, the positions of the blocks whose stages must have it.

    No batch has run yet, so the order of definition stands for the order of use. A wrong guess cannot give a
    wrong result, since a stage that lacks a weight refuses to use it.
    """
    positions, last = {path: position for position, path in enumerate(blocks)}, len(blocks) - 1
    outside: list[tuple[nn.Module, list[str], int]] = []
    needs: dict[str, tuple[int, ...]] = {}
    latest, prefix = -1, None
    for path, module in model.named_modules(remove_duplicate=False):
        if path in positions:
            latest, prefix = positions[path], f"{path}."
        names = [name for name, param in module._parameters.items() if param is not None]
        is_inside = prefix is not None and f"{path}.".startswith(prefix)
        is_layer = bool(names) or hasattr(module, "running_mean")  # A norm may have statistics alone.
        if is_inside or (is_layer and next(module.children(), None) is None):
            names += [name for name, buffer in module._buffers.items() if buffer is not None]
            names = [name for name in names if name not in module._non_persistent_buffers_set]
        names = [f"{path}.{name}".lstrip(".") for name in names]
        if is_inside:
            needs |= dict.fromkeys(names, (latest,))
        elif names and any(block.startswith(f"{path}.".lstrip(".")) for block in blocks):
            needs |= dict.fromkeys(names, (0, last))  # Such as a class token, or the scale of the logits.
        elif names:
            outside.append((module, names, latest))
    has_head = any(after == last for _, _, after in outside)
    for module, names, after in outside:
        if isinstance(module, _EMBEDDINGS) and after in (-1, last):
            needs |= dict.fromkeys(names, (0,))
        else:
            needs |= dict.fromkeys(names, (after,) if after >= 0 else (0,) if has_head else (0, last))
    return needs


def _positions(split_points: Sequence[str], blocks: tuple[str, ...], stages: int) -> list[int]:
    for point in split_points:
        if point not in blocks:
            raise ValueError(
                f"`split_points` names '{point}', which is not a block. They go from '{blocks[0]}' to "
                f"'{blocks[-1]}'."
            )
    positions = [blocks.index(point) for point in split_points]
    if positions != sorted(set(positions) - {0}) or len(positions) != stages - 1:
        raise ValueError(
            f"`split_points` must name the first block of each of the {stages - 1} stages after the first, "
            f"in order; got {list(split_points)}."
        )
    return positions
