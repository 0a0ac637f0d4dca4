"""Tie stage-3 units to modules, so that a module's weights are present while it runs.

What can be done with a module whose parameters are paged, by this run or an earlier one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_dp.engine.interop.guard import looking_ordinary, unguard
from lightning_dp.engine.interop.module_copies import (
    BEFORE_SCRIPTING,
    hide_from_copies,
    refuse_if_exporting,
    refuse_scripting,
    stop_hiding,
)
from lightning_dp.engine.zero3.units import Unit, Unsharder, local_shard_of, unit_of

_SCOPE = "_lightning_dp_scope"


class _Scope:
    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(params)
        self.calls: list[ExitStack] = []
        self.hooks: list[RemovableHandle] = []


def assign_units(root: nn.Module, blocks: Sequence[nn.Module]) -> dict[int, int]:
    """Hook the modules, and number the units by the ids of their parameters.

    A parameter belongs to the innermost block around it, or outside blocks to its own module. Those
    that several share, such as tied embeddings, form units of their own.
    """
    members: dict[nn.Module, dict[int, Tensor]] = {}
    scripted: set[int] = set()
    in_blocks = set(blocks)

    def visit(module: nn.Module, block: nn.Module | None) -> None:
        if isinstance(module, torch.jit.ScriptModule):  # takes no hooks and evades guards
            scripted.update(map(id, module.parameters()))
            return
        block = module if module in in_blocks else block
        for param in module.parameters(recurse=False):
            members.setdefault(module if block is None else block, {})[id(param)] = param
        for child in module.children():
            visit(child, block)

    visit(root, None)
    users: dict[int, tuple[int, ...]] = {}
    for number, params in enumerate(members.values()):
        users.update((key, (*users.get(key, ()), number)) for key in params if key not in scripted)
    unhook(root)
    hook({module: list(params.values()) for module, params in members.items()})
    numbers = {sharing: number for number, sharing in enumerate(dict.fromkeys(users.values()))}
    return {key: numbers[sharing] for key, sharing in users.items()}


def hook(members: Mapping[nn.Module, list[Tensor]]) -> None:
    for module, params in members.items():
        hide_from_copies(module)
        refuse_scripting(module)
        scope = vars(module)[_SCOPE] = _Scope(params)
        scope.hooks.append(module.register_forward_pre_hook(_enter, prepend=True))
        scope.hooks.append(module.register_forward_hook(_leave, always_call=True))


def unhook(root: nn.Module) -> dict[nn.Module, list[Tensor]]:
    """Take the hooks off the modules that are not running, and return what `hook` needs to put them back."""
    members = {}
    for module in root.modules():
        if (scope := vars(module).get(_SCOPE)) and not scope.calls:
            members[module] = vars(module).pop(_SCOPE).params
            del vars(module)[BEFORE_SCRIPTING]
            for handle in scope.hooks:
                handle.remove()
    stop_hiding(root)
    return members


def _enter(module: nn.Module, _: object) -> None:
    refuse_if_exporting()
    _lend(vars(module)[_SCOPE])


def _leave(module: nn.Module, *_: object) -> None:
    _take_back(vars(module)[_SCOPE])


@torch.compiler.disable
def _lend(scope: _Scope) -> None:
    scope.calls.append(ExitStack())
    for unit in dict.fromkeys(map(unit_of, scope.params)):
        if unit is not None:
            scope.calls[-1].enter_context(unit.lend(to_its_module=True))


@torch.compiler.disable
def _take_back(scope: _Scope) -> None:
    if scope.calls:
        scope.calls.pop().close()


def units_in(module: nn.Module) -> list[Unit]:
    return [unit for unit in dict.fromkeys(map(unit_of, module.parameters())) if unit is not None]


def commit_edits(module: nn.Module) -> None:
    """Call it before a meeting after which the shards are used."""
    for unsharder in _unsharders_of(module):
        unsharder.commit_edits()


def flush(module: nn.Module, even_if_viewed: bool = False) -> None:
    """Bring the shards of a module's parameters up to date, whichever run they come from."""
    for unsharder in _unsharders_of(module):
        unsharder.flush(even_if_viewed)


def local_state_dict(module: nn.Module) -> dict[str, Any]:
    """The module's state dict, with this rank's `Piece` in place of each paged parameter."""
    if not units_in(module):
        return module.state_dict()
    flush(module)
    state = module.state_dict(keep_vars=True)
    tensors = {k: v for k, v in state.items() if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)}
    state.update({k: local_shard_of(v) or v.detach() for k, v in tensors.items()})
    return state


@contextmanager
def emptied(module: nn.Module) -> Iterator[None]:
    """A context in which the module can be cast and moved without a gather."""
    flush(module, even_if_viewed=True)
    with ExitStack() as stack:
        for unit in units_in(module):
            for weights in unit.buckets:
                stack.enter_context(weights.emptied())
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase) and units_in(layer):  # a move makes it compute with its weights
                keep = partial(setattr, layer, "_flat_weight_refs", layer._flat_weight_refs)
                vars(layer)["_init_flat_weights"] = keep
                stack.callback(vars(layer).pop, "_init_flat_weights")
        yield


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """A context in which it is an ordinary module, which can be copied, scripted or exported as it is."""
    units = units_in(module)
    params: list[Any] = [
        slot.param for unit in units for weights in unit.buckets for slot in weights.param_views
    ]
    with ExitStack() as stack:
        for unit in units:
            stack.enter_context(unit.present())
            for weights in unit.buckets:
                stack.enter_context(weights.with_own_storages())
        for param in params:
            stack.enter_context(looking_ordinary(param))
        scopes, holders = unhook(module), [param._use_count() for param in params]
        try:
            yield
            if any(param._use_count() > before for param, before in zip(params, holders, strict=True)):
                for unsharder in _unsharders_of(module):  # a graph holds the weights themselves
                    unsharder.pin_units_in_use()
        finally:
            if any(unit_of(param) in units for param in params):  # unless a run has taken the model over
                hook(scopes)
    flush(module)


def make_whole(module: nn.Module) -> None:
    """Turn the parameters that stage 3 has left sharded into ordinary ones, in host memory."""
    unhook(module)
    for unsharder in _unsharders_of(module):
        unsharder.flush_together(even_if_viewed=True)
    for unit in units_in(module):
        with unit.present(watch=False):
            params = [slot.param for weights in unit.buckets for slot in weights.param_views]
            wholes = [param.data.to("cpu", copy=True) for param in params]
        unit.unsharder.drop(unit)
        for param, whole in zip(params, wholes, strict=True):
            unguard(param)
            param.grad, param.data = None, whole
        unit.unsharder.free_buffers()


def is_held_whole(module: nn.Module) -> bool:
    return any(unit.users for unit in units_in(module))


def _unsharders_of(module: nn.Module) -> list[Unsharder]:
    return list(dict.fromkeys(unit.unsharder for unit in units_in(module)))
