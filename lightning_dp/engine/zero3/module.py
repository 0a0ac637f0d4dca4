"""Operations on a module with ZeRO-3 parameters, and the hooks that unshard them during its forward.

The parameters may have been sharded by this run or by an earlier one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_dp.comm.heap import return_freed_memory
from lightning_dp.engine.interop import module_copies
from lightning_dp.engine.interop.guard import as_plain_parameter, provider_of, unguard
from lightning_dp.engine.interop.param_data import moving_data
from lightning_dp.engine.layout import ParamView
from lightning_dp.engine.zero3.units import Unit, UnitPart, Unsharder, local_shard_of, unit_of

_SCOPE = "_lightning_dp_scope"


class _Scope:
    """The parameters that a module's forward unshards, its hooks, and a context for each running call."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(params)
        self.calls: list[ExitStack] = []
        self.hooks: list[RemovableHandle] = []


def assign_units(root: nn.Module, blocks: Sequence[nn.Module]) -> dict[int, int]:
    """Add the forward hooks, and return what `number_units` does."""
    members, scripted = _members(root, blocks)
    _remove_hooks(root)
    _add_hooks({module: list(params.values()) for module, params in members.items()})
    return _number(members, scripted)


def number_units(root: nn.Module, blocks: Sequence[nn.Module]) -> dict[int, int]:
    """Return the number of each parameter's unit, by the parameter's id.

    A parameter belongs to the innermost block around it, or outside blocks to its own module. Parameters that
    several blocks share, such as tied embeddings, form units of their own.
    """
    return _number(*_members(root, blocks))


def _number(members: dict[nn.Module, dict[int, Tensor]], scripted: set[int]) -> dict[int, int]:
    users: dict[int, tuple[int, ...]] = {}
    for number, params in enumerate(members.values()):
        users.update((key, (*users.get(key, ()), number)) for key in params if key not in scripted)
    numbers = {sharing: number for number, sharing in enumerate(dict.fromkeys(users.values()))}
    return {key: numbers[sharing] for key, sharing in users.items()}


def _members(
    root: nn.Module, blocks: Sequence[nn.Module]
) -> tuple[dict[nn.Module, dict[int, Tensor]], set[int]]:
    """Return the parameters that each module's forward needs, by id, and the ids of TorchScript's."""
    members: dict[nn.Module, dict[int, Tensor]] = {}
    scripted: set[int] = set()
    in_blocks = set(blocks)

    def visit(module: nn.Module, block: nn.Module | None) -> None:
        if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks, and reads past guards.
            scripted.update(map(id, module.parameters()))
            return
        block = module if module in in_blocks else block
        for param in module.parameters(recurse=False):
            members.setdefault(module if block is None else block, {})[id(param)] = param
        for child in module.children():
            visit(child, block)

    visit(root, None)
    return members, scripted


def _add_hooks(members: Mapping[nn.Module, list[Tensor]]) -> None:
    for module, params in members.items():
        module_copies.hide_from_copies(module)
        module_copies.refuse_scripting(module)
        scope = vars(module)[_SCOPE] = _Scope(params)
        scope.hooks.append(module.register_forward_pre_hook(_pre_forward, prepend=True))
        scope.hooks.append(module.register_forward_hook(_post_forward, always_call=True))


def _remove_hooks(root: nn.Module) -> dict[nn.Module, list[Tensor]]:
    """Unhook the modules that are not running, and return what `_add_hooks` needs to hook them again."""
    members = {}
    for module in root.modules():
        if (scope := vars(module).get(_SCOPE)) and not scope.calls:
            members[module] = vars(module).pop(_SCOPE).params
            del vars(module)[module_copies.BEFORE_SCRIPTING]
            for handle in scope.hooks:
                handle.remove()
    module_copies.stop_hiding(root)
    return members


def _pre_forward(module: nn.Module, _: object) -> None:
    module_copies.refuse_if_exporting()
    _enter_scope(vars(module)[_SCOPE])


def _post_forward(module: nn.Module, *_: object) -> None:
    _exit_scope(vars(module)[_SCOPE])


@torch.compiler.disable
def _enter_scope(scope: _Scope) -> None:
    scope.calls.append(ExitStack())
    for part in dict.fromkeys(map(provider_of, scope.params)):
        if isinstance(part, UnitPart):
            scope.calls[-1].enter_context(part.provide(for_own_module=True))


@torch.compiler.disable
def _exit_scope(scope: _Scope) -> None:
    if scope.calls:
        scope.calls.pop().close()


def units_in(module: nn.Module) -> list[Unit]:
    return [unit for unit in dict.fromkeys(map(unit_of, module.parameters())) if unit is not None]


def commit_edits(module: nn.Module) -> None:
    """Apply users' edits to the shards. It may negotiate, so call it before the op that uses them."""
    for unsharder in _unsharders_of(module):
        unsharder.commit_edits()


def flush(module: nn.Module, even_if_viewed: bool = False) -> None:
    """Bring the shards of a module's parameters up to date, whichever run they come from."""
    for unsharder in _unsharders_of(module):
        unsharder.flush(even_if_viewed)


def local_state_dict(module: nn.Module) -> dict[str, Any]:
    """Return the module's state dict, with this rank's `LocalShard` in place of each ZeRO-3 parameter."""
    if not units_in(module):
        return module.state_dict()
    flush(module)
    state = module.state_dict(keep_vars=True)
    tensors = {k: v for k, v in state.items() if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)}
    state.update({k: local_shard_of(v) or v.detach() for k, v in tensors.items()})
    return state


@contextmanager
def emptied(module: nn.Module) -> Iterator[None]:
    """Let the module be cast and moved without an all-gather."""
    flush(module, even_if_viewed=True)
    with ExitStack() as stack:
        for unit in units_in(module):
            for weights in unit.buckets:
                stack.enter_context(weights.emptied())
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase) and units_in(layer):  # Moving it would flatten its weights.
                keep = partial(setattr, layer, "_flat_weight_refs", layer._flat_weight_refs)
                vars(layer)["_init_flat_weights"] = keep
                stack.callback(vars(layer).pop, "_init_flat_weights")
        yield


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Make the module an ordinary one for a while, so that it can be copied, scripted or exported."""
    units = units_in(module)
    params: list[Any] = [v.param for unit in units for weights in unit.buckets for v in weights.param_views]
    with ExitStack() as stack:
        for unit in units:
            for part in list(unit.parts.values()):
                stack.enter_context(part.unsharded())
            for weights in unit.buckets:
                stack.enter_context(weights.with_own_storages())
        for param in params:
            stack.enter_context(as_plain_parameter(param))
        scopes, use_counts = _remove_hooks(module), [param._use_count() for param in params]
        try:
            yield
            if any(param._use_count() > before for param, before in zip(params, use_counts, strict=True)):
                for unsharder in _unsharders_of(module):  # An autograd graph holds the weights.
                    unsharder.pin_units_in_use()
        finally:
            if any(unit_of(param) in units for param in params):  # A new run may have replaced the units.
                _add_hooks(scopes)
    flush(module)


def make_whole(module: nn.Module, device: torch.device | None = None) -> None:
    """Turn the parameters that stage 3 has left sharded into ordinary ones, by default in host memory."""
    _remove_hooks(module)
    for unsharder in _unsharders_of(module):
        unsharder.flush_together(even_if_viewed=True)
    for param in module.parameters():
        make_unit_whole(param, device or torch.device("cpu"))


def make_unit_whole(param: Tensor, device: torch.device) -> None:
    """If a parameter is sharded, turn it and the rest of its unit into ordinary ones.

    All ranks must call it, after a negotiation.
    """
    if (unit := unit_of(param)) is None:
        return
    unit.unsharder.flush(even_if_viewed=True)
    unit.unsharder.free_buffers()
    wholes: dict[ParamView, Tensor] = {}
    for weights in unit.buckets:
        if unit.users:
            wholes |= {view: view.param.data.to(device, copy=True) for view in weights.param_views}
        else:
            with unit.unsharder.transport.compute_streams.joined():
                wholes |= weights.gather_for_good(device)
    unit.unsharder.drop(unit)
    with moving_data():
        for view, values in wholes.items():
            unguard(view.param)
            view.param.grad, view.param.data = None, values
    return_freed_memory(sum(values.nbytes for values in wholes.values()))


def is_held_whole(module: nn.Module) -> bool:
    return any(unit.users for unit in units_in(module))


def _unsharders_of(module: nn.Module) -> list[Unsharder]:
    return list(dict.fromkeys(unit.unsharder for unit in units_in(module)))
