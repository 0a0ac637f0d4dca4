"""Tensor parallelism: which modules are split and how, and what keeps the ranks of a split consistent."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from lightning_dp import _values
from lightning_dp._compat.patches import patch
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.messages import broadcast_tensors

_STYLES: dict[str, Any] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}


def check_plan(size: int, plan: Mapping[str, Any] | None) -> dict[str, Any]:
    if (size > 1) != bool(plan) or not isinstance(plan or {}, Mapping):
        raise ValueError(
            "Tensor parallelism needs both a `tensor_parallel_size` over 1 and a `tensor_parallel_plan`, "
            "such as {'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}."
        )
    return {
        pattern: style
        if isinstance(style, ParallelStyle)
        else _values.one_of(f"tensor_parallel_plan['{pattern}']", style, _STYLES)
        for pattern, style in (plan or {}).items()
    }


def resolve_plan(model: nn.Module, plan: Mapping[str, Any], size: int) -> dict[str, ParallelStyle]:
    """Return the style of each module that the plan names, by its path."""
    paths = [path for path, _ in model.named_modules()]
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    styles = {}
    for pattern, style in plan.items():
        matches = [path for path in paths if _matches(path, pattern)]
        if not matches:
            examples = [path for path in paths if isinstance(model.get_submodule(path), nn.Linear)][:6]
            raise ValueError(
                f"'{pattern}' in `tensor_parallel_plan` matches no module. Paths start at the "
                f"LightningModule, as in: {', '.join(examples)}."
            )
        for path in matches:
            styles[path] = _STYLES[style]() if isinstance(style, str) else style
            module = model.get_submodule(path)
            if any(uses[id(param)] > 1 for param in module.parameters(recurse=False)):
                raise ValueError(f"Splitting '{path}' would untie its weight. Leave it out of the plan.")
            _check_split(path, module, styles[path], size)
    return styles


def share_random_state(group: dist.ProcessGroup, device: torch.device) -> None:
    """Seed the group's ranks equally. Their unsplit layers stay equal only with the same dropout masks."""
    seed = torch.randint(2**62, (1,), device="cpu")
    broadcast_tensors([seed], group, device)
    torch.manual_seed(int(seed))


def _matches(path: str, pattern: str) -> bool:
    names, patterns = path.split("."), pattern.split(".")
    return len(names) == len(patterns) and all(map(fnmatchcase, names, patterns))


def _check_split(path: str, module: nn.Module, style: ParallelStyle, size: int) -> None:
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return
    if not isinstance(module, nn.Linear | nn.Embedding):
        raise ValueError(
            f"`tensor_parallel_plan` can split `nn.Linear` and `nn.Embedding` by columns or rows, but "
            f"'{path}' is a {type(module).__name__}."
        )
    length = module.weight.shape[isinstance(style, ColwiseParallel) != isinstance(module, nn.Linear)]
    if length % size:
        raise ValueError(f"`tensor_parallel_size={size}` must divide the {length} features of '{path}'.")


def reduce_scalars_on_read(negotiate: Callable[[], object], undo: ExitStack) -> None:
    """Make `.item()` and the like of a partial sum, such as a split layer's norm, cover all of its parts.

    `negotiate` precedes each reduction, so that a read on one rank alone is an error and not a hang.
    """

    def reducing(read: Callable[[Tensor], Any]) -> Callable[[DTensor], Any]:
        def method(tensor: DTensor) -> Any:
            if not any(placement.is_partial() for placement in tensor.placements):
                return read(tensor)
            try:
                negotiate()
            except RanksDisagreeError as error:
                raise RanksDisagreeError(
                    "A number that sums over a DTensor's shards, such as a weight's norm, must be read on "
                    "all ranks. To read it on one, use `strategy='ldp_zero3'`."
                ) from error
            # `torch.tensor([norm, ...])`, as in Lightning's `grad_norm`, has switched subclasses off.
            keys = torch._C.DispatchKey
            with _allow(keys.Python), _allow(keys.PythonTLSSnapshot), torch.no_grad():
                return read(tensor.full_tensor().clone())

        return method

    for name in ("item", "__float__", "__int__", "__bool__"):
        if name not in vars(DTensor):
            patch(DTensor, name, reducing(getattr(Tensor, name)), undo)


def _allow(key: torch._C.DispatchKey) -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(key, False)
