"""Describe a model for planning: its layers in order, their FLOPs and activations, and optimizer state."""

import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_dp.cli.plan.quantities import PlanError, TrainingJob, first_line, weight_dtype
from lightning_dp.cli.plan.sources import ModelSource, has_own_hook, imported
from lightning_dp.engine.footprint import autocast_copies, state_bytes
from lightning_dp.engine.interop.optimizer_rules import KNOWN_SPLITS, choose_sharding_rule
from lightning_dp.engine.interop.state_size import state_per_element
from lightning_dp.engine.layout import Split
from lightning_dp.engine.registry import ParamEntry, Registry
from lightning_dp.engine.zero3.module import assign_units
from lightning_dp.model.policies import find_blocks
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam

OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": optim.SGD,
    "sgd-momentum": partial(optim.SGD, momentum=0.9),
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
    "muon": optim.Muon,
    "lamb": LAMB,
    "lars": LARS,
}
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
CONVOLUTIONS = nn.modules.conv._ConvNd


@dataclass(frozen=True)
class Optimizers:
    """The optimizers of a plan, and the size of their state."""

    members: list[Optimizer]
    description: str
    state: dict[int, float]
    """For each parameter's id, the bytes of state per element when it is stepped in fp32."""
    sharding: str | None
    """`optimizer_sharding` for the engine's rules, or None if ZeRO could not shard its state."""

    @property
    def compresses(self) -> bool:
        return any(isinstance(optimizer, OneBitAdam) for optimizer in self.members)


@dataclass(frozen=True, eq=False)
class Layer:
    """A module with parameters of its own. Layers are taken to run once each, in the order of definition."""

    params: list[nn.Parameter]
    matrices: list[nn.Parameter]
    block: nn.Module | None
    forward: float
    """The FLOPs for one sample. `backward` is in the same unit."""
    backward: float
    inputs: float
    """The number of values for one sample. `outputs` is in the same unit."""
    outputs: float
    has_backward: bool
    reads_weights_in_backward: bool


class Workload:
    """A model with its optimizers and training settings, which the cost models ask for sizes and times."""

    def __init__(
        self, model: nn.Module, optimizers: Optimizers, job: TrainingJob, positions: dict[nn.Module, float]
    ) -> None:
        """It casts `model`. `positions` says how often each traced layer applies its weights to a sample."""
        self.model, self.optimizers, self.job = model, optimizers, job
        self.built_dtypes = {id(param): param.dtype for param in model.parameters()}
        if (dtype := weight_dtype(job.precision)) is not None:
            model.to(dtype)
        try:
            self.blocks = find_blocks(model, job.auto_wrap_policy)
        except ValueError as error:
            raise PlanError(str(error).replace("`auto_wrap_policy`", "--auto-wrap-policy")) from None
        self.units = assign_units(model, self.blocks)
        self.layers = self._find_layers(positions)
        self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())

    @cached_property
    def entries(self) -> list[ParamEntry]:
        entries = Registry(self.model).discover(self.optimizers.members)
        for entry in entries:
            entry.trainable = entry.param.requires_grad
        return entries

    def state_bytes(self, param: Tensor, elements: int) -> float:
        """The optimizers' state for that many elements of a parameter, without master weights."""
        return state_bytes(self.optimizers.state.get(id(param), 0), elements, param.dtype)

    @cached_property
    def flops(self) -> float:
        """The FLOPs of forward and backward for one sample."""
        return sum(layer.forward + layer.backward for layer in self.layers)

    @property
    def compute_seconds(self) -> float:
        """A whole step on one device, with no communication and no recomputation."""
        samples = self.job.batch_size * self.job.accumulate_grad_batches
        return self.job.step_time or samples * self.flops / (self.job.tflops * 1e12)

    def seconds(self, flops: float) -> float:
        """The time that one batch spends on work of `flops` per sample."""
        return self.compute_seconds / self.job.accumulate_grad_batches * flops / self.flops

    def backward_seconds(self, layer: Layer, recompute: bool) -> float:
        again = recompute and layer.block is not None and layer.has_backward
        return self.seconds(layer.backward + again * layer.forward)

    def activation_bytes(self, recompute: bool) -> int:
        """Assume that backward keeps each matrix's inputs and outputs: 16 widths a token in a GPT block."""
        kept: Counter[nn.Module | None] = Counter()
        entering: dict[nn.Module | None, float] = {}
        layers = [layer for layer in self.layers if layer.matrices and layer.has_backward]
        for layer in layers:
            kept[layer.block] += round(layer.inputs + layer.outputs)
            entering.setdefault(layer.block, layer.inputs)
        itemsize = self.job.compute_dtype.itemsize
        loss = 2 * 4 * layers[-1].outputs if layers else 0  # a softmax in fp32, and its gradient
        whole = itemsize * sum(kept.values()) + loss
        needed = whole
        if recompute:
            blocks = [block for block in kept if block is not None]
            stream = 4 if self.job.autocasts else itemsize  # autocast leaves the residual stream in fp32
            needed = itemsize * (kept[None] + max((kept[block] for block in blocks), default=0)) + loss
            needed = min(whole, needed + stream * sum(entering[block] for block in blocks))
        if self.job.activation_memory is not None:
            return round(self.job.activation_memory * (needed / whole if whole else 1))
        return round(needed * self.job.batch_size)

    def autocast_copies(self, recompute: bool, sharded: bool) -> int:
        """The bytes of the 16-bit copies of weights that backward keeps."""
        matrices = ((layer.block, matrix) for layer in self.layers for matrix in layer.matrices)
        return autocast_copies(matrices, recompute, sharded) if self.job.autocasts else 0

    def _find_layers(self, positions: dict[nn.Module, float]) -> list[Layer]:
        innermost = {module: block for block in self.blocks for module in block.modules()}
        count = next(iter(positions.values()), self.job.sequence_length)
        layers, input_needs_grad, experts = [], False, None
        for module in self.model.modules():
            experts = getattr(getattr(module, "config", None), "num_experts_per_tok", experts)
            if not (params := [param for param in module.parameters(recurse=False) if param.numel()]):
                continue
            count = positions.get(module, count)
            trained = any(param.requires_grad for param in params)
            # Embeddings are looked up, and tensors of shape (1, ...) are added: backward reads neither.
            added = all(param.ndim > 2 and len(param) == 1 for param in params)
            multiplies = not (isinstance(module, EMBEDDINGS) or added)
            matrices = [param for param in params if multiplies and param.ndim > 1]
            shapes = [_as_matrices(module, matrix, experts) for matrix in matrices]
            forward = count * (2 * sum(map(math.prod, shapes)) or 1)
            # A matrix product needs its weights only for the gradient of its input.
            is_product = bool(matrices) and not isinstance(module, CONVOLUTIONS)
            layers.append(
                Layer(
                    params=params,
                    matrices=matrices,
                    block=innermost.get(module),
                    forward=forward,
                    backward=forward * (input_needs_grad + trained),
                    inputs=count * sum(uses * inputs for uses, _, inputs, _ in shapes),
                    outputs=count * sum(uses * outputs for uses, outputs, _, _ in shapes),
                    has_backward=input_needs_grad or trained,
                    reads_weights_in_backward=multiplies
                    and (input_needs_grad or (trained and not is_product)),
                )
            )
            input_needs_grad |= trained
        return layers


def _as_matrices(module: nn.Module, weight: Tensor, chosen_experts: int | None) -> tuple[int, int, int, int]:
    """The number of matrices applied at each position, their outputs and inputs, and the kernel's size."""
    if isinstance(module, CONVOLUTIONS):
        return 1, weight.shape[0], weight.shape[1], math.prod(weight.shape[2:])
    *stack, outputs, inputs = weight.shape
    if type(module).__name__ == "Conv1D":  # Hugging Face's GPT-2 stores the transpose
        outputs, inputs = inputs, outputs
    return min(math.prod(stack), chosen_experts or math.prod(stack)), outputs, inputs, 1


def trace_positions(model: nn.Module, input_shape: list[int]) -> dict[nn.Module, float]:
    """Run one sample on the meta device, to see how many pixels or tokens reach each layer."""
    positions: dict[nn.Module, float] = {}

    def record(module: Any, _: object, output: Tensor) -> None:
        channels = module.out_channels if isinstance(module, CONVOLUTIONS) else module.out_features
        positions[module] = positions.get(module, 0) + output.numel() / channels

    layers = [module for module in model.modules() if isinstance(module, CONVOLUTIONS | nn.Linear)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        with torch.device("meta"), torch.no_grad():
            buffers = {name: buffer.to("meta") for name, buffer in model.named_buffers()}
            sample = torch.empty(1, *input_shape, dtype=next(model.parameters()).dtype)
            torch.func.functional_call(model.eval(), buffers, (sample,))
    except Exception as error:
        raise PlanError(
            f"The model cannot take --input-shape {input_shape} ({first_line(error)})."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    return positions


def choose_optimizers(
    model: nn.Module, name: str | None, source: ModelSource, notes: list[str]
) -> Optimizers:
    try:
        if name is None and (factory := source.optimizer()) is not None:
            return _measure([factory(model.parameters())], " from the config")
    except Exception as error:
        raise PlanError(
            f"The config's `optimizer` cannot be built ({first_line(error)}). Name one with --optimizer."
        ) from error
    if name is None and has_own_hook(model, "configure_optimizers"):
        try:
            leaves = tree_leaves(model.configure_optimizers())  # type: ignore[operator]
            if own := [leaf for leaf in leaves if isinstance(leaf, Optimizer)]:
                return _measure(own, " from configure_optimizers")
        except Exception as error:
            notes.append(
                f"configure_optimizers cannot be tried here ({first_line(error)}), so AdamW is assumed. "
                "--optimizer names another."
            )
    try:
        return _measure(_named(model, name or "adamw"), "")
    except Exception as error:
        raise PlanError(
            f"--optimizer {name!r} is not valid ({first_line(error)}). Give a class's import path, or one "
            f"of: {', '.join(OPTIMIZERS)}."
        ) from error


def _named(model: nn.Module, name: str) -> list[Optimizer]:
    factory = OPTIMIZERS.get(name.lower().replace("_", "-")) or imported(name)
    params = [param for param in model.parameters() if param.requires_grad]
    if factory is not optim.Muon:
        return [factory(params, lr=1e-3)]
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = [param for param in params if param.ndim == 2 and id(param) not in tables]
    rest = [param for param in params if param.ndim != 2 or id(param) in tables]
    return [optim.Muon(matrices), *([optim.AdamW(rest)] if rest else [])]


def _measure(members: list[Optimizer], origin: str) -> Optimizers:
    state: dict[int, float] = {}
    splits = set()
    for optimizer in members:
        for key, nbytes in state_per_element(optimizer).items():
            state[key] = state.get(key, 0) + nbytes
        for group in optimizer.param_groups:
            ndims = {param.ndim for param in group["params"] if param.requires_grad and param.numel()}
            splits |= {_split(optimizer, group, ndim) for ndim in ndims}
    known = all(type(optimizer) in KNOWN_SPLITS for optimizer in members)
    sharding = "auto" if known else "elementwise" if splits == {Split.EVEN} else "per_tensor"
    names = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in members))
    return Optimizers(members, names + origin, state, None if Split.REPLICATED in splits else sharding)


def _split(original: Optimizer, group: dict[str, Any], ndim: int) -> Split:
    """Return how ZeRO could split an optimizer like this one, which is tried out on a tiny tensor."""
    if isinstance(original, OneBitAdam):
        return Split.REPLICATED
    param = nn.Parameter(torch.ones([3] * ndim))
    accepted = inspect.signature(type(original)).parameters.keys() - {"params", "fused", "capturable"}
    optimizer = type(original)([param], **{key: value for key, value in group.items() if key in accepted})
    return choose_sharding_rule(optimizer).split
