"""Tie stage-3 units to modules, so that a module's weights are present while it runs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_dp.engine.copies import hide_from_copies, stop_hiding
from lightning_dp.engine.exports import BEFORE_SCRIPTING, refuse_if_exporting, refuse_scripting
from lightning_dp.engine.unit import unit_of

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
