"""Each codec's rule, written out plainly for one process that plays all ranks."""

import math
import zlib

import torch


def scaled(largest, rounding):
    def rule(block):
        scale = block.abs().max() / largest
        return rounding(block / scale).float() * scale if scale else block

    return rule


def top_k(block):
    kept = block.abs().argsort(descending=True)[:82]
    result = torch.zeros_like(block)
    result[kept] = scaled(31, torch.round)(block[kept])
    return result


def two_of_eight(block):
    result = torch.zeros_like(block)
    for first in range(min(128, len(block))):
        kept = first + 128 * block[first::128].abs().argsort(descending=True)[:2]
        result[kept] = block[kept]
    return scaled(5, torch.round)(result)


def sign(block):
    return torch.where(block < 0, -1.0, 1.0) * block.abs().mean()


# By name: the block size, what a block becomes, and the share of the error that is fed back.
RULES = {
    "bf16": (1, lambda block: block.bfloat16().float(), False),
    "fp16": (128, scaled(2**15, torch.Tensor.half), False),
    "fp8": (128, scaled(448, lambda block: block.to(torch.float8_e4m3fn)), False),
    "int8": (128, scaled(127, torch.round), False),
    "int4": (64, scaled(7, torch.round), True),
    "topk": (1024, top_k, True),
    "structured": (1024, two_of_eight, 0.5),
    "sign": (256, sign, True),
}


class BlockRule:
    """`spans` says where the tensors lie in a flat buffer."""

    def __init__(self, name, spans, world_size, numel):
        self.block_size, self.round, self.feeds_back = RULES[name]
        self.spans = spans
        self.residuals = torch.zeros(world_size, numel)

    def blocks(self, low=0, high=math.inf):
        for start, stop in self.spans:
            start, stop = max(start, low), min(stop, high)
            yield from (
                slice(at, min(at + self.block_size, stop)) for at in range(start, stop, self.block_size)
            )

    def all_reduce(self, inputs):
        blocks, world_size, result = list(self.blocks()), len(inputs), torch.zeros_like(inputs[0])
        for owner in range(world_size):
            for block in blocks[len(blocks) * owner // world_size : len(blocks) * (owner + 1) // world_size]:
                mean = self.mean(inputs, block, owner)
                result[block] = self.round(mean)
                self.residuals[owner, block] = (mean - result[block]) * world_size * self.feeds_back
        return result

    def reduce_scatter(self, inputs, bounds):
        result = torch.zeros_like(inputs[0])
        for owner in range(len(inputs)):
            for block in self.blocks(bounds[owner], bounds[owner + 1]):
                result[block] = self.mean(inputs, block, owner)
        return result

    def mean(self, inputs, block, owner):
        sent = []
        for rank, values in enumerate(inputs):
            values = values[block] + self.residuals[rank, block]
            sent.append(values if rank == owner else self.round(values))
            self.residuals[rank, block] = (values - sent[-1]) * self.feeds_back
        own = sent.pop(owner)
        return (own + sum(sent)) * (1 / len(inputs))  # in this order, or ties would round the other way


class PowerSGDRule:
    def __init__(self, rank):
        self.rank = rank
        self.errors, self.qs = {}, {}

    def __call__(self, name, gradients):
        """The paper's algorithm, for one tensor."""
        stack = torch.stack(gradients)
        if stack.ndim < 3:
            return stack.mean(0)
        m = stack.flatten(2) + self.errors.get(name, 0)
        _, rows, columns = m.shape
        if 2 * self.rank * (rows + columns) > rows * columns:
            return stack.mean(0)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        q = self.qs.get(name, torch.randn(self.rank, columns, generator=generator).T)
        p = (m @ q).mean(0)
        for column in range(self.rank):
            p[:, column] -= p[:, :column] @ (p[:, :column].T @ p[:, column])
            p[:, column] /= p[:, column].norm()
        q = self.qs[name] = (m.mT @ p).mean(0)
        self.errors[name] = m - p @ q.T
        return (p @ q.T).view_as(gradients[0])
