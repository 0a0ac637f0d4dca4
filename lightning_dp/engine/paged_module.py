"""What can be done with a module whose parameters are paged, by this run or an earlier one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_dp.engine.guard import looking_ordinary, unguard
from lightning_dp.engine.pager import Pager
from lightning_dp.engine.scopes import hook, unhook
from lightning_dp.engine.unit import Unit, piece_of, unit_of


def units_in(module: nn.Module) -> list[Unit]:
    return [unit for unit in dict.fromkeys(map(unit_of, module.parameters())) if unit is not None]


def commit_edits(module: nn.Module) -> None:
    """Call it before a meeting after which the shards are used."""
    for pager in _pagers_of(module):
        pager.commit_edits()


def flush(module: nn.Module, even_if_viewed: bool = False) -> None:
    """Bring the shards of a module's parameters up to date, whichever run they come from."""
    for pager in _pagers_of(module):
        pager.flush(even_if_viewed)


def local_state_dict(module: nn.Module) -> dict[str, Any]:
    """The module's state dict, with this rank's `Piece` in place of each paged parameter."""
    if not units_in(module):
        return module.state_dict()
    flush(module)
    state = module.state_dict(keep_vars=True)
    tensors = {k: v for k, v in state.items() if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)}
    state.update({k: piece_of(v) or v.detach() for k, v in tensors.items()})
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
    params: list[Any] = [slot.param for unit in units for weights in unit.buckets for slot in weights.slots]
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
                for pager in _pagers_of(module):  # a graph holds the weights themselves
                    pager.pin_units_in_use()
        finally:
            if any(unit_of(param) in units for param in params):  # unless a run has taken the model over
                hook(scopes)
    flush(module)


def make_whole(module: nn.Module) -> None:
    """Turn the parameters that stage 3 has left sharded into ordinary ones, in host memory."""
    unhook(module)
    for pager in _pagers_of(module):
        pager.flush_together(even_if_viewed=True)
    for unit in units_in(module):
        with unit.present(watch=False):
            params = [slot.param for weights in unit.buckets for slot in weights.slots]
            wholes = [param.data.to("cpu", copy=True) for param in params]
        unit.pager.drop(unit)
        for param, whole in zip(params, wholes, strict=True):
            unguard(param)
            param.grad, param.data = None, whole
        unit.pager.free_buffers()


def is_held_whole(module: nn.Module) -> bool:
    return any(unit.users for unit in units_in(module))


def _pagers_of(module: nn.Module) -> list[Pager]:
    return list(dict.fromkeys(unit.pager for unit in units_in(module)))
