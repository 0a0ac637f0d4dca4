"""Autograd for shards. A weight enters a graph in two ways: gathered with its unit, or read on its own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.tensor import DTensor


def track(shard: Any, whole: Tensor) -> Tensor:
    """Send the gradient of a copy that was read on its own to the unit's next reduction."""
    if (weight := _weight_of(shard)) is not None:  # without a graph too, as inside a custom function
        weight.divert_gradients(_edge(shard).node)
    return _Read.apply(shard, [whole]) if torch.is_grad_enabled() else whole


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`torch.autograd.grad`, which gives whole gradients of this rank's loss, or `backward(inputs=...)`."""
    if func is not torch.autograd.grad:
        chosen = kwargs["inputs"] if func is torch.autograd.backward else None
        return func(
            *args, **{**kwargs, "inputs": [e for x in chosen for e in _edges(x)]} if chosen else kwargs
        )
    outputs, inputs = args
    edges = [_edges(tensor) for tensor in inputs]
    options = {**kwargs, "allow_unused": True, "materialize_grads": False}
    found = iter(func(outputs, [edge for own in edges for edge in own], **options))
    results: list[Tensor | None] = []
    for position, (tensor, own) in enumerate(zip(inputs, edges, strict=True)):
        parts = [part for _ in own if (part := next(found)) is not None]
        if not parts and not kwargs["allow_unused"]:
            raise RuntimeError(
                f"The differentiated tensor at index {position} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        parts = [(p.full_tensor() if isinstance(p, DTensor) and len(own) > 1 else p) for p in parts]
        if parts:
            results.append(sum(parts[1:], parts[0]).to(tensor.dtype))
        else:
            results.append(torch.zeros_like(tensor) if kwargs["materialize_grads"] else None)
    return tuple(results)


def _weight_of(tensor: Any) -> Any:
    """None for other tensors, also for an alias that has been made to require a gradient of its own."""
    weight = getattr(getattr(tensor, "_spread", None), "owner", None)
    return weight if weight is not None and weight.shard is tensor else None


def _edges(tensor: Any) -> list[Any]:
    if (weight := _weight_of(tensor)) is None:
        return [_edge(tensor) if isinstance(tensor, Tensor) else tensor]
    whole = weight.whole
    return [_edge(tensor), *([_edge(whole)] if whole is not None and whole.requires_grad else [])]


def _edge(tensor: Tensor) -> GradientEdge:
    """Without an operation on the tensor, whose values may be elsewhere."""
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False), torch.enable_grad():
        if tensor.grad_fn is not None or not tensor.requires_grad:
            return get_gradient_edge(tensor)
        token = _Read.apply(tensor, [torch.empty(0)])
        return GradientEdge(token.grad_fn.next_functions[0][0], 0)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(shard: Tensor, box: list[Tensor]) -> Tensor:
        return box[0]

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.device = inputs[0].device

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(context.device), None
