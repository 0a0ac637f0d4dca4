"""The parameters and buffers of a module that all ranks have in common, and the syncing of the buffers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.layout import Geometry
from lightning_dp.engine.quantised.weights import is_quantised
from lightning_dp.engine.zero3.units import local_shard_of, unit_of


@dataclass(eq=False)
class ParamEntry:
    """What the engine knows about one parameter, in every layout."""

    index: int
    name: str
    param: Tensor
    geometry: Geometry
    movable: bool
    trainable: bool = False  # Whether it has ever required a gradient on any rank.


class Registry:
    """Numbers the parameters in the same way on all ranks. A number never changes."""

    def __init__(self, module: nn.Module) -> None:
        self.entries: list[ParamEntry] = []
        self.by_id: dict[int, ParamEntry] = {}
        self._module = module

    def discover(self, optimizers: Sequence[Optimizer]) -> list[ParamEntry]:
        """Add the parameters that are new in the module or the optimizers, and return them."""
        ignored = ignored_ids(self._module)
        found: dict[int, tuple[str, Tensor]] = {id(p): (n, p) for n, p in self._module.named_parameters()}
        for number, optimizer in enumerate(optimizers):
            for position, param in enumerate(parameters_of(optimizer)):
                found.setdefault(id(param), (f"<parameter {position} of optimizer {number}>", param))
        new = [
            (name, param)
            for key, (name, param) in found.items()
            if key not in self.by_id and key not in ignored and _can_train(param)
        ]
        shared = sharing_memory(param for _, param in new)
        known = len(self.entries)
        for name, param in new:
            shard = local_shard_of(param)  # A parameter that is already sharded must not be touched.
            movable = shard is not None or (id(param) not in shared and type(param.data) is Tensor)
            geometry = shard.geometry if shard else Geometry.of(param)
            entry = ParamEntry(len(self.entries), name, param, geometry, movable)
            self.entries.append(entry)
            self.by_id[id(param)] = entry
        return self.entries[known:]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def shared_tensors(module: nn.Module, buffers: bool = True) -> list[tuple[str, Tensor]]:
    """Return the parameters and buffers that must be equal on all ranks.

    Lazy tensors have no values yet. They raise if `buffers` asks for a complete list, or else are left out.
    So are quantised weights, which `share_quantised` handles.
    """
    ignored = ignored_ids(module)
    named = [*module.named_parameters(), *(module.named_buffers() if buffers else ())]
    for name, tensor in named:
        if buffers and is_lazy(tensor):
            raise ValueError(
                f"'{name}' belongs to a lazy module. Run one batch through the model before `fit`, "
                "or use `strategy='ldp_ddp'` or ZeRO."
            )
    return [(name, t) for name, t in named if id(t) not in ignored and not (is_lazy(t) or is_quantised(t))]


def describe(name: str, tensor: Tensor) -> str:
    return f"'{name}' ({tensor.dtype}, shape {list(tensor.shape)})"


def describe_model(tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    return [describe(name, tensor) + (" in shards" if unit_of(tensor) else "") for name, tensor in tensors]


def require_same(control: ControlPlane, what: str, descriptions: list[str]) -> None:
    """Raise on every rank unless all have the same `descriptions`. Call it only after a negotiation."""
    first = control.share(descriptions)
    (odd_rank,) = control.maximum([control.rank if descriptions != first else 0])
    if odd_rank:
        pairs = zip_longest(first, control.share(descriptions, odd_rank), fillvalue="nothing")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        raise RuntimeError(
            f"The ranks built different {what}: where rank 0 has {ours}, rank {odd_rank} has {theirs}."
        )


def ignored_ids(module: nn.Module) -> set[int]:
    return {id(tensor) for _, tensor in _ignored(module)}


def _ignored(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that the module marks as local to each rank, as torch's DDP defines that."""
    names = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    if names:
        named = (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
        yield from (pair for pair in named if pair[0] in names)


def _can_train(param: Tensor) -> bool:
    if is_lazy(param) or is_quantised(param):
        return False
    return param.numel() > 0 and (param.is_floating_point() or param.is_complex())


def sharing_memory(params: Iterable[Tensor]) -> set[int]:
    """Return the ids of parameters that overlap another. Moving them into a bucket would untie them."""
    shared: set[int] = set()
    reach, furthest = 0, 0
    plain = (p for p in params if not (unit_of(p) or p.is_meta) and type(p.data) is Tensor)
    for param in sorted(plain, key=Tensor.data_ptr):
        if param.data_ptr() < reach:
            shared |= {id(param), furthest}
        last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
        if (end := param.data_ptr() + (last + 1) * param.itemsize) > reach:
            reach, furthest = end, id(param)
    return shared


class BufferSync:
    """Broadcasts persistent buffers from the first rank that has data. Others, such as masks, stay local.

    As under torch's DDP, this happens before the forward that follows a step, so hooks in between still see
    each rank's own values.
    """

    def __init__(self, module: nn.Module, control: ControlPlane, device: torch.device, enabled: bool) -> None:
        self.is_due = True
        self._module = module
        self._control = control
        self._device = device
        self._enabled = enabled
        self._was_idle = False
        self.places: list[tuple[str, nn.Module, str]] = []
        self.discover()

    def discover(self) -> None:
        self.is_due |= not self.places  # Callers may skip `note_step` while there are no buffers.
        self.places = saved_buffers(self._module) if self._enabled else []

    def note_step(self) -> None:
        self.is_due, self._was_idle = True, self._control.idle

    def sync_if_due(self) -> None:
        if self.is_due and self.places:
            self.negotiate_and_sync()

    def negotiate_and_sync(self) -> None:
        """Broadcast the buffers. The negotiation also checks that no rank has resized one."""
        buffers = self._buffers()
        sizes = hash(tuple(buffer.nbytes for buffer in buffers.values())) >> 1
        requests = self._control.negotiate(Op.SYNC_BUFFERS, detail=2 * sizes + self._was_idle)
        if len({request.detail >> 1 for request in requests}) > 1:
            descriptions = [describe(name, buffer) for name, buffer in buffers.items()]
            require_same(self._control, "buffers (`broadcast_buffers=False` allows that)", descriptions)
        source = min(requests, key=lambda request: request.detail & 1).rank
        broadcast_tensors(buffers.values(), self._control.device_group, self._device, source)
        self.is_due = self._was_idle = False

    def sync_for_saving(self) -> None:
        """Sync if rank 0, whose buffers are saved, is behind for lack of data. Call it after negotiating."""
        if self.places and self._control.first_rank(not (self.is_due and self._was_idle)):
            self.negotiate_and_sync()

    def _buffers(self) -> dict[str, Tensor]:
        found = ((full_name, getattr(owner, name, None)) for full_name, owner, name in self.places)
        return {name: buffer for name, buffer in found if buffer is not None and not is_lazy(buffer)}


def saved_buffers(root: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """Return the full name, the owner and the attribute of each buffer that all ranks share."""
    ignored = getattr(root, "_ddp_params_and_buffers_to_ignore", ())
    return [
        (full_name, owner, name)
        for prefix, owner in root.named_modules()
        for name, buffer in owner._buffers.items()
        if name not in owner._non_persistent_buffers_set
        and not is_absent(buffer)
        and not is_quantised(buffer)
        and (full_name := f"{prefix}.{name}".lstrip(".")) not in ignored
    ]
