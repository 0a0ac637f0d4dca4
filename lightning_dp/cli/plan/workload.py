"""Describe a model for planning: its compute time, its activations and its optimizers' state."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_dp.cli.plan.layers import CONVOLUTIONS, Layer, find_layers
from lightning_dp.cli.plan.parts import ModelPart, divide, kept_bytes, passing_bytes
from lightning_dp.cli.plan.quantities import PlanError, TrainingJob, first_line, weight_dtype
from lightning_dp.cli.plan.sources import ModelSource, has_own_hook, imported
from lightning_dp.engine.footprint import autocast_copies, quantised_blocks, state_bytes
from lightning_dp.engine.interop.optimizer_rules import KNOWN_SPLITS, choose_sharding_rule
from lightning_dp.engine.interop.state_size import state_per_element
from lightning_dp.engine.layout import Split
from lightning_dp.engine.quantised.weights import is_quantised, without_quantised
from lightning_dp.engine.registry import ParamEntry, Registry
from lightning_dp.engine.zero3.module import assign_units
from lightning_dp.optim.lamb import LAMB
from lightning_dp.optim.lars import LARS
from lightning_dp.optim.onebit_adam import OneBitAdam
from lightning_dp.pipeline.placement import place


def _adamw_8bit(*arguments: Any, **options: Any) -> Optimizer:
    for library in filter(find_spec, ("torchao", "bitsandbytes")):  # Their states are equally large.
        return imported(f"{library}.optim.AdamW8bit")(*arguments, **options)
    raise ModuleNotFoundError("it needs `pip install torchao` or `pip install bitsandbytes`")


OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adamw": optim.AdamW,
    "adamw8bit": _adamw_8bit,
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


@dataclass
class TensorPlan:
    """How tensor parallelism would split a model, or why it cannot."""

    patterns: dict[str, str] = field(default_factory=dict)
    """The strategy's argument, with paths that start at the LightningModule."""
    styles: dict[nn.Module, str] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)
    obstacle: str = ""


class Workload:
    """A model with its optimizers and training settings, which the cost models ask for sizes and times."""

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        optimizers: Optimizers,
        job: TrainingJob,
        positions: dict[nn.Module, float],
        tensor_plan: TensorPlan,
    ) -> None:
        """It casts `model`. `positions` says how often each traced layer applies its weights to a sample."""
        self.model, self.blocks, self.optimizers, self.job = model, blocks, optimizers, job
        self.tensor_plan = tensor_plan
        self.built_dtypes = {id(param): param.dtype for param in model.parameters()}
        self.parameter_count = sum(param.numel() for param in model.parameters())
        with without_quantised(model):
            if (dtype := weight_dtype(job.precision)) is not None:
                model.to(dtype)
            self.units = assign_units(model, blocks)
            self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        self.packed = quantised_blocks(model, blocks)
        self.layers = find_layers(model, blocks, job, positions)
        self.has_attention = any(layer.is_attention for layer in self.layers)
        self.parts = cache(partial(divide, self.layers, blocks, job, tensor_plan.styles))
        """The parts of the model on one of so many tensor-parallel ranks."""
        self.stage_starts = cache(lambda stages: place(model, blocks, 1, stages, None).starts)
        """The first block of each of so many pipeline stages, as the strategy would choose them."""

    @cached_property
    def is_chain(self) -> bool:
        """Whether the blocks are one list, with one shape between them, which a pipeline can cut."""
        in_one_list = any({*self.blocks} <= {*module.children()} for module in self.model.modules())
        return in_one_list and len({part.entering for part in self.parts(1)[1:-1]}) == 1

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
        """The FLOPs of forward and backward for one batch."""
        return self.job.batch_size * sum(layer.forward + layer.backward for layer in self.layers)

    def compute_seconds(self, ranks: int) -> float:
        """One rank's share of a step, with no communication and no recomputation."""
        return self.seconds(self.flops) * self.job.samples(ranks) / (ranks * self.job.batch_size)

    def seconds(self, flops: float) -> float:
        if self.job.step_time is None:
            return flops / (self.job.tflops * 1e12)
        return self.job.step_time / self.job.accumulate_grad_batches * flops / self.flops

    def backward_seconds(self, layer: Layer, recompute: bool) -> float:
        again = recompute and layer.block is not None and layer.has_backward
        return self.seconds(self.job.batch_size * (layer.backward + again * layer.forward))

    def activation_bytes(
        self, recompute: bool, stages: Sequence[list[ModelPart]] = (), in_flight: int = 1
    ) -> int:
        """The peak of a rank that has run `in_flight` forwards of its `stages`, or one of the whole model."""
        stages = stages or [self.parts(1)]
        kept = sum(kept_bytes(stage, recompute) for stage in stages) * in_flight / len(stages)
        needed = kept + max(passing_bytes(stage, recompute) for stage in stages)
        if self.job.activation_memory is None:
            return round(needed)
        whole = kept_bytes(self.parts(1), False) + passing_bytes(self.parts(1), False)
        return round(self.job.activation_memory * (needed / whole if whole else 1))

    def autocast_copies(self, recompute: bool, sharded: bool) -> int:
        """The bytes of the 16-bit copies of weights that backward keeps."""
        matrices = ((layer.block, m) for layer in self.layers for m in layer.matrices if not is_quantised(m))
        return autocast_copies(matrices, recompute, sharded) if self.job.autocasts else 0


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
