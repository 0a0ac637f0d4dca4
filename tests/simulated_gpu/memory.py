"""Where tensors lie, and how the host reaches device memory."""

import bisect
from typing import NamedTuple

import torch

from tests.simulated_gpu import library

library.load().define_operators()
on_host = torch.ops.simulated_gpu.on_host.default


class Span(NamedTuple):
    """The addresses from a tensor's first byte to its last."""

    start: int
    stop: int

    @classmethod
    def of(cls, tensor):
        start = tensor.data_ptr()
        if tensor.is_contiguous():
            return cls(start, start + tensor.nbytes)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(start, start + (last + 1) * tensor.itemsize)

    def overlaps(self, other):
        return self.start < other.stop and other.start < self.stop


class Allocations:
    """Live blocks, found by any address inside them."""

    def __init__(self):
        self._starts = []
        self._blocks = {}

    def add(self, span, block):
        bisect.insort(self._starts, span.start)
        self._blocks[span.start] = (span.stop, block)

    def remove(self, start):
        del self._starts[bisect.bisect_left(self._starts, start)]
        return self._blocks.pop(start)[1]

    def holding(self, span):
        if index := bisect.bisect_right(self._starts, span.start):
            stop, block = self._blocks[self._starts[index - 1]]
            if span.stop <= stop:
                return block
        return None


def map_nested(function, value):
    """Over an operator's arguments or results. It is several times as fast as torch's pytrees."""
    if type(value) in (list, tuple):
        return type(value)([map_nested(function, item) for item in value])
    return function(value)


def tensors_in(value):
    if type(value) in (list, tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def host_alias(value):
    """What stands for an argument when a CPU kernel does the work."""
    if isinstance(value, torch.Tensor):
        return on_host(value) if value.is_cuda else value
    return torch.device("cpu") if isinstance(value, torch.device) else value
