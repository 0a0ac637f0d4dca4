"""Turn a sharded module into an ordinary one with whole weights, for a while or for good."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.optim import Optimizer

from lightning_dp.comm.trees import map_leaves
from lightning_dp.engine.copies import become, modules_of, ordinary_form
from lightning_dp.engine.sharded_grad import ShardedGrad
from lightning_dp.strategies.fsdp2.shard import Shard, current, plain_copy
from lightning_dp.strategies.fsdp2.spread import Team


class WholeModule:
    """All ranks must make it, and end it alike. The sharded form is set aside meanwhile, untouched."""

    def __init__(self, root: nn.Module, team: Team, device: torch.device) -> None:
        self._team = team
        self._wholes: dict[Shard, Any] = {}
        self._gradients: dict[Shard, ShardedGrad] = {}
        self._dtypes: dict[Shard, torch.dtype] = {}
        self._forms: dict[nn.Module, tuple[type, dict[str, Any], dict[str, Any]]] = {}
        for module in modules_of(root):
            kind, fields = ordinary_form(module)
            fields["_parameters"] = {n: self._whole(p, device) for n, p in fields["_parameters"].items()}
            self._forms[module] = type(module), vars(module), dict(fields)
            become(module, kind, fields)
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()

    def share_gradients(self) -> None:
        """`.grad` stands for the shard's, and that of a forward that runs meanwhile goes to the shard."""
        for shard, whole in self._wholes.items():
            if (gradient := shard.grad) is not None:
                read = partial(_zeroed_if_due, gradient, self._gradients, shard)
                whole.grad = self._gradients[shard] = ShardedGrad(
                    whole.shape, whole.stride(), whole, whole.device, read
                )
            if whole.requires_grad:
                whole.register_post_accumulate_grad_hook(partial(_pass_on, shard))

    def is_sharded_anew(self) -> bool:
        return any(
            type(p) is Shard and p not in self._wholes for m in self._forms for p in m._parameters.values()
        )

    def restore(self, keep_values: bool) -> None:
        for module, (kind, sharded, before) in self._forms.items():
            now = vars(module)
            become(module, kind, sharded)
            for name in (before.keys() - now.keys()) - _OF_RECURRENT_LAYERS:
                del sharded[name]
            changed = (name for name in now if name not in before or now[name] is not before[name])
            sharded.update({name: now[name] for name in changed if name not in _OF_RECURRENT_LAYERS})
            if keep_values:
                self._store(module, now["_parameters"])
        if keep_values:
            self._store_gradients()
        self._team.changes += 1
        self._team.has_new_writes = True

    def keep(self, optimizers: Iterable[Optimizer]) -> None:
        """What still refers to a shard gets the whole parameter from now on."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["params"][:] = [self._wholes.get(param, param) for param in group["params"]]
            state = getattr(optimizer, "state", {})
            for shard in [key for key in state if type(key) is Shard and key in self._wholes]:
                state[self._wholes[shard]] = state.pop(shard)
        for shard, whole in self._wholes.items():
            shard.grad = None
            vars(shard)["_successor"] = whole

    def _whole(self, param: Any, device: torch.device) -> Any:
        shard = None if param is None else current(param)
        if type(shard) is not Shard or shard._spread.team is not self._team:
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
                        f"{shard._spread} is sharded, and cannot be removed in `full_parameters()`."
                    )
                if whole.dtype != self._dtypes[shard]:
                    raise RuntimeError(
                        f"{shard._spread} is sharded, and cannot keep another dtype after "
                        "`full_parameters()`. Convert a `copy.deepcopy`, or set `unshard_after_run=True`."
                    )
                shard._spread.store(whole.detach())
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
    """All ranks must call it."""
    for param, state in getattr(optimizer, "state", {}).items():
        optimizer.state[param] = map_leaves(
            lambda _, x: x.full_tensor().cpu() if type(x) is Shard else x, state
        )


def forget_earlier_sharding(root: nn.Module) -> None:
    """`fully_shard` keeps a table of its own, and would refuse a module that has been made whole."""
    for module in root.modules():
        _composable_state._module_state_mapping.pop(module, None)


def _zeroed_if_due(gradient: Tensor, stand_ins: dict[Shard, ShardedGrad], shard: Shard) -> Tensor:
    if stand_ins[shard].zeroed:
        stand_ins[shard].zeroed = False
        gradient.zero_()
    return gradient


def _pass_on(shard: Shard, whole: Tensor) -> None:
    if isinstance(stand_in := whole.grad, ShardedGrad):
        gradient, stand_in.incoming = stand_in.incoming, None
    else:
        gradient, whole.grad = whole.grad, None
    shard._spread.owner.take_stray((gradient,))


_OF_RECURRENT_LAYERS = {"_flat_weights", "_flat_weight_refs"}
