"""What LARS and LAMB share: excluded tensors, norms of sharded tensors, and checks of a group's settings."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer

Rule = tuple[Callable[[Any], bool], str]
"""A test of a setting's value, and the words for what passes it."""
NOT_NEGATIVE: Rule = (lambda value: value >= 0, "zero or more")
POSITIVE: Rule = (lambda value: value > 0, "a positive number")
BETAS: Rule = (lambda betas: len(betas) == 2 and all(0 <= b < 1 for b in betas), "two numbers in [0, 1)")


def check_group(optimizer: Optimizer, group: dict[str, Any], rules: Mapping[str, Rule]) -> None:
    for name, (is_valid, wanted) in rules.items():
        value = group.get(name, optimizer.defaults[name])
        with suppress(TypeError):  # such as "1e-3", which YAML reads as a string
            if is_valid(value):
                continue
        raise ValueError(f"`{name}={value!r}` is not valid for {type(optimizer).__name__}. Give {wanted}.")


class LayerBatch:
    """Parameters that one foreach call can update, with their local shards viewed as real numbers."""

    def __init__(self, params: list[Tensor], excluded: bool) -> None:
        self.params = params
        self.excluded = excluded
        self.weights = [_local_part(param) for param in params]
        self.gradients = [_local_part(_gradient(param)) for param in params]

    def norms(self, *lists: list[Tensor]) -> Tensor:
        """For each list of local shards, return a row with the norms of the full tensors."""
        norm_dtype = torch.promote_types(self.weights[0].dtype, torch.float32)
        parts = [part for tensors in lists for part in tensors]
        norms = torch.stack(torch._foreach_norm(parts, 2, dtype=norm_dtype)).view(len(lists), -1)
        if not isinstance(first := self.params[0], DTensor):
            return norms
        mesh = first.device_mesh
        squares = norms.square().to(mesh.device_type)
        for axis, placement in enumerate(first.placements):
            if not placement.is_replicate() and mesh.size(axis) > 1:
                dist.all_reduce(squares, group=mesh.get_group(axis))
        return squares.sqrt().to(norms.device)

    def descend(self, updates: list[Tensor], lr: float | Tensor) -> None:
        if isinstance(lr, Tensor):
            steps = torch._foreach_mul(updates, lr.reshape(()).to(updates[0].device))
            torch._foreach_sub_(self.weights, steps)
        else:
            torch._foreach_add_(self.weights, updates, alpha=-lr)


class LayerwiseOptimizer(Optimizer):
    """The base of LARS and LAMB. It calls `_step_layers` for each batch of a group's parameters."""

    _rules: ClassVar[Mapping[str, Rule]] = {
        "lr": NOT_NEGATIVE,
        "weight_decay": NOT_NEGATIVE,
        "exclude": (lambda value: value is None or isinstance(value, bool), "True, False or None"),
    }
    _was_given_plain_tensors = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group(self, param_group, self._rules)
        super().add_param_group(param_group)
        self._note_plain_tensors()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state may be SGD's or Adam's
            for name, default in self.defaults.items():
                group.setdefault(name, default)
        self._note_plain_tensors()

    def _note_plain_tensors(self) -> None:
        params = (param for group in self.param_groups for param in group["params"])
        self._was_given_plain_tensors = not all(isinstance(param, nn.Parameter) for param in params)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for layers in self._batches(group):
                self._step_layers(layers, group)
        return loss

    def _step_layers(self, layers: LayerBatch, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _moments(self, layers: LayerBatch, name: str) -> list[Tensor]:
        for param in layers.params:
            if self.state[param].get(name) is None:
                self.state[param][name] = torch.zeros_like(param)
        return [_local_part(self.state[param][name]) for param in layers.params]

    def _batches(self, group: dict[str, Any]) -> list[LayerBatch]:
        kinds = defaultdict(list)
        for param in group["params"]:
            # DeepSpeed puts a flat tensor in the place of a group's parameters.
            is_swapped = not (isinstance(param, nn.Parameter) or self._was_given_plain_tensors)
            if getattr(param, "_fsdp_flattened", False) or (is_swapped and param.ndim == 1):
                raise RuntimeError(
                    f"{type(self).__name__} needs each tensor's norm, and the strategy has flattened the "
                    "tensors, as `FSDPStrategy` and DeepSpeed do. Use `strategy='ldp_fsdp2'` or 'ldp_zero3'."
                )
            if param.grad is not None:
                excluded = param.ndim < 2 if group["exclude"] is None else group["exclude"]
                sharding = isinstance(param, DTensor) and (param.device_mesh, param.placements)
                kinds[excluded, param.device, param.dtype, sharding].append(param)
        return [LayerBatch(params, kind[0]) for kind, params in kinds.items()]


def scale_by_trust(updates: list[Tensor], numerator: Tensor, denominator: Tensor) -> None:
    """Multiply each update by its ratio, or by 1 where a norm is zero, so that zero weights can move."""
    ratios = torch.where((numerator > 0) & (denominator > 0), numerator / denominator, 1.0)
    torch._foreach_mul_(updates, ratios.unbind())


def _local_part(tensor: Tensor) -> Tensor:
    part = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return torch.view_as_real(part) if part.is_complex() else part


def _gradient(param: Tensor) -> Tensor:
    gradient = param.grad
    assert gradient is not None
    placements = param.placements if isinstance(param, DTensor) else None
    if isinstance(gradient, DTensor) and placements not in (None, gradient.placements):
        return gradient.redistribute(placements=placements)  # a partial sum, from tensor parallelism
    return gradient.to_dense() if gradient.is_sparse else gradient
