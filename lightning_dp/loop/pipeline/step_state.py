"""Buffers and the model's own random generators, which several stages may change for the same batch."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from lightning_dp.engine.interop.absent import CannotSplitError, is_absent
from lightning_dp.pipeline.groups import share_results
from lightning_dp.pipeline.model import StagedModel

_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator)


class StepState:
    """Notes which stages change them. Only the last runs whole steps, so its copies are the true ones."""

    def __init__(self, module: nn.Module, staged: StagedModel) -> None:
        self._staged = staged
        self._blocks = tuple(f"{path}." for path in staged.placement.blocks)
        named = {f"{path}.".lstrip("."): each for path, each in module.named_modules()}
        self._outside = {
            prefix: each for prefix, each in named.items() if not prefix.startswith(self._blocks)
        }
        self._owners = self._outside | {prefix: each for prefix, each in named.items() if each._buffers}
        self._changed_by: dict[str, int] = {}

    @contextmanager
    def watching(self, stage: int) -> Iterator[None]:
        before = {name: (value, _version(value)) for name, value in self._find().items()}
        yield
        for name, value in self._find().items():
            is_changed = name in before and (
                before[name][0] is not value or before[name][1] != _version(value)
            )
            if is_changed and self._changed_by.setdefault(name, stage) != stage:
                raise CannotSplitError(
                    f"Both stages of a rank run the code that changes `{name}`, so it would change twice for "
                    "one batch. Use `schedule='1f1b'`."
                )

    def settle(self) -> set[str]:
        """Give all ranks of the pipeline the last stage's buffers. Return those that this rank has missed."""
        staged, changed, self._changed_by = self._staged, self._changed_by, {}
        shared = {
            name: value
            for name, value in self._find().items()
            if name not in staged.placement.holders and not name.startswith(self._blocks)
        }
        if not shared:
            return set()
        own = {n: v if isinstance(v, Tensor) else _version(v) for n, v in shared.items() if n in changed}
        source = staged.pipeline.world_size - 1
        latest = share_results(own, staged.pipeline, source, staged.sharded.settings.device)
        if staged.pipeline.rank == source:
            return set()
        for name, version in own.items():
            if not isinstance(version, Tensor) and latest.get(name) != version:
                raise CannotSplitError(
                    f"The pipeline stages draw different numbers from `{name}`. Seed it alike on all of "
                    "them and draw from it only before the blocks, or use torch's default generator."
                )
        buffers = {name: value for name, value in latest.items() if isinstance(value, Tensor)}
        for name, value in buffers.items():
            attribute = name.rpartition(".")[2]
            with torch.inference_mode(False):  # Validation may have changed one that training uses.
                self._outside[name.removesuffix(attribute)]._buffers[attribute] = value.clone()
        return buffers.keys() - changed.keys()

    def _find(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for prefix, owner in self._outside.items():
            found |= {prefix + name: v for name, v in vars(owner).items() if isinstance(v, _GENERATORS)}
        for prefix, owner in self._owners.items():
            for name, buffer in owner._buffers.items():
                if not (buffer is None or name in owner._non_persistent_buffers_set or is_absent(buffer)):
                    found[prefix + name] = buffer
        return found


def _version(value: Any) -> int:
    if isinstance(value, Tensor):
        return 0 if value.is_inference() else value._version
    if isinstance(value, torch.Generator):
        return zlib.crc32(value.get_state().numpy().data)
    state = value.getstate() if isinstance(value, random.Random) else value.bit_generator.state
    return zlib.crc32(repr(state).encode())
