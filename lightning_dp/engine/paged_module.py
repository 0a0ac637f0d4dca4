"""What can be done with a module whose parameters are paged, by this run or an earlier one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_dp.engine.guard import unguard
from lightning_dp.engine.scopes import hook, unhook
from lightning_dp.engine.unit import Unit, piece_of, unit_of


def units_in(module: nn.Module) -> list[Unit]:
    return [unit for unit in dict.fromkeys(map(unit_of, module.parameters())) if unit is not None]


def flush(module: nn.Module, even_if_viewed: bool = False, announce: bool = False) -> None:
    """Bring the shards of a module's parameters up to date, whichever run they come from."""
    for pager in dict.fromkeys(unit.pager for unit in units_in(module)):
        pager.flush(even_if_viewed, announce)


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
    with ExitStack() as stack:
        for unit in units_in(module):
            stack.enter_context(unit.present())
        stack.callback(hook, unhook(module))  # so that it can be copied, scripted or exported as it is
        yield
    flush(module, announce=True)


def make_whole(module: nn.Module) -> None:
    """Turn the parameters that an earlier stage-3 run has left sharded into ordinary ones."""
    unhook(module)
    for unit in units_in(module):
        with unit.present():
            wholes = [(slot.param, slot.param.data.clone()) for w in unit.buckets for slot in w.slots]
        unit.pager.flush(even_if_viewed=True)
        for param, whole in wholes:
            unguard(param)
            param.data = whole
