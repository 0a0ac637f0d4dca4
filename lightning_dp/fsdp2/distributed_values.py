"""The values behind a `Shard`: how ranks read and write them together, element-wise operations, and autograd.

See Note [Shards]. A weight enters a graph in one of two ways: gathered with its unit, or read on its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from lightning_dp.checkpoint.boxes import StoredTensor, read_box
from lightning_dp.comm.control import Op, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.interop.guard import classify
from lightning_dp.fsdp2.collectives import CollectiveOrder, UnitOp
from lightning_dp.fsdp2.settings import ShardingSettings

READINGS = (None, 1, 2, math.inf)
"""What a rank can read of a distributed value: all of it, or its norm of one of these orders."""

_alive: WeakValueDictionary[int, "DistributedValue"] = WeakValueDictionary()


class MeshContext:
    """What all parts of one sharded model share: its mesh, its transports, and what it is doing now."""

    ordering: CollectiveOrder
    within_replica: Transport
    everyone: Transport

    def __init__(self, mesh: DeviceMesh, settings: ShardingSettings) -> None:
        self.mesh = mesh
        self.settings = settings
        self.changes = 0  # It grows whenever values may have changed, which makes gathered copies stale.
        self.has_new_writes = False
        """Whether user code has written a shard since the streams that gather last waited for it."""
        self.is_computing = False  # Whether a call of the model is running.
        self.is_stepping = False
        """In an optimizer's step, all ranks run the same code and need not check that they do."""
        self.is_saving = self.is_loading = self.is_fitting = self.is_held_whole = False
        self.reductions = 0
        """A digest of all reductions so far, and of the shards that had gradients before each."""
        self.may_agree_on_reductions = False
        """See Note [Agreed reductions]."""
        self.holds_back_gradients = False
        """Set in a pipeline's window, and while a backward that has raised is wound up."""
        self.wholes: dict[DistributedValue, Tensor] | None = None
        """In an unsharded optimizer's step, the whole copies that replace the shards that it touches."""

    def connect(self, ordering: CollectiveOrder, within_replica: Transport, everyone: Transport) -> None:
        self.ordering, self.within_replica, self.everyone = ordering, within_replica, everyone
        self.reductions = 0
        ordering.handlers[UnitOp.READ_WEIGHT] = ordering.handlers[UnitOp.READ_GRADIENT] = _handle_read
        ordering.handlers[UnitOp.OVERWRITE] = _handle_overwrite

    def average(self, own: Tensor) -> Tensor:
        """Return the mean over all ranks. Call it only after a negotiation."""
        mean = own.detach().to(self.settings.device, copy=True, memory_format=torch.contiguous_format)
        self.everyone.all_reduce((torch.view_as_real(mean) if mean.is_complex() else mean).view(-1)).wait()
        return mean


class DistributedValue:
    """One tensor whose values are divided among the ranks. A `Shard` and its aliases share one."""

    __slots__ = ("__weakref__", "context", "is_gradient", "local", "owner", "serial", "spec")
    made = 0
    """All ranks make these in the same order, so a serial number means the same on each. Steps check that."""

    def __init__(self, context: MeshContext, local: Tensor, spec: Any, is_gradient: bool = False) -> None:
        """`spec` is that of a DTensor which `fully_shard` has made."""
        self.context = context
        self.local = local
        self.spec = spec
        self.is_gradient = is_gradient
        self.owner: Any = None  # The `FSDPWeight`, if these are the values of one.
        self.serial, DistributedValue.made = DistributedValue.made, DistributedValue.made + 1
        _alive[self.serial] = self

    def read(self, order: float | None = None) -> Tensor:
        """Return a copy of the whole tensor, or its norm. Other ranks take part when they next negotiate."""
        context, mesh = self.context, self.context.settings.mesh
        with torch._C._DisableFuncTorch():
            if self.is_gradient or mesh.shard * mesh.tensor > 1:
                if context.is_saving:
                    raise RuntimeError(
                        "The checkpoint holds an object that refers to sharded weights, which rank 0 cannot "
                        "read while it writes. Save tensors or a `copy.deepcopy` of it, or use "
                        "`strategy='ldp_zero2'`."
                    )
                unit_op = UnitOp.READ_GRADIENT if self.is_gradient else UnitOp.READ_WEIGHT
                context.ordering.negotiate(unit_op, self.serial * len(READINGS) + READINGS.index(order))
            return self.collect(order)

    def collect(self, order: float | None = None) -> Tensor:
        """Run the collectives of `read`. All ranks must call it, after a negotiation."""
        with torch.inference_mode(False), torch.no_grad():
            if order is None:
                return self._gather()
            if self._split is not None:
                return torch.linalg.vector_norm(self._gather(), order)
            wide = torch.promote_types(self.local.dtype, torch.float32)
            own = self.local if self.local.numel() else self.local.new_zeros(1)
            norms = self.context.within_replica.collect(torch.linalg.vector_norm(own, order, dtype=wide))
            return torch.linalg.vector_norm(norms, order).to(self.local.dtype)

    def before_write(self, operation: str, *operands: Any) -> None:
        """Wait until all ranks will make this write, or the result would be that of no rank's code.

        `operation` and `operands` are what the new values depend on, and must be the same on all ranks.
        """
        if not self.context.is_stepping:
            if self.owner is not None:
                self.owner.reshard()
            # Errors print the subject, so the operation's checksum goes into the detail. The subject 0 is
            # `store_wholes`'s, and `hash(str)` would differ between processes.
            control = self.context.ordering.control
            try:
                requests = control.negotiate(Op.WRITE_WEIGHTS, self.serial + 1, crc32(operation.encode()))
            except RanksDisagreeError as error:
                raise self.changed_on_some_ranks() from error
            if len(requests) > 1:
                raise self.changed_on_some_ranks()
            self.context.has_new_writes = True
            self._expect_equal(() if self.context.is_loading else operands)
        self.context.changes += 1

    def changed_on_some_ranks(self) -> RanksDisagreeError:
        return RanksDisagreeError(
            f"Only some ranks are changing {self}, which all of them hold together. Make the same changes on "
            "all ranks, in the same order and after equally many backwards. Or make them on one inside "
            "`with trainer.strategy.full_parameters():`, entered on all, or use `strategy='ldp_ddp'`."
        )

    def overwrite(self, values: Tensor) -> None:
        """During a fit one rank may replace all of a weight for everyone, as when it loads weights."""
        self.owner.reshard()
        self.take(values, self.context.ordering.negotiate(UnitOp.OVERWRITE, self.serial))

    @torch.no_grad()
    def take(self, values: Tensor | None, requests: list[Request]) -> None:
        """Take part in an `overwrite`. `values` is None on the ranks that did not ask for it."""
        context, control = self.context, self.context.ordering.control
        if not control.is_from_all(requests):
            progress = [control.votes, ~control.votes]
            if context.settings.mesh.shard == 1 and control.maximum(progress) != progress:
                # With nothing to gather, the others have run their next forward without negotiating.
                raise self.changed_on_some_ranks()
            whole = torch.empty(self.spec.shape, dtype=self.local.dtype, device=context.settings.device)
            if values is not None:
                whole.copy_(values)
            broadcast_tensors([whole], control.device_group, whole.device, requests[0].rank)
            if values is None:
                self.owner.reshard()
                values = whole
        assert values is not None
        self._expect_equal([values.to(self.local.dtype)])
        self.local.copy_(self.part_of(values))
        context.changes += 1
        context.has_new_writes = True

    def _expect_equal(self, operands: Sequence[Any]) -> None:
        control = self.context.ordering.control
        numbers = [complex(item) for item in operands if isinstance(item, int | float | complex)]
        tensors = [item for item in operands if type(item) in (Tensor, nn.Parameter)]
        complaint = (
            f"The ranks wrote different values to {self}, of which each keeps a part. Write it alike on all."
        )
        for values in (*tensors, *torch.tensor(numbers, dtype=torch.complex128, device="cpu")):
            control.consistency.expect_equal(values, complaint)
        if (tensors or numbers) and not self.context.is_fitting:
            control.consistency.check(control)

    @torch.no_grad()
    def store(self, whole: Tensor) -> None:
        if whole.shape != self.spec.shape:
            raise RuntimeError(f"{self} is sharded, and cannot change its shape. Use `strategy='ldp_ddp'`.")
        part = self.part_of(whole).to(self.local.device)
        if part.dtype != self.local.dtype:  # The copy was rounded. Unchanged elements keep their precision.
            part = torch.where(part == self.local.to(part.dtype), self.local, part)
        self.local.copy_(part)

    def part_of(self, whole: Tensor) -> Tensor:
        """Return this rank's part of a tensor of the same shape, which may still be on disk."""
        if not self.local.numel():
            return whole.new_empty(self.local.shape) if type(whole) is Tensor else self.local
        offsets, sizes, mesh = [0] * whole.ndim, list(whole.shape), self.spec.mesh
        for axis in reversed(range(mesh.ndim)):  # `fully_shard` cuts what tensor parallelism has cut.
            if (dim := getattr(self.spec.placements[axis], "dim", None)) is not None:
                sizes[dim] = -(-sizes[dim] // mesh.size(axis))
                offsets[dim] += mesh.get_local_rank(axis) * sizes[dim]
        if isinstance(whole, StoredTensor):
            return read_box(whole, offsets, self.local.shape).to(self.local.device)
        return whole[tuple(slice(a, a + n) for a, n in zip(offsets, self.local.shape, strict=True))]

    def tensor_parallel_part(self, whole: Tensor) -> Tensor:
        """Return what this rank holds of `whole` while its unit is gathered."""
        if self._split is None:
            return whole
        mesh = self.context.mesh["tensor"]
        return whole.chunk(mesh.size(), self._split.dim)[mesh.get_local_rank()]

    @property
    def _split(self) -> Any:
        """The tensor-parallel placement, or None if the tensor is not split."""
        last = self.spec.placements[-1]
        return last if self.spec.mesh.mesh_dim_names[-1] == "tensor" and last.is_shard() else None

    def _gather(self) -> Tensor:
        transport = self.context.within_replica
        shape = self.tensor_parallel_part(torch.empty(self.spec.shape, device="meta")).shape
        rows = -(-shape[0] // transport.world_size)
        padded = self.local.new_empty((transport.world_size * rows, *shape[1:]), device=transport.device)
        padded[transport.rank * rows :][: len(self.local)] = self.local
        if transport.world_size > 1:
            raw = padded.view(-1).view(torch.uint8)
            transport.all_gather(raw, range(0, len(raw) + 1, len(raw) // transport.world_size)).wait()
        whole = padded[: shape[0]]
        if self._split is not None:
            layout = {"shape": self.spec.shape, "stride": self.spec.stride}
            whole = DTensor.from_local(
                whole, self.context.mesh["tensor"], [self._split], **layout
            ).full_tensor()
            whole = whole.clone()
        return whole.data  # Autograd must not take it for a view.

    def __str__(self) -> str:
        if self.owner is not None:
            return f"'{self.owner.name}'"
        return f"a {'gradient' if self.is_gradient else 'tensor'} of shape {list(self.spec.shape)}"


def _handle_read(number: int, requests: list[Request]) -> None:
    serial, reading = divmod(number, len(READINGS))
    _find_by_serial(serial, requests).collect(READINGS[reading])


def _handle_overwrite(serial: int, requests: list[Request]) -> None:
    _find_by_serial(serial, requests).take(None, requests)


def _find_by_serial(serial: int, requests: list[Request]) -> DistributedValue:
    if (distributed := _alive.get(serial)) is None:
        raise RanksDisagreeError(
            f"Rank {requests[0].rank} is reading a sharded gradient or weight of which this rank has already "
            "dropped its part. Read it on all ranks, keep a `.clone()` of it, or use `strategy='ldp_ddp'`."
        )
    return distributed


def run_elementwise(
    func: Any, args: Any, kwargs: dict[str, Any], wrap: Callable[[Tensor, DistributedValue], Tensor]
) -> Any:
    """Run an element-wise operation on this rank's part of each operand.

    It returns `NotImplemented` if the operands must be gathered after all. `wrap` makes a shard of a part.
    """
    operation = classify(func)
    # A `_foreach` operation is one operation for each position in its lists.
    rows: list[Sequence[Any]] = [[*args, *kwargs.values()]]
    if operation.on_lists:
        rows = list(zip(*(item for item in rows[0] if isinstance(item, list | tuple) and item), strict=True))
    row_values = [next(filter(None, map(_distributed_of, row)), None) for row in rows]
    some = next(filter(None, row_values), None)
    if some is None or not args or "out" in kwargs or not (operation.in_place or some.context.is_stepping):
        return NotImplemented
    for row, distributed in zip(rows, row_values, strict=True):
        if distributed is not None and not all(is_elementwise(item, distributed) for item in row):
            return NotImplemented
        if operation.in_place and distributed is not None and _distributed_of(row[0]) is None:
            return NotImplemented
    operands = tree_leaves((args[1:], kwargs))
    for distributed in filter(None, row_values) if operation.in_place else ():
        distributed.before_write(func.__name__, *operands)
        operands = []

    def localise(item: Any) -> Any:
        if not operation.on_lists:
            return _part(item, some)
        return list(map(_part, item, row_values)) if isinstance(item, list | tuple) else item

    result = func(*map(localise, args), **{key: localise(value) for key, value in kwargs.items()})
    if operation.in_place:
        return args[0]
    if not operation.on_lists:
        return wrap(result, some)
    return [part if like is None else wrap(part, like) for part, like in zip(result, row_values, strict=True)]


def is_elementwise(item: Any, distributed: DistributedValue) -> bool:
    """Whether this rank has the elements of `item` that go with its part of `distributed`."""
    spec = distributed.spec
    if isinstance(item, DTensor):
        own = item._spec
        return (own.shape, own.placements, own.mesh) == (spec.shape, spec.placements, spec.mesh)
    if not isinstance(item, Tensor):
        return True
    pairs = zip(reversed(item.shape), reversed(spec.shape), strict=False)
    broadcasts = item.ndim <= len(spec.shape) and all(size in (1, full) for size, full in pairs)
    return broadcasts and item.layout == torch.strided


def _part(item: Any, distributed: DistributedValue | None) -> Any:
    if (own := _distributed_of(item)) is not None:
        return own.local
    if distributed is None or not isinstance(item, Tensor) or not item.ndim:
        return item
    shape = distributed.spec.shape
    whole = item if item.shape == shape else item.expand(shape)
    return distributed.part_of(whole).to(distributed.local.device)


def _distributed_of(item: Any) -> DistributedValue | None:
    return vars(item)["_distributed"] if isinstance(item, DTensor) else None


def track_read(shard: Any, whole: Tensor) -> Tensor:
    """Send the gradient of a copy that was read on its own to the unit's next reduction."""
    # A custom function reads without a graph, and needs this too.
    if (weight := _weight_of(shard)) is not None:
        weight.divert_gradients(_edge(shard).node)
    return _Read.apply(shard, [whole]) if torch.is_grad_enabled() else whole


def run_with_autograd(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `backward(inputs=...)`, or `torch.autograd.grad`, which gives this rank's own whole gradients."""
    if func is not torch.autograd.grad:
        chosen = kwargs["inputs"] if func is torch.autograd.backward else None
        return func(
            *args, **{**kwargs, "inputs": [e for x in chosen for e in _edges(x)]} if chosen else kwargs
        )
    outputs, inputs = args
    edges = [_edges(tensor) for tensor in inputs]
    options = {**kwargs, "allow_unused": True, "materialize_grads": False}
    found = iter(func(outputs, [edge for own in edges for edge in own], **options))
    results: list[Tensor | None] = []
    for position, (tensor, own) in enumerate(zip(inputs, edges, strict=True)):
        parts = [part for _ in own if (part := next(found)) is not None]
        if not parts and not kwargs["allow_unused"]:
            raise RuntimeError(
                f"The differentiated tensor at index {position} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        parts = [(p.full_tensor() if isinstance(p, DTensor) and len(own) > 1 else p) for p in parts]
        if parts:
            results.append(sum(parts[1:], parts[0]).to(tensor.dtype))
        else:
            results.append(torch.zeros_like(tensor) if kwargs["materialize_grads"] else None)
    return tuple(results)


def _weight_of(tensor: Any) -> Any:
    """Return a shard's `FSDPWeight`. An alias that requires its own gradient has none, like other tensors."""
    weight = getattr(getattr(tensor, "_distributed", None), "owner", None)
    return weight if weight is not None and weight.shard is tensor else None


def _edges(tensor: Any) -> list[Any]:
    if (weight := _weight_of(tensor)) is None:
        return [_edge(tensor) if isinstance(tensor, Tensor) else tensor]
    whole = weight.whole
    return [_edge(tensor), *([_edge(whole)] if whole is not None and whole.requires_grad else [])]


def _edge(tensor: Tensor) -> GradientEdge:
    """Find the tensor's gradient edge without an operation on it, which would gather its values."""
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False), torch.enable_grad():
        if tensor.grad_fn is not None or not tensor.requires_grad:
            return get_gradient_edge(tensor)
        token = _Read.apply(tensor, [torch.empty(0)])
        return GradientEdge(token.grad_fn.next_functions[0][0], 0)


class _Read(torch.autograd.Function):
    """Links a gathered copy to its shard in the autograd graph. The list hides the copy from autograd."""

    @staticmethod
    def forward(shard: Tensor, box: list[Tensor]) -> Tensor:
        return box[0]

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.device = inputs[0].device

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(context.device), None
