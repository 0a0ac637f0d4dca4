"""What user code holds of a weight or gradient: a DTensor that behaves as the whole tensor would.

Note [Shards]

A plain DTensor refuses ordinary tensors as operands, drops writes through an index, and starts collectives
that hang if one rank alone runs them. So an operation on a `Shard` runs on a gathered copy, and returns
ordinary tensors. The gather is negotiated, so one rank alone may ask for it. If the operation has changed the
copy, all ranks negotiate a write and each keeps its part. Element-wise changes skip the gather. In an
optimizer's step all element-wise operations skip it and return shards, so that its state stays sharded.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dp.comm.control import Op
from lightning_dp.comm.user_collectives import call_collective, is_collective
from lightning_dp.engine.interop.guard import Kind, classify, norm_order
from lightning_dp.engine.interop.module_copies import refuse_if_exporting
from lightning_dp.engine.interop.optimizer_rules import RAW_ACCESS
from lightning_dp.engine.interop.param_data import note_assignment
from lightning_dp.fsdp2 import distributed_values
from lightning_dp.fsdp2.distributed_values import DistributedValue, MeshContext
from lightning_dp.fsdp2.settings import without_float8

bare = torch._C.DisableTorchFunctionSubclass
"""In this context a shard is a DTensor like any other."""
RAW_GRAD: Any = Tensor.grad  # torch's own descriptor, which our subclasses override.
_SNAPSHOT = "_snapshot"
OWN_ATTRIBUTES = frozenset(("_is_param", "_distributed", "_aliases", "_successor", "_context"))

_snapshots: "WeakValueDictionary[int, _Copy]" = WeakValueDictionary()
"""The whole copies behind state dicts' entries, by the id of the `DistributedValue`.

Tied entries share one copy, since writers find ties by their addresses.
"""


class _ShardProxy:
    """The base of the tensor classes whose operations `_run` redirects."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = classify(func)
        is_metadata = operation.kind is Kind.METADATA and operation.name not in RAW_ACCESS
        if cls is not RetiredParameter and is_metadata:
            with bare():
                return func(*args, **kwargs or {})
        return _run(func, args, kwargs or {})

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        if (successor := current(self)) is not self:
            return copy.deepcopy(successor, memo)
        return plain_copy(self, for_computing=True)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        successor = current(self)
        pickled = plain_copy(self, for_computing=False) if successor is self else successor
        return pickled.__reduce_ex__(protocol)


class Shard(_ShardProxy, DTensor):
    """A sharded weight, gradient or optimizer state. See Note [Shards]."""

    __slots__ = ()
    _distributed: DistributedValue

    @property
    def grad(self) -> Any:
        """This skips `__torch_function__`, which is slow, since each step reads `.grad` several times."""
        with bare():
            return RAW_GRAD.__get__(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None and type(gradient) is not Shard:
            gradient = _averaged_part(gradient, self)
        with bare():
            RAW_GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __tensor_flatten__(self) -> Any:
        refuse_if_exporting()
        return super().__tensor_flatten__()

    def full_tensor(self, **_: Any) -> Tensor:
        with bare():
            return _gather(self).whole.clone() if _SNAPSHOT in vars(self) else _gather(self).whole


class GatheredView(_ShardProxy, Tensor):
    """A view of a gathered copy. It passes changes on to the shards, and follows theirs."""

    _copy: "_Copy"

    def __format__(self, format_spec: str) -> str:
        return format(plain_copy(self, for_computing=False), format_spec)


class RetiredParameter(_ShardProxy, nn.Parameter):
    """A parameter from before sharding that something still refers to. It stands for its successor."""

    _successor: Tensor


_foreach_supported_types.append(Shard)  # torch's optimizers choose their fast path by the exact class.


def adopt(tensor: DTensor, context: MeshContext, is_gradient: bool = False) -> Shard:
    """Make a DTensor a shard, in place. All ranks must adopt the same ones in the same order."""
    local = without_float8(tensor._local_tensor).detach()
    return _attach(tensor, DistributedValue(context, local, tensor._spec, is_gradient))


def new_gradient(local: Tensor, spec: Any, context: MeshContext) -> Shard:
    """Like `adopt`, for a part that nothing else refers to. It skips `DTensor.__init__`, which is slow."""
    gradient: Any = Shard.__new__(Shard, local, spec, requires_grad=False)
    gradient._distributed = DistributedValue(context, local, spec, True)
    return gradient


def part_as_shard(whole: Tensor, like: Shard, is_gradient: bool = False) -> Shard:
    distributed, contiguous = like._distributed, torch.contiguous_format
    local = distributed.part_of(whole).to(distributed.local.device, copy=True, memory_format=contiguous)
    return wrap(local, distributed, is_gradient)


def retire(param: nn.Parameter, successor: Any) -> None:
    """Free a parameter that sharding has replaced, and redirect its later uses to `successor`."""
    param.grad, param.data = None, param.data.new_empty(0)
    param.__class__ = RetiredParameter
    cast(RetiredParameter, param)._successor = successor


def current(value: Any) -> Any:
    """Return what a parameter stands for: its shard or, once the model is whole again, an ordinary one."""
    while "_successor" in vars(value):
        value = vars(value)["_successor"]
    return value


def as_view(kept: Tensor, whole: Tensor, distributed: DistributedValue) -> None:
    """Move a view of a gathered weight, whose memory is about to go, to a copy that follows the shards."""
    kept.data = whole.as_strided(kept.shape, kept.stride(), kept.storage_offset())
    kept.__class__ = GatheredView
    cast(GatheredView, kept)._copy = _Copy(distributed, whole, distributed.context.changes)


@dataclass(eq=False)
class _Copy:
    """A gathered copy of a shard. `changes` is `MeshContext.changes` at the time when it was last current."""

    distributed: DistributedValue
    whole: Tensor
    changes: int

    def refresh(self) -> None:
        if self.changes != self.distributed.context.changes:
            self.whole.data.copy_(self.distributed.read())
            self.changes = self.distributed.context.changes

    def write_back(self) -> None:
        self.distributed.before_write("store", self.whole)
        self.distributed.store(self.whole)
        self.changes = self.distributed.context.changes


@torch.compiler.disable
def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a torch function that has a proxy among its operands, gathering only if it must."""
    refuse_if_exporting()
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if any(
        isinstance(operand, RetiredParameter | Shard) and "_successor" in vars(operand)
        for operand in operands
    ):
        args, kwargs = tree_map_only((RetiredParameter, Shard), current, (args, kwargs))
        return setattr(args[0], "grad", args[1]) if classify(func).name == "grad=" else func(*args, **kwargs)
    context = next((operand._distributed.context for operand in operands if type(operand) is Shard), None)
    if context is not None and context.wholes is not None:
        args, kwargs = tree_map_only(Shard, _whole_in_a_step, (args, kwargs))
        return call_collective(func, args, kwargs) if is_collective(func) else func(*args, **kwargs)
    operation, first = classify(func), args[0] if args else None
    if operation.kind is Kind.DIFFERENTIATE:  # Hooks run inside, so shards must stay what they are.
        with bare():
            args, kwargs = tree_map_only(GatheredView, lambda view: view.as_subclass(Tensor), (args, kwargs))
        return distributed_values.run_with_autograd(func, args, kwargs)
    if operation.kind is Kind.METADATA:
        if context is not None and context.is_stepping:
            raise RuntimeError(
                f"The optimizer has asked a sharded tensor for its `{operation.name}`, through which its "
                "step would change no weight. Use `ZeROStrategy(optimizer_sharding='none')` or "
                "`strategy='ldp_ddp'`."
            )
        with bare():
            if type(first) is Shard and _SNAPSHOT in vars(first):
                return func(_snapshot(first).whole, *args[1:], **kwargs)
            return func(*args, **kwargs)
    if operation.name == "_foreach_norm":
        return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in args[0]]
    with bare():
        if operation.name == "data=" and isinstance(first, Shard):
            return _replace_values(*args)
        if func is Tensor.copy_ and _is_overwrite(*args[:2]):
            args[0]._distributed.overwrite(args[1].detach())
            return first
        if any(type(operand) is DTensor for operand in operands):  # The caller knows DTensor's rules.
            return _on_dtensors(func, args, kwargs)
        for view in (operand for operand in operands if isinstance(operand, GatheredView)):
            view._copy.refresh()
        result = _without_values(func, args, kwargs) if isinstance(first, Shard) else NotImplemented
        if result is NotImplemented and operation.elementwise and _may_skip_the_gather(args, operands):
            result = distributed_values.run_elementwise(func, args, kwargs, wrap)
        return _on_wholes(func, args, kwargs, operands) if result is NotImplemented else result


def _is_overwrite(target: Tensor, source: object = None) -> bool:
    if type(target) is not Shard or type(source) not in (Tensor, nn.Parameter) or _needs_graph(target):
        return False
    context = target._distributed.context
    is_joint = context.is_stepping or context.is_loading or context.is_computing
    may_be_alone = context.is_fitting and not is_joint
    return (
        may_be_alone and target._distributed.owner is not None and cast(Tensor, source).shape == target.shape
    )


def allow_raw_reads(entry: Any) -> None:
    """A writer such as safetensors reads a state dict's memory directly. It gets that of a whole copy."""
    if type(entry) is Shard and not getattr(entry, "_is_param", False):
        vars(entry)[_SNAPSHOT] = None


def _snapshot(shard: Shard) -> _Copy:
    distributed = shard._distributed
    if (snapshot := _snapshots.get(id(distributed))) is None:
        whole = distributed.read().to(shard.device, copy=True)
        snapshot = _snapshots[id(distributed)] = _Copy(distributed, whole, distributed.context.changes)
    vars(shard)[_SNAPSHOT] = snapshot
    snapshot.refresh()
    return snapshot


def _whole_in_a_step(shard: Shard) -> Tensor:
    distributed = shard._distributed
    wholes = distributed.context.wholes
    assert wholes is not None
    if distributed not in wholes:
        wholes[distributed] = distributed.read().to(distributed.local.device)
    return wholes[distributed]


def store_wholes(context: MeshContext) -> None:
    """End an unsharded step, or interrupt it for its closure. All ranks must call it."""
    wholes, context.wholes = context.wholes, None
    if wholes:
        context.ordering.control.negotiate(Op.WRITE_WEIGHTS)  # After this, no rank is still reading.
        for distributed, whole in sorted(wholes.items(), key=lambda item: item[0].serial):
            distributed.store(whole)
            if distributed.owner is None:  # It is a gradient, which only some ranks may have needed.
                continue
            context.ordering.control.consistency.expect_equal(
                whole,
                f"An unsharded optimizer's step gave {distributed} different values on different ranks, "
                "of which each keeps a part. Change its state alike on all ranks, and seed them alike if it "
                "draws random numbers.",
            )
        context.changes += 1
        context.has_new_writes = True


def _may_skip_the_gather(args: Any, operands: list[Tensor]) -> bool:
    return not any(map(_needs_graph, operands)) and GatheredView not in map(type, tree_leaves(args[:1]))


def _without_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on a shard if that needs no gather, or else return `NotImplemented`."""
    operation, (shard, *rest) = classify(func), args
    distributed: DistributedValue = shard._distributed
    if operation.kind is Kind.ALIAS:
        return _attach(DTensor(distributed.local, distributed.spec, requires_grad=False), distributed)
    if operation.kind is Kind.TEMPLATE and not (operation.elementwise and distributed.context.is_stepping):
        return func(distributed.local.new_empty(()).expand(shard.shape), *rest, **kwargs)
    if operation.kind is Kind.CONVERT:
        sample = distributed.local.new_empty([1] * shard.ndim)
        result = func(sample, *tree_map_only(Shard, lambda other: other._distributed.local, rest), **kwargs)
        if result is sample or not isinstance(result, Tensor):
            return shard if result is sample else result
        # The optimizer's next line may expect a DTensor.
        if distributed.context.is_stepping and result.device == sample.device:
            return wrap(distributed.local.to(result.dtype, copy=True), distributed)
    if operation.kind is Kind.NORM and not _needs_graph(shard) and (order := norm_order(rest, kwargs)):
        return (
            distributed.read(order).to(shard.device)
            if order in distributed_values.READINGS
            else NotImplemented
        )
    return NotImplemented


def _on_wholes(func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
    """Run an operation on gathered copies, write back those that it changes, and track views of them."""
    operation = classify(func)
    copies: dict[int, tuple[Tensor, Tensor, _Copy]] = {}  # The operand, its replacement, and their source.
    for operand in {id(operand): operand for operand in operands}.values():
        if isinstance(operand, Shard):
            gathered = _gather(operand, may_round=not operation.in_place)
            copies[id(operand)] = operand, gathered.whole, gathered
        elif isinstance(operand, GatheredView):
            copies[id(operand)] = operand, operand, operand._copy
    versions = [tensor._version for _, tensor, _ in copies.values()]
    args, kwargs = tree_map_only(Shard, lambda shard: copies[id(shard)][1], (args, kwargs))
    # Collectives and custom operators may write without raising a version.
    is_foreign = is_collective(func) or (getattr(func, "__module__", None) or "").startswith("torch._ops")
    before = [source.whole.detach().clone() if is_foreign else None for *_, source in copies.values()]
    result = call_collective(func, args, kwargs) if is_collective(func) else func(*args, **kwargs)
    if is_collective(func) and hasattr(result, "wait"):
        result.wait()
    for (_, tensor, source), version, old in zip(copies.values(), versions, before, strict=True):
        if tensor._version != version or (old is not None and _has_written(func, source.whole, old)):
            source.write_back()
    if operation.name in ("numpy", "__array__") and not result.flags.owndata:
        result.flags.writeable = False  # A write would be lost with the copy.

    def link(output: Tensor) -> Tensor:
        for operand, tensor, source in copies.values():
            if output is tensor and (operation.in_place or isinstance(operand, GatheredView)):
                return operand
            if type(output) is Tensor and torch._C._is_alias_of(output, source.whole):  # type: ignore[attr-defined]
                output = output.view_as(output) if output is source.whole else output
                output.__class__ = GatheredView
                cast(GatheredView, output)._copy = source
        return output

    if isinstance(result, Tensor):
        return link(result)
    return type(result)(map(link, result)) if _is_tensor_sequence(result) else result


def _has_written(func: Any, new: Tensor, old: Tensor) -> bool:
    """A collective counts as a write even on a broadcast's source, which must take part in the write too."""
    reads_only = func.__name__ in ("send", "isend")
    return (is_collective(func) and not reads_only) or not torch.allclose(new, old, 0, 0, equal_nan=True)


def _is_tensor_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) and all(isinstance(item, Tensor) for item in value)


def _on_dtensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if classify(func).in_place:
        for target in tree_leaves(args[:1]):
            if isinstance(target, Shard):
                target._distributed.before_write(func.__name__)
    return func(*args, **kwargs)


def _gather(shard: Shard, may_round: bool = False) -> _Copy:
    """In a forward, the copy is what a block would get: on the device, and in 16 bits if the model is."""
    if vars(shard).get(_SNAPSHOT) is not None:
        return _snapshot(shard)
    distributed = shard._distributed
    context, whole = distributed.context, distributed.read()
    is_recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_recording):
        if shard.requires_grad:
            whole = distributed_values.track_read(shard, whole)
        if not (context.is_computing and distributed.owner is not None):
            whole = whole.to(shard.device)
        elif may_round:
            whole = _as_computed_with(whole, context)
    return _Copy(distributed, whole, context.changes)


def _as_computed_with(whole: Tensor, context: MeshContext) -> Tensor:
    settings = context.settings
    rounds = settings.low_dtype is not None and not settings.autocasts and whole.is_floating_point()
    return whole.to(settings.low_dtype) if rounds else whole


def plain_copy(tensor: Shard | GatheredView, for_computing: bool) -> Tensor:
    with bare():
        if isinstance(tensor, GatheredView):
            tensor._copy.refresh()
            return tensor.detach().clone()
        distributed = tensor._distributed
        whole = distributed.read().to(tensor.device, copy=True)  # A gather's buffer is padded.
        if not getattr(tensor, "_is_param", False):
            return whole
        param = nn.Parameter(
            _as_computed_with(whole, distributed.context) if for_computing else whole, tensor.requires_grad
        )
    vars(param).update({k: v for k, v in vars(tensor).items() if k not in OWN_ATTRIBUTES})
    return param


@torch.inference_mode(False)
@torch.no_grad()
def _replace_values(shard: Shard, values: Tensor) -> None:
    """Do `shard.data = values`. Earlier aliases keep the old values, so that these can be put back."""
    old = shard._distributed
    if (values.shape, values.is_floating_point()) != (shard.shape, shard.is_floating_point()) or (
        values.dtype not in (shard.dtype, old.context.settings.low_dtype)
    ):
        raise RuntimeError(
            f"{old} is sharded, so its `.data` cannot take another shape or dtype. Assign a new "
            "`nn.Parameter`, change it between runs that have `unshard_after_run=True`, or use "
            "`strategy='ldp_ddp'`."
        )
    if isinstance(values, GatheredView):
        values._copy.refresh()
    if isinstance(values, Shard) and not distributed_values.is_elementwise(values, old):
        values = values._distributed.read()
    old.before_write("assign data", values)
    if old.owner is not None and old.owner.shard is shard:
        note_assignment(
            shard, old.owner.name, values._distributed.local if isinstance(values, Shard) else values
        )
    part = values._local_tensor if isinstance(values, DTensor) else old.part_of(values.detach())
    is_alias = shard._local_tensor is old.local and getattr(old.owner, "shard", None) is not shard
    if shard._local_tensor is old.local:
        shard._local_tensor = old.local.clone() if is_alias else old.local.detach()
    local = without_float8(shard._local_tensor).detach()
    new = DistributedValue(old.context, local, old.spec, old.is_gradient)
    if not is_alias:  # The weight must keep its memory, which `fully_shard` gathers from.
        new.owner, old.owner = old.owner, None
        old.local.data = old.local.clone()
    shard._distributed = new
    new.local.copy_(part.detach())


@torch.compiler.disable
def _averaged_part(gradient: Tensor, shard: Shard) -> Tensor:
    """Shard an assigned gradient. It is averaged first, since it may be this rank's, from `autograd.grad`."""
    if isinstance(gradient, DTensor) or gradient.shape != shard.shape:
        return gradient
    own = gradient.detach().to_dense().to(shard.dtype, copy=True)
    shard._distributed.before_write("assign gradient")
    return part_as_shard(shard._distributed.context.average(own), shard, is_gradient=True)


def _needs_graph(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def wrap(local: Tensor, like: DistributedValue, is_gradient: bool = False) -> Shard:
    spec = like.spec
    if local.dtype != spec.tensor_meta.dtype:
        spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return adopt(DTensor(local, spec, requires_grad=False), like.context, is_gradient)


def _attach(tensor: Any, distributed: DistributedValue) -> Shard:
    tensor.__class__ = Shard
    tensor._distributed = distributed
    return tensor
