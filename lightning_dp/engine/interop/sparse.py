"""Synchronise embedding tables of which a step touches few rows: sparse gradients, and `max_norm`."""

from collections.abc import Sequence
from itertools import accumulate, compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.gradients import Gradients
from lightning_dp.engine.interop.module_copies import hide_from_copies
from lightning_dp.engine.layout import BucketPlan, ParamView

_LOOKED_UP = "_lightning_dp_looked_up"


def tables_in(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return [table for table in tables if table._parameters.get("weight") is not None]


def _rows_of_all_ranks(tensors: Sequence[Tensor], counts: list[int], transport: Transport) -> list[Tensor]:
    """Concatenate each tensor over the ranks. On rank r, each has `counts[r]` rows."""
    joined = []
    for own in tensors:
        bounds = list(accumulate((count * own.shape[1:].numel() for count in counts), initial=0))
        flat = transport.allocate(bounds[-1], own.dtype)
        flat[bounds[transport.rank] : bounds[transport.rank + 1]] = own.flatten()
        if bounds[-1]:
            transport.all_gather(flat, bounds).wait()
        joined.append(flat.view(sum(counts), *own.shape[1:]))
    return joined


class SparseGradients(Gradients):
    """Averages sparse gradients after backward by sending only the used rows. The result stays sparse."""

    results: list[Tensor]

    def __init__(
        self, plan: BucketPlan, param_views: list[ParamView], transport: Transport, control: ControlPlane
    ) -> None:
        super().__init__(plan, param_views, transport)
        self._control = control
        self.shard = transport.allocate(0, plan.bucket_key.dtype)
        self.results = [self.shard] * len(param_views)
        self._own: list[Tensor | None] = []

    @override
    def open(self) -> None:
        pass  # Averaging an average again changes nothing.

    @override
    def take(self, param_views: Sequence[ParamView]) -> None:
        pass

    @override
    def launch(self) -> Pending:
        self._own = [view.param.grad for view in self.param_views]
        self.contributed = [gradient is not None for gradient in self._own]
        for view in self.param_views:
            view.param.grad = None
        return Pending(lambda: None, self.transport.traffic)

    @override
    def close(self, present: Sequence[int]) -> None:
        own, self._own = self._own, []
        for view in compress(self.param_views, present):
            self.results[view.position] = self._average(own[view.position], view)
        super().close(present)

    @override
    def put_in_grad(self, view: ParamView) -> None:
        if (late := view.param.grad) is not None:
            result = self.results[view.position]
            self.results[view.position] = late + result if result.is_sparse else result + late
        view.param.grad = self.results[view.position]

    def _average(self, own: Tensor | None, view: ParamView) -> Tensor:
        shape, dtype, transport = view.geometry.shape, self.plan.bucket_key.dtype, self.transport
        if own is not None and own.is_sparse:
            own = own.coalesce()
        form = None if own is None else (own.sparse_dim(), own._nnz() if own.is_sparse else 0)
        forms = self._control.share_all(form)
        sparse_dims = {form[0] for form in forms if form}
        if len(sparse_dims) > 1 or 0 in sparse_dims:  # A dense layer uses the table too.
            flat = transport.allocate(shape.numel(), dtype)
            dense = view.geometry.view(flat, 0, view.geometry.everything)
            if own is not None:
                dense.add_(own)
            transport.all_reduce(flat).wait()
            return dense
        if own is None:
            (sparse_dim,) = sparse_dims
            rows = [self.shard.long().view(0, sparse_dim), self.shard.view(0, *shape[sparse_dim:])]
        else:
            rows = [own.indices().t(), own.values() / transport.world_size]
        indices, values = _rows_of_all_ranks(rows, [form[1] if form else 0 for form in forms], transport)
        return torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=False).coalesce()


class _LookedUp:
    """A mask of the rows that a table has looked up since the last step."""

    rows: Tensor | None = None


class RenormedRows:
    """Sends the other ranks the rows that an embedding with `max_norm` has rescaled in its forward."""

    def __init__(self, module: nn.Module, control: ControlPlane, transport: Transport) -> None:
        self._module = module
        self._control = control
        self._transport = transport
        self._hooks: dict[nn.Module, RemovableHandle] = {}

    def discover(self) -> None:
        for table in tables_in(self._module):
            if table.max_norm is not None and table not in self._hooks:
                hide_from_copies(table)
                vars(table)[_LOOKED_UP] = _LookedUp()
                self._hooks[table] = table.register_forward_pre_hook(_note_rows, with_kwargs=True)

    @torch.no_grad()
    def share(self) -> None:
        """Exchange the rescaled rows. All ranks must call it, after a negotiation."""
        for table in self._hooks:
            looked_up, weight = vars(table)[_LOOKED_UP], table.get_parameter("weight").data
            mask, looked_up.rows = looked_up.rows, None
            own = weight.new_zeros(0, dtype=torch.int64) if mask is None else mask.nonzero().flatten()
            counts = self._control.share_all(len(own))
            indices, values = _rows_of_all_ranks([own, weight[own]], counts, self._transport)
            # Writing in rank order gives every rank the same bits for a row that several have rescaled.
            for rows, rescaled in zip(indices.split(counts), values.split(counts), strict=True):
                weight[rows] = rescaled

    def close(self) -> None:
        while self._hooks:
            table, hook = self._hooks.popitem()
            hook.remove()
            del vars(table)[_LOOKED_UP]


@torch.compiler.disable
def _note_rows(table: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    looked_up = vars(table)[_LOOKED_UP]
    indices = args[0] if args else next(iter(kwargs.values()))
    indices = kwargs.get("input", indices)
    with torch.inference_mode(False):
        if looked_up.rows is None:
            looked_up.rows = indices.new_zeros(len(table.weight), dtype=torch.bool)
        looked_up.rows[indices.values() if indices.is_nested else indices] = True
