"""Add up what one batch costs a rank in each part of a model: before the blocks, in each, and after them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from lightning_dp.cli.plan.layers import EMBEDDINGS, Layer
from lightning_dp.cli.plan.quantities import TrainingJob


@dataclass(eq=False)
class ModelPart:
    """FLOPs and bytes for one batch on one rank."""

    block: nn.Module | None
    layers: list[Layer] = field(default_factory=list)
    forward: float = 0
    backward: float = 0
    repeated: float = 0
    """The FLOPs that activation checkpointing adds to backward."""
    kept: float = 0
    """The bytes that wait for backward. With activation checkpointing, only `checkpointed` do."""
    checkpointed: float = 0
    entering: float = 0
    gradients: float = 0
    """The bytes of the activations' gradients at their peak."""
    forward_sums: list[float] = field(default_factory=list)
    """The size of each all-reduce among tensor-parallel ranks. An all-gather counts as half of one."""
    backward_sums: list[float] = field(default_factory=list)

    @property
    def has_backward(self) -> bool:
        return any(layer.has_backward for layer in self.layers)


def divide(
    layers: list[Layer], blocks: list[nn.Module], job: TrainingJob, styles: Mapping[nn.Module, str], size: int
) -> list[ModelPart]:
    """Return the parts in order. `size` ranks split the modules that have a tensor-parallel style."""
    before, by_block, after = ModelPart(None), {block: ModelPart(block) for block in blocks}, ModelPart(None)
    head = next((layer for layer in reversed(layers) if layer.matrices and layer.has_backward), None)
    outside = before if blocks else after
    for layer in layers:
        outside = outside if layer.block is None else after
        part = outside if layer.block is None else by_block[layer.block]
        _add(part, layer, job, styles.get(layer.module, "") if size > 1 else "", size, layer is head)
    for part in (before, *by_block.values(), after):
        part.checkpointed = part.kept if part.block is None else min(part.kept, part.entering)
    return [before, *by_block.values(), after]


def _add(part: ModelPart, layer: Layer, job: TrainingJob, style: str, size: int, is_head: bool) -> None:
    if layer.is_attention and style != "colwise":  # Its heads are split only if its queries stay split.
        style = ""
    share = job.batch_size / (size if style else 1)
    value = job.batch_size * job.compute_dtype.itemsize
    part.layers.append(layer)
    part.forward += share * layer.forward
    part.backward += share * layer.backward
    part.repeated += share * layer.forward * (part.block is not None and layer.has_backward)
    if not part.entering:  # autocast leaves the residual stream in fp32
        part.entering = layer.inputs * (4 * job.batch_size if job.autocasts else value)
    if style and not layer.is_attention:
        is_table = isinstance(layer.module, EMBEDDINGS)
        whole = value * (layer.forward * layer.params[0].shape[1] if is_table else layer.outputs)
        forward, backward = {
            "colwise": (0, value * layer.inputs),
            "colwise_gather_output": (whole / 2, value * layer.inputs),
            "rowwise": (whole, 0),
            "rowwise_split_input": (whole, value * layer.inputs / 2),
        }[style]
        part.forward_sums += [forward] * bool(forward)
        part.backward_sums += [backward] * bool(backward and layer.has_backward)
    if not layer.has_backward:
        return
    # Backward is taken to keep each matrix's inputs and outputs: 16 widths a token in a GPT block.
    inputs = value * layer.inputs / (size if style == "rowwise" else 1)
    outputs = value * layer.outputs / (size if style == "colwise" else 1)
    inner = value * layer.inner / (size if style in ("colwise", "rowwise") else 1)
    if is_head:  # The loss keeps a softmax in fp32.
        outputs *= max(4 / job.compute_dtype.itemsize, 1)
    part.kept += inputs + outputs + inner
    if is_head or part.block is not None:
        part.gradients = max(part.gradients, 2 * outputs, inner)


def kept_bytes(parts: Sequence[ModelPart], recompute: bool) -> float:
    """What a batch holds from its forward until its backward."""
    return sum(part.checkpointed if recompute else part.kept for part in parts)


def passing_bytes(parts: Sequence[ModelPart], recompute: bool) -> float:
    """What the backward of one batch adds to `kept_bytes` at its peak."""
    return max(part.gradients + (part.kept - part.checkpointed) * recompute for part in parts)
