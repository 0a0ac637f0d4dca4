"""A sharded model's state outside the step: clipping, saving, loading, `to`, and making the model whole."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_dp._compat.patches import override_on
from lightning_dp.checkpoint.boxes import read_box
from lightning_dp.comm.messages import map_leaves
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.engine.gradient_shards import ShardedGrad
from lightning_dp.engine.interop.module_copies import modules_of, ordinary_form, set_class_and_fields
from lightning_dp.engine.optimizer import ManagedOptimizer
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.quantised_optimizer import BlockSteps
from lightning_dp.fsdp2.settings import without_float8
from lightning_dp.fsdp2.shard import Shard, allow_raw_reads, bare, current, part_as_shard, plain_copy

_RNN_ATTRIBUTES = {"_flat_weights", "_flat_weight_refs"}


def local_gradients(
    params: Iterable[Tensor], context: MeshContext, per_rank: Collection[int]
) -> LocalGradients:
    """Collect this rank's gradients for a norm. Of the ranks that hold the same elements, one counts them."""
    gradients = LocalGradients(context.everyone, sharded=True)
    first_replica, first_part = (context.mesh.get_local_rank(name) == 0 for name in ("replicate", "tensor"))
    with bare():
        for param in params:
            grad = param.grad
            if isinstance(grad, DTensor) and grad._local_tensor.numel():
                names = grad.device_mesh.mesh_dim_names or ()
                split = "tensor" in names and not grad.placements[-1].is_replicate()
                counts = first_replica and (first_part or split)
                (gradients.shards if counts else gradients.copies).append(grad._local_tensor)
            elif grad is not None and not isinstance(grad, DTensor) and grad.numel():
                counted = gradients.shards if id(param) in per_rank else gradients.replicated
                counted.append(grad._values() if grad.is_sparse else grad)
    return gradients


def as_plain_dtensor(value: Any) -> Any:
    """Return a DTensor without our class or torchao's wrapper, which a checkpoint must not need."""
    if not isinstance(value, DTensor):
        return value
    # `from_local` would move an offloaded shard to the GPU.
    return DTensor(without_float8(value._local_tensor).detach(), value._spec, requires_grad=False)


class HiddenParameters(dict[str, Any]):
    """A module's `_parameters`, some of which are hidden from `nn.Module.to`."""

    def __init__(self, params: dict[str, Any], is_hidden: Callable[[Any], bool]) -> None:
        super().__init__(dict.items(params))
        self._is_hidden = is_hidden

    def items(self) -> Any:
        return [(name, param) for name, param in super().items() if not self._is_hidden(param)]


def keep_sharded(module: nn.Module) -> None:
    """Keep `load_state_dict(assign=True)` and `to` from replacing the module's shards."""
    module.register_load_state_dict_pre_hook(_load_parts)
    module._register_state_dict_hook(_mark_entries)
    vars(module)["_apply"] = partial(_apply, module)


def _mark_entries(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    for name in module._parameters:
        allow_raw_reads(state_dict.get(prefix + name))


def _apply(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    def is_sharded(param: Tensor | None) -> bool:
        return param is not None and isinstance(current(param), Shard)

    for shard in map(current, filter(is_sharded, module._parameters.values())):
        sample = shard._distributed.local.new_empty([1] * shard.ndim)
        context, converted = shard._distributed.context, convert(sample)
        low_dtype = None if context.settings.autocasts else context.settings.low_dtype
        is_in_use = converted.dtype in (sample.dtype, low_dtype)
        if not is_in_use or converted.device not in (sample.device, context.settings.device):
            raise RuntimeError(
                f"{shard._distributed} is sharded, and cannot change its device or dtype. Convert a "
                "`copy.deepcopy` of the model, or use `strategy='ldp_zero2'`."
            )
    if isinstance(module, FSDPModule):
        module.reshard()  # Later, it would put its shards into the temporary dict below.
    with ExitStack() as undo:
        override_on(module, "_parameters", HiddenParameters(module._parameters, is_sharded), undo)
        return type(module)._apply(module, convert, recurse)


def _load_parts(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    for name, shard in module._parameters.items() if metadata.get("assign_to_params_buffers") else ():
        value = state_dict.get(prefix + name)
        if isinstance(shard, Shard) and isinstance(value, Tensor) and value.shape == shard.shape:
            state_dict[prefix + name] = shard.detach().copy_(value.detach())


def optimizer_state_for(param: Tensor | None, whole: Any) -> Any:
    """Return one loaded entry of a parameter's state, placed as the optimizer would have made it."""
    if not isinstance(whole, Tensor):
        return whole
    if isinstance(param, Shard) and whole.shape == param.shape:
        return as_plain_dtensor(part_as_shard(whole, param))
    return read_box(whole, [0] * whole.ndim, whole.shape) if not whole.is_sparse else whole.clone()


class WholeModule:
    """Makes a sharded module an ordinary one with whole weights: until `restore`, or for good with `keep`.

    All ranks must create it, and end it in the same way. Meanwhile the sharded form is set aside, untouched.
    """

    def __init__(self, root: nn.Module, context: MeshContext, device: torch.device) -> None:
        self._context = context
        self._wholes: dict[Shard, Any] = {}
        self._gradients: dict[Shard, ShardedGrad] = {}
        self._dtypes: dict[Shard, torch.dtype] = {}
        self._forms: dict[nn.Module, tuple[type, dict[str, Any], dict[str, Any]]] = {}
        for module in modules_of(root):
            kind, fields = ordinary_form(module)
            fields["_parameters"] = {n: self._whole(p, device) for n, p in fields["_parameters"].items()}
            self._forms[module] = type(module), vars(module), dict(fields)
            set_class_and_fields(module, kind, fields)
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()

    def share_gradients(self) -> None:
        """Make each `.grad` a proxy for the shard's, and send the gradients of new forwards to the shards."""
        for shard, whole in self._wholes.items():
            if (gradient := shard.grad) is not None:
                read = partial(_zeroed_if_due, gradient, self._gradients, shard)
                whole.grad = self._gradients[shard] = ShardedGrad(
                    whole.shape, whole.stride(), whole, whole.device, read
                )
            if whole.requires_grad:
                whole.register_post_accumulate_grad_hook(partial(_send_to_shard, shard))

    def is_sharded_anew(self) -> bool:
        return any(
            type(p) is Shard and p not in self._wholes for m in self._forms for p in m._parameters.values()
        )

    def restore(self, keep_values: bool) -> None:
        for module, (kind, sharded, before) in self._forms.items():
            now = vars(module)
            set_class_and_fields(module, kind, sharded)
            for name in (before.keys() - now.keys()) - _RNN_ATTRIBUTES:
                del sharded[name]
            changed = (name for name in now if name not in before or now[name] is not before[name])
            sharded.update({name: now[name] for name in changed if name not in _RNN_ATTRIBUTES})
            if keep_values:
                self._store(module, now["_parameters"])
        if keep_values:
            self._store_gradients()
        self._context.changes += 1
        self._context.has_new_writes = True

    def keep(self, optimizers: Iterable[Optimizer]) -> None:
        """Stay whole. Whatever still refers to a shard gets the whole parameter from now on."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["params"][:] = [self._wholes.get(param, param) for param in group["params"]]
            with ManagedOptimizer.opened(optimizer):
                state = getattr(optimizer, "state", {})
                for shard in [key for key in state if type(key) is Shard and key in self._wholes]:
                    state[self._wholes[shard]] = state.pop(shard)
                if (steps := BlockSteps.of(optimizer)) is not None:
                    steps.follow(self._wholes)
        for shard, whole in self._wholes.items():
            shard.grad = None
            vars(shard)["_successor"] = whole

    def _whole(self, param: Any, device: torch.device) -> Any:
        shard = None if param is None else current(param)
        if type(shard) is not Shard or shard._distributed.context is not self._context:
            return param
        if shard not in self._wholes:
            with torch.inference_mode(False):
                self._wholes[shard] = whole = plain_copy(shard, for_computing=True)
                whole.data, self._dtypes[shard] = whole.data.to(device), whole.dtype
        return self._wholes[shard]

    def _store(self, module: nn.Module, wholes: dict[str, Any]) -> None:
        for name, shard in list(module._parameters.items()):
            if type(shard) is Shard and shard in self._wholes:
                if (whole := wholes.get(name)) is None:
                    raise RuntimeError(
                        f"{shard._distributed} is sharded, and cannot be removed in `full_parameters()`."
                    )
                if whole.dtype != self._dtypes[shard]:
                    raise RuntimeError(
                        f"{shard._distributed} is sharded, and cannot keep another dtype after "
                        "`full_parameters()`. Convert a `copy.deepcopy`, or set `unshard_after_run=True`."
                    )
                shard._distributed.store(whole.detach())
                shard.requires_grad_(whole.requires_grad)
            elif name in wholes:
                module._parameters[name] = wholes[name]
        module._parameters.update({name: p for name, p in wholes.items() if name not in module._parameters})

    def _store_gradients(self) -> None:
        for shard, whole in self._wholes.items():
            if whole.grad is not (given := self._gradients.get(shard)):
                shard.grad = whole.grad
            elif given is not None:
                given.whole()


def make_state_whole(optimizer: Optimizer) -> None:
    """Gather the optimizer's sharded state to the CPU. All ranks must call it."""
    if (steps := BlockSteps.of(optimizer)) is not None:
        steps.release(torch.device("cpu"))
    for param, state in getattr(optimizer, "state", {}).items():
        optimizer.state[param] = map_leaves(
            lambda _, x: x.full_tensor().cpu() if type(x) is Shard else x, state
        )


def forget_earlier_sharding(root: nn.Module) -> None:
    """`fully_shard` keeps a table of its own, and would refuse a module that has been made whole."""
    for module in root.modules():
        _composable_state._module_state_mapping.pop(module, None)


def _zeroed_if_due(gradient: Tensor, proxies: dict[Shard, ShardedGrad], shard: Shard) -> Tensor:
    if proxies[shard].zeroed:
        proxies[shard].zeroed = False
        gradient.zero_()
    return gradient


def _send_to_shard(shard: Shard, whole: Tensor) -> None:
    if isinstance(proxy := whole.grad, ShardedGrad):
        gradient, proxy.incoming = proxy.incoming, None
    else:
        gradient, whole.grad = whole.grad, None
    shard._distributed.owner.take_stray((gradient,))
