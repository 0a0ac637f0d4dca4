"""The parameters that the engine knows, numbered alike on all ranks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.comm.control import ControlPlane
from lightning_dp.engine.slots import Geometry
from lightning_dp.engine.unit import piece_of, unit_of


@dataclass(eq=False)
class Entry:
    index: int
    name: str
    param: Tensor
    geometry: Geometry
    movable: bool
    trainable: bool = False
    """Whether it has ever required a gradient on any rank. Only those get a place in a bucket."""


class Registry:
    def __init__(self, module: nn.Module) -> None:
        self.entries: list[Entry] = []
        self.by_id: dict[int, Entry] = {}
        self._module = module

    def discover(self, optimizers: Sequence[Optimizer]) -> list[Entry]:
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
            piece = piece_of(param)  # of one that is paged already, and must not be touched
            movable = piece is not None or (id(param) not in shared and type(param.data) is Tensor)
            entry = Entry(
                len(self.entries), name, param, piece.geometry if piece else Geometry.of(param), movable
            )
            self.entries.append(entry)
            self.by_id[id(param)] = entry
        return self.entries[known:]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def shared_tensors(module: nn.Module, buffers: bool = True) -> list[tuple[str, Tensor]]:
    """The parameters and buffers that all ranks are to have in common.

    Lazy parameters have nothing to share yet. With `buffers`, the list is to be complete, so they raise.
    """
    ignored = ignored_ids(module)
    named = [*module.named_parameters(), *(module.named_buffers() if buffers else ())]
    for name, tensor in named:
        if buffers and nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"'{name}' belongs to a lazy module. Run one batch through the model before `fit`, "
                "or use `strategy='ldp_ddp'` or ZeRO."
            )
    return [(name, t) for name, t in named if id(t) not in ignored and not nn.parameter.is_lazy(t)]


def describe(name: str, tensor: Tensor) -> str:
    return f"'{name}' ({tensor.dtype}, shape {list(tensor.shape)})"


def require_same(control: ControlPlane, what: str, descriptions: list[str]) -> None:
    """Raise on every rank unless all have the same `descriptions`. Call it only after a meeting."""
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
    """What the module has marked as local to each rank, in the way that torch's DDP defines."""
    names = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    if names:
        named = (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
        yield from (pair for pair in named if pair[0] in names)


def _can_train(param: Tensor) -> bool:
    if nn.parameter.is_lazy(param):  # not yet
        return False
    return param.numel() > 0 and (param.is_floating_point() or param.is_complex())


def sharing_memory(params: Iterable[Tensor]) -> set[int]:
    """The ids of parameters that overlap another. Moving them into a bucket would untie them."""
    shared: set[int] = set()
    reach, furthest = 0, 0
    for param in sorted(
        (p for p in params if not (unit_of(p) or p.is_meta) and type(p.data) is Tensor), key=Tensor.data_ptr
    ):
        if param.data_ptr() < reach:
            shared |= {id(param), furthest}
        last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
        if (end := param.data_ptr() + (last + 1) * param.itemsize) > reach:
            reach, furthest = end, id(param)
    return shared
