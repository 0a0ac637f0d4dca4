"""One parameter under `fully_shard`: its shard, its gathered copy, and what user code does to either."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import CompileContext
from torch.distributed.tensor import DTensor

from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.settings import ShardingSettings
from lightning_dp.fsdp2.shard import OWN_ATTRIBUTES, RAW_GRAD, Shard, adopt, as_view


class GatheredParameter(nn.Parameter):
    """The whole parameter that a module holds while its unit is gathered.

    It records its aliases, because a write through `.data` does not raise its version, and because its memory
    will be freed under them.
    """

    _aliases: list[tuple[Tensor, int]]
    _successor: Shard
    _context: MeshContext

    @property
    def grad(self) -> Any:
        return self._successor.grad if self._is_with_user_code() else RAW_GRAD.__get__(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if self._is_with_user_code():
            self._successor.grad = gradient
        else:
            RAW_GRAD.__set__(self, gradient)

    def _is_with_user_code(self) -> bool:
        """User code means the shard's gradient. Autograd, `fully_shard` and the compiler mean this copy's."""
        in_forward = self._context.is_computing and torch._C._current_graph_task_id() == -1
        return in_forward and not CompileContext.try_get()

    @property
    def data(self) -> Tensor:
        return self._noted(Tensor.data.__get__(self))  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise RuntimeError("A sharded weight cannot take another shape. Use `strategy='ldp_ddp'`.")
        self.data.copy_(values.detach())

    def detach(self) -> Tensor:
        return self._noted(Tensor.detach(self))

    def _noted(self, alias: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
            self._aliases.append((alias, alias._version))
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy = nn.Parameter(Tensor.detach(self).clone(), self.requires_grad)
        _copy_attributes(self, copy)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class FSDPWeight:
    """Swaps one parameter's shard and gathered copy on the modules, and keeps the two consistent."""

    def __init__(self, param: Any, name: str, context: MeshContext, unit: Any) -> None:
        """`param` is `fully_shard`'s `FSDPParam`."""
        self.param = param
        self.shard: Shard = param.sharded_param
        self.name = name
        self.reshard: Callable[[], None] = unit.reshard_unless_running
        self.stray: Tensor | None = None  # The gradient from uses outside its unit's call.
        self.whole: Any = None
        """The gathered parameter, once there has been a gather. Its memory comes and goes."""
        self.spec = param._sharding_spec
        self.local_shape, self.local_stride = tuple(param.sharded_size), param.contiguous_sharded_stride
        self.padded_numel: int = param.padded_sharded_param_size.numel()
        self.is_padded: bool = param._orig_size[0] % context.settings.mesh.shard > 0
        self._context = context
        self._unit = unit
        self._accumulator: Any = None
        self._storages: list[torch.UntypedStorage] = []
        self._aliases: list[tuple[Tensor, int]] = []
        self._version = 0
        self._own_attributes = 0
        """How many attributes the shard and its copy have together while user code has set none."""
        self._trains: bool | None = None
        """While the gathered parameter is on the modules, the `requires_grad` that it had at the start."""
        info = param._module_info
        owners, names = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
        self._places = list(zip(owners, names, strict=True))
        adopt(self.shard, context)._distributed.owner = self
        param.reset_sharded_param = lambda: None  # Neither loading nor `to` replaces the shard's memory.

    def note_alias(self, alias: Tensor) -> None:
        if type(self.whole) is GatheredParameter and not any(
            alias is known for known, _ in self.whole._aliases
        ):
            self.whole._noted(alias)

    def show_whole(self, trains: bool) -> None:
        """Put the gathered copy on the modules. `trains` is the shard's `requires_grad`."""
        if (whole := self.whole) is None:
            whole = self._adopt_whole()
        if whole.requires_grad != trains:
            whole.requires_grad_(trains)
        if self._trains is None and len(self.shard.__dict__) + len(whole.__dict__) != self._own_attributes:
            _copy_attributes(self.shard, whole)
        self._version, self._trains = whole._version, trains
        self._put_on_modules(whole)

    def show_shard(self) -> None:
        if self._trains is not None:
            whole = self.whole
            if whole.requires_grad != self._trains:  # A forward has frozen or thawed it.
                self.shard.requires_grad_(whole.requires_grad)
            if len(self.shard.__dict__) + len(whole.__dict__) != self._own_attributes:
                _copy_attributes(whole, self.shard)
            self._trains = None
        self._put_on_modules(self.shard)

    def _adopt_whole(self) -> Any:
        param = self.param
        self.whole = whole = param._unsharded_param
        if type(whole) is nn.Parameter:
            whole.__class__ = GatheredParameter
            vars(whole).update(_aliases=self._aliases, _successor=self.shard, _context=self._context)
        memory = (*param.all_gather_outputs, *param._unsharded_inner_tensors)
        self._storages = [tensor.untyped_storage() for tensor in memory]
        self._count_own_attributes()
        return whole

    def _count_own_attributes(self) -> None:
        self._own_attributes = sum(
            len(OWN_ATTRIBUTES & vars(each).keys()) for each in (self.shard, self.whole)
        )

    def _put_on_modules(self, value: Any) -> None:
        """Register `value`, the shard or the gathered copy, wherever this parameter is now.

        Pruning and parametrizations move a parameter, and `functional_call` puts another in its place.
        """
        for module, name in self._places:
            params = module._parameters
            found = params.get(name)
            if found is None or (found is not self.shard and found is not self.whole):
                break
            if type(module).__setattr__ is nn.Module.__setattr__:
                params[name] = value
            else:  # Recurrent layers keep a list of their own.
                setattr(module, name, value)
        else:
            if self._places:
                return
        self._places = self._find_places()
        if self._places:
            self._put_on_modules(value)

    def _find_places(self) -> list[tuple[nn.Module, str]]:
        return [
            (module, name)
            for module in self._unit.module.modules()
            for name, found in module._parameters.items()
            if found is not None and (found is self.shard or found is self.whole)
        ]

    def replace_shard(self, successor: Shard) -> None:
        """Switch to the parameter that `weight_norm` or `load_state_dict(assign=True)` made of this one."""
        listed = set(map(id, self._unit.module.parameters()))
        if id(self.shard) in listed or id(successor) not in listed:
            raise RuntimeError(
                f"A new parameter shares the memory of '{self.name}', which is sharded. Make it from a "
                "`.clone()`, tie the two by assigning the parameter itself, or use `strategy='ldp_ddp'`."
            )
        successor._local_tensor = self.shard._local_tensor
        self.shard = self.param.sharded_param = successor
        if type(self.whole) is GatheredParameter:
            vars(self.whole)["_successor"] = successor
        if self.whole is not None:
            self._count_own_attributes()

    def free(self) -> None:
        """Free the gathered copy. The aliases that user code has kept move to memory of their own."""
        if self._aliases:
            references = [weakref.ref(alias) for alias, _ in self._aliases]
            self._aliases.clear()
            if kept := [alias for reference in references if (alias := reference()) is not None]:
                whole = Tensor.detach(self.whole).clone()
                for alias in kept:
                    as_view(alias, whole, self.shard._distributed)
        for storage in self._storages:
            storage.resize_(0)

    def is_edited(self) -> bool:
        whole, aliases = self.whole, self._aliases
        if type(whole) is not GatheredParameter:
            return False
        return whole._version != self._version or bool(aliases and any(a._version != v for a, v in aliases))

    @torch.no_grad()
    def keep_edits(self, is_gathered: bool) -> None:
        """Store what forwards wrote to the gathered copies. Call it on all ranks, after a negotiation.

        Each rank may have changed other elements, as an embedding with `max_norm` does.
        """
        distributed = self.shard._distributed
        values = distributed.collect()
        own = Tensor.data.__get__(self.whole) if is_gathered else values  # type: ignore[attr-defined]
        changed = own != values.to(own.dtype)
        wide = (
            torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.float64
        )
        total, share = self._context.average(torch.stack([own.where(changed, 0).to(wide), changed.to(wide)]))
        mean = total / share
        conflicts = (changed & ~torch.isclose(own.to(wide), mean, 1e-5, 1e-8, equal_nan=True)).any()
        control = self._context.ordering.control
        is_missed = not (control.idle or (is_gathered and self.is_edited()) or self._may_be_edited_alone())
        has_conflicts, was_missed = control.maximum([bool(conflicts), is_missed])
        if was_missed:
            raise distributed.changed_on_some_ranks()
        if has_conflicts:
            raise RanksDisagreeError(
                f"The ranks' forwards wrote different values to '{self.name}', which is sharded. Derive "
                "them from what all ranks share, or keep them in a buffer."
            )
        values = values.where(share == 0, (mean if values.is_floating_point() else mean.round()).to(values))
        distributed.store(values)
        self._context.changes += 1
        self._context.has_new_writes = True
        if is_gathered:
            own.copy_(values)
            self._version = self.whole._version
            self.whole._aliases[:] = [(alias, alias._version) for alias, _ in self.whole._aliases]

    def _may_be_edited_alone(self) -> bool:
        """Only its own module may edit it on some ranks. Any code can reach a weight outside the blocks."""
        return self._unit.is_block or any(getattr(module, "max_norm", None) for module, _ in self._places)

    def divert_gradients(self, accumulator: Any) -> None:
        """Collect the gradients that reach the shard as stray ones, or autograd would store them whole."""
        if accumulator is not self._accumulator:
            self._accumulator = accumulator
            accumulator.register_prehook(self.take_stray)

    def take_stray(self, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        (gradient,) = gradients
        if gradient is None or isinstance(gradient, DTensor):
            return None
        part = self.shard._distributed.tensor_parallel_part(gradient).to(self._context.settings.device)
        self.stray = part if self.stray is None else self.stray + part
        self._unit.on_stray_gradient()
        return (None,)


def _copy_attributes(source: Tensor, target: Tensor) -> None:
    """Give `target` the attributes that user code has set on `source`, and no others of that kind."""
    theirs, ours = vars(source), vars(target)
    for name in ours.keys() - theirs.keys() - OWN_ATTRIBUTES:
        del ours[name]
    ours.update({name: value for name, value in theirs.items() if name not in OWN_ATTRIBUTES})


def autocast_rounds(module: nn.Module) -> bool:
    """Whether autocast would cast the module's weights anyway, and keep the copies until backward."""
    if dict.get(module._parameters, "weight", False) is None:  # It is quantised, and has its own kernel.
        return False
    matrix_layers = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
    return isinstance(module, matrix_layers) or type(module).__name__ == "Conv1D"  # Hugging Face's GPT-2


class ExactOutsideAutocast(dict[str, Any]):
    """A matrix layer's `_parameters` under mixed precision.

    The layer is gathered in 16 bits, which is right only where autocast is on. Elsewhere it is given its
    shards, which gather themselves unrounded.
    """

    def __init__(self, params: dict[str, Any], settings: ShardingSettings) -> None:
        super().__init__(params)
        self._device_type, self._dtype = settings.device.type, settings.low_dtype

    def __getitem__(self, name: str) -> Any:
        param = dict.__getitem__(self, name)
        if torch.is_autocast_enabled(self._device_type) or type(param) is not GatheredParameter:
            return param
        return param._successor if param.dtype == self._dtype else param
