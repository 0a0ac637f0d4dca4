"""List a model's layers in order, each with its FLOPs and the values that backward keeps. Nothing is run."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lightning_dp.cli.plan.quantities import TrainingJob

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
CONVOLUTIONS = nn.modules.conv._ConvNd

# The names that attention's first projection goes by, without PEFT's suffix.
_QUERY = re.compile(r"(w|to_|linear_)?(q|query)(_b)?(_proj|_lin|_linear)?", re.IGNORECASE)
_FUSED = re.compile(r"(w|to_)?qkv(_proj)?|c_attn|query_key_value", re.IGNORECASE)
_FUSED_ATTENTION_SPEED = 0.35 * 989 / 400
"""FlashAttention-2 reaches 35% of an H100's 989 TFLOPS (arXiv:2407.08608), where other layers sustain 400."""
_HEAD_SIZE = 64  # for a model that does not say how many heads it has


@dataclass(frozen=True, eq=False)
class Layer:
    """A module with parameters of its own, or the attention that follows it. Each is taken to run once."""

    module: nn.Module
    params: list[nn.Parameter]
    matrices: list[nn.Parameter]
    block: nn.Module | None
    forward: float
    """The FLOPs for one sample, scaled up for a slower kernel. `backward` is in the same unit."""
    backward: float
    inputs: float
    """The number of values for one sample. `outputs` and `inner` are in the same unit."""
    outputs: float
    has_backward: bool
    reads_weights_in_backward: bool
    inner: float = 0
    """What else backward keeps: attention's probabilities, or the activated gate of an MLP."""

    @property
    def is_attention(self) -> bool:
        return not self.params


def find_layers(
    model: nn.Module, blocks: list[nn.Module], job: TrainingJob, positions: dict[nn.Module, float]
) -> list[Layer]:
    """`positions` says how often each traced layer applies its weights to a sample."""
    innermost = {module: block for block in blocks for module in block.modules()}
    count = next(iter(positions.values()), job.sequence_length)
    layers, input_needs_grad, experts = [], False, None
    for path, module in model.named_modules():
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
        inputs = count * sum(uses * inputs for uses, _, inputs, _ in shapes)
        outputs = count * sum(uses * outputs for uses, outputs, _, _ in shapes)
        if "lora_" in path:  # An adapter shares its wide side with the layer that it adapts.
            inputs, outputs = 0, min(inputs, outputs)
        # A matrix product needs its weights only for the gradient of its input.
        is_product = bool(matrices) and not isinstance(module, CONVOLUTIONS)
        layers.append(
            Layer(
                module=module,
                params=params,
                matrices=matrices,
                block=innermost.get(module),
                forward=forward,
                backward=forward * (input_needs_grad + trained),
                inputs=inputs,
                outputs=outputs,
                has_backward=input_needs_grad or trained,
                reads_weights_in_backward=multiplies and (input_needs_grad or (trained and not is_product)),
            )
        )
        input_needs_grad |= trained
        if is_product and (width := _attention_width(path, module, shapes[0])):
            layers.append(_attention(layers[-1], _surroundings(model, path), width, count, job))
    return _with_gates(layers)


def _as_matrices(module: nn.Module, weight: Tensor, chosen_experts: int | None) -> tuple[int, int, int, int]:
    """The number of matrices applied at each position, their outputs and inputs, and the kernel's size."""
    if isinstance(module, CONVOLUTIONS):
        return 1, weight.shape[0], weight.shape[1], math.prod(weight.shape[2:])
    *stack, outputs, inputs = weight.shape
    if type(module).__name__ == "Conv1D":  # Hugging Face's GPT-2 stores the transpose
        outputs, inputs = inputs, outputs
    return min(math.prod(stack), chosen_experts or math.prod(stack)), outputs, inputs, 1


def _attention_width(path: str, module: nn.Module, shape: tuple[int, int, int, int]) -> int:
    """The width of all heads together if the module makes attention's queries, or else 0."""
    *outer, name = path.removesuffix(".base_layer").split(".")
    _, outputs, inputs, _ = shape
    if _QUERY.fullmatch(name):
        return outputs
    is_in_attention = "lora_" not in path and re.search("attn|attention", ".".join([*outer, name]).lower())
    is_fused = _FUSED.fullmatch(name) or (is_in_attention and outputs == 3 * inputs)
    return inputs if is_fused or isinstance(module, nn.MultiheadAttention) else 0


def _surroundings(model: nn.Module, path: str) -> list[Any]:
    """The module at `path` and those around it, innermost first, each followed by its config."""
    names = path.split(".")
    modules = [model.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1)]
    return [holder for module in modules for holder in (module, getattr(module, "config", None))]


def _attention(query: Layer, holders: list[Any], width: int, count: float, job: TrainingJob) -> Layer:
    def setting(*names: str, default: Any) -> Any:
        found = (getattr(holder, name, None) for holder in holders for name in names)
        return next((value for value in found if isinstance(value, type(default))), default)

    is_eager = (job.attention or setting("_attn_implementation", default="")) == "eager"
    heads = setting("num_heads", "num_attention_heads", "n_head", "heads", default=-(-width // _HEAD_SIZE))
    forward = 4 * count * count * width  # queries by keys, and probabilities by values
    in_fp32 = max(4 / job.compute_dtype.itemsize, 1)
    if is_eager:  # It keeps the softmax in fp32, and a copy in the dtype of the values.
        backward, inner = 2 * forward, heads * count * count * (in_fp32 + (in_fp32 > 1))
    else:  # A fused kernel skips what a causal mask hides, and computes the scores again in backward.
        takes_tokens = any(isinstance(module, EMBEDDINGS) for module in holders[-2].modules())
        forward /= _FUSED_ATTENTION_SPEED * (2 if setting("is_causal", default=takes_tokens) else 1)
        backward, inner = 2.5 * forward, heads * count * in_fp32
    backward *= query.has_backward
    return Layer(query.module, [], [], query.block, forward, backward, 0, 0, query.has_backward, False, inner)


def _with_gates(layers: list[Layer]) -> list[Layer]:
    """An MLP is gated if it widens to twice the values that it narrows from."""
    widened: dict[nn.Module | None, list[float]] = defaultdict(list)
    for layer in layers:
        if layer.block is not None and 0 < layer.inputs < layer.outputs:
            widened[layer.block].append(layer.outputs)

    def is_gated(layer: Layer) -> bool:
        widths = widened[layer.block]
        return layer.inputs > layer.outputs and (
            widths.count(layer.inputs) == 2 or 2 * layer.inputs in widths
        )

    return [replace(layer, inner=layer.inputs) if is_gated(layer) else layer for layer in layers]
