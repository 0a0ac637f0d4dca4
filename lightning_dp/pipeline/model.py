"""A rank's part of a model that is split into stages. `fully_shard` shards that part within the stage."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import broadcast_tensors, dtype_name
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.engine.interop.absent import AbsentTensor, is_absent
from lightning_dp.engine.layout import Geometry, LocalShard
from lightning_dp.engine.zero3.module import make_unit_whole
from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.model.after_run import PART_OF
from lightning_dp.pipeline.groups import run_transfers
from lightning_dp.pipeline.placement import Placement

if TYPE_CHECKING:
    from lightning_dp.fsdp2.model import ShardedModel


def keep_own_part(
    model: nn.Module,
    placement: Placement,
    rank: int,
    device: torch.device,
    dtype_in_use: Callable[[Tensor], torch.dtype],
    on_kept: Callable[[Tensor], None],
) -> None:
    """Give every tensor rank 0's values, one at a time, and drop those of other stages. All ranks call it."""
    for name, *aliases in _names_by_tensor(model):
        tensor = _get(model, name)
        if unit_of(tensor) is None:
            broadcast_tensors([tensor], dist.group.WORLD, device)
        make_unit_whole(tensor, device)
        if rank in placement.holders.get(name, (rank,)):
            on_kept(tensor)
            continue
        absent = AbsentTensor(tensor.shape, dtype_in_use(tensor), device, f"'{name}'")
        if isinstance(tensor, nn.Parameter):
            vars(absent).update(vars(tensor), _is_param=True)
            absent.requires_grad_(tensor.requires_grad)
            tensor.grad, tensor.data = (
                None,
                tensor.new_empty(0),
            )  # An earlier optimizer may still refer to it.
        _replace(model, [name, *aliases], absent)


class StagedModel:
    """Moves values between the stages of a split model. It is stored on the model, like a `ShardedModel`."""

    call_in_stages: Callable[[Callable[[], Any], Any], Any]
    """Runs a call of the model that comes from outside a step. The strategy sets it."""

    def __init__(
        self, model: nn.Module, placement: Placement, sharded: "ShardedModel", pipeline: ControlPlane
    ) -> None:
        """All ranks of the pipeline must create it."""
        self.placement, self.sharded, self.pipeline = placement, sharded, pipeline
        self.is_in_step = False
        self._model = model
        self._device = sharded.settings.device
        self._names = [names for names in _names_by_tensor(model) if names[0] in placement.holders]
        own = {
            name: _get(model, name) for name, *_ in self._names if pipeline.rank in placement.holders[name]
        }
        dtypes = pipeline.share_all({name: dtype_name(tensor.dtype) for name, tensor in own.items()})
        self._saved_dtypes = {name: getattr(torch, dtype) for each in dtypes for name, dtype in each.items()}
        self._first_names = {alias: names[0] for names in self._names for alias in names}
        shared = (name for name, *_ in self._names if len(placement.holders[name]) > 1)
        self._tied = [name for name in shared if isinstance(_get(model, name), nn.Parameter)]
        self.has_tied_weights = bool(self._tied)
        for path, module in model.named_modules():
            if PART_OF in vars(module):
                vars(module)[PART_OF] = self
            if all(block.startswith(f"{path}.".lstrip(".")) for block in placement.blocks):
                vars(module)["_call_impl"] = partial(self._call, module._call_impl)

    @staticmethod
    def of(model: nn.Module) -> "StagedModel | None":
        staged = vars(model).get(PART_OF)
        return staged if isinstance(staged, StagedModel) and staged._model is model else None

    def tied_gradients(self) -> list[bool]:
        """Return which of the weights that several stages hold have a gradient here."""
        return [_get(self._model, name).grad is not None for name in self._tied]

    @torch.no_grad()
    def sum_tied_gradients(self, by_rank: list[list[bool]]) -> None:
        """Add up the gradients of each weight that several stages hold, in the same order on all of them."""
        rank, group = self.pipeline.rank, self.pipeline.device_group
        for position, name in enumerate(self._tied):
            holders, param = self.placement.holders[name], _get(self._model, name)
            if rank not in holders or not any(flags[position] for flags in by_rank):
                continue
            if param.grad is None:
                self.sharded.give_zero_gradient(param)
            if param.grad.is_sparse:
                param.grad = param.grad.to_dense()
            gradient = _local(param.grad)
            own = gradient.to(self._device).contiguous()
            parts = [own if holder == rank else torch.empty_like(own) for holder in holders]
            transfers = [
                dist.P2POp(operation, tensor, dist.get_global_rank(group, holder), group)
                for holder, part in zip(holders, parts, strict=True)
                for operation, tensor in ((dist.isend, own), (dist.irecv, part))
                if holder != rank and own.numel()
            ]
            run_transfers(transfers)
            gradient.copy_(sum(parts[1:], parts[0]))
            self.sharded.context.changes += 1

    def count_once(self, local: LocalGradients, is_first_in_stage: bool) -> None:
        """Arrange a stage's gradients for a norm over all ranks, in which each element must count once."""
        (local.shards if is_first_in_stage else local.copies).extend(local.replicated)
        local.replicated = []
        later = (name for name in self._tied if self.pipeline.rank in self.placement.holders[name][1:])
        gradients = (_get(self._model, name).grad for name in later)
        copies = {id(_local(gradient)) for gradient in gradients if gradient is not None}
        local.copies += [gradient for gradient in local.shards if id(gradient) in copies]
        local.shards = [gradient for gradient in local.shards if id(gradient) not in copies]

    def as_shards(self, state_dict: dict[str, Any], is_first_in_stage: bool) -> dict[str, Any]:
        """Describe a state dict to a checkpoint. Of a tensor that is not sharded, one rank has everything."""
        last = (self.pipeline.world_size - 1,)

        def as_shard(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor) or isinstance(value, DTensor) or value.layout != torch.strided:
                return value
            name = self._first_names.get(name, name)
            geometry = Geometry.of(torch.empty(value.shape, device="meta"))
            if is_first_in_stage and self.pipeline.rank == self.placement.holders.get(name, last)[0]:
                return LocalShard(geometry, geometry.everything, value.contiguous())
            dtype = self._saved_dtypes.get(name, value.dtype)
            return LocalShard(
                geometry, range(0), torch.empty(geometry.shape_of(range(0)), dtype=dtype, device="cpu")
            )

        state_dict.update({name: as_shard(name, value) for name, value in state_dict.items()})
        return state_dict

    @contextmanager
    def held_whole(self, module: nn.Module) -> Iterator[None]:
        """Make `module` an ordinary one inside the context. Each stage keeps the writes to its own part."""
        inside = set(module.modules())
        names = [each for each in self._names if any(_owner(self._model, name) in inside for name in each)]
        with self.sharded.held_whole(self._model), ExitStack() as undo:
            for aliases, absent, whole in self._fetch(names, self._device):
                undo.callback(_replace, self._model, aliases, absent)
                undo.callback(_follow_freezing, absent, whole)
            yield

    def make_whole(self) -> None:
        """Give every rank the whole model for good, in host memory. All ranks must call it."""
        optimizers = list(self.sharded.optimizers)
        self.sharded.make_whole()
        wholes = {id(absent): whole for _, absent, whole in self._fetch(self._names, torch.device("cpu"))}
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"][:] = [wholes.get(id(param), param) for param in group["params"]]

    def _fetch(self, names: list[list[str]], device: torch.device) -> list[tuple[list[str], Tensor, Tensor]]:
        """Put the owners' values in the place of absent tensors. Return each with what has replaced it."""
        own = {name: _get(self._model, name) for name, *_ in names}
        dtypes = self.pipeline.share_all({n: dtype_name(t.dtype) for n, t in own.items() if not is_absent(t)})
        replaced = []
        for aliases in names:
            tensor, source = own[aliases[0]], self.placement.holders[aliases[0]][0]
            if is_absent(tensor):
                with torch.inference_mode(False):
                    dtype = getattr(torch, dtypes[source][aliases[0]])
                    whole = torch.empty(tensor.shape, dtype=dtype, device=device)
                    if isinstance(tensor, nn.Parameter):
                        whole = nn.Parameter(whole, tensor.requires_grad)
                        vars(whole).update({k: v for k, v in vars(tensor).items() if k not in _OF_ABSENT})
                _replace(self._model, aliases, whole)
                replaced.append((aliases, tensor, whole))
                tensor = whole
            broadcast_tensors([tensor], self.pipeline.device_group, self._device, source)
        return replaced

    def _call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_step:
            return call(*args, **kwargs)
        return self.call_in_stages(partial(call, *args, **kwargs), (args, kwargs))


_OF_ABSENT = ("origin", "_is_param")


def _names_by_tensor(model: nn.Module) -> list[list[str]]:
    names: dict[int, list[str]] = {}
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    for name, tensor in named:
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _table_of(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    owner, attribute = _owner(model, name), name.rpartition(".")[2]
    return (owner._parameters if attribute in owner._parameters else owner._buffers), attribute


def _get(model: nn.Module, name: str) -> Any:
    table, attribute = _table_of(model, name)
    return dict.__getitem__(table, attribute)  # FSDP2's own table may gather the weight that is looked up.


def _replace(model: nn.Module, names: list[str], tensor: Tensor) -> None:
    for name in names:
        table, attribute = _table_of(model, name)
        table[attribute] = tensor


def _follow_freezing(absent: Tensor, whole: Tensor) -> None:
    absent.requires_grad_(whole.requires_grad)


def _local(gradient: Tensor) -> Tensor:
    return gradient._local_tensor if isinstance(gradient, DTensor) else gradient
