"""Point parameters at this rank's shards, or at their fp32 masters, for one call of the user's optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress, repeat
from operator import attrgetter, ne
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dp.comm.streams import Job
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.gradient_shards import StagedShards
from lightning_dp.engine.gradients import gradients_of, set_gradients
from lightning_dp.engine.interop import quantised_state
from lightning_dp.engine.interop.param_data import moving_data
from lightning_dp.engine.offload import OffloadStaging, StagedTensors
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.registry import parameters_of
from lightning_dp.engine.weights import Weights, follow_writes, set_all

_data_of = attrgetter("data")


class ShardBinder:
    """Points parameters at this rank's shards for one call of `step`: `fetch`, `bind`, then `put_back`."""

    def __init__(self, state: OptimizerState, buckets: Sequence[Bucket], bounded: bool) -> None:
        """If `bounded`, buckets come a few at a time, so scratch buffers are small and are kept."""
        self._state = state
        self._optimizer = state.optimizer
        self._bounded = bounded
        self._bound_ids = {id(view.param) for bucket in buckets for view in bucket.param_views}
        self._staging = OffloadStaging(state.offload)
        self._upcast_buffer: Tensor | None = None
        self._kept_views: dict[Bucket, _LocalViews] = {}

    def fetch(self, buckets: Sequence[Bucket]) -> StagedTensors:
        """Start to copy offloaded tensors to the device of the step. Without offload, nothing moves."""
        for bucket in buckets:
            _weights(bucket).update_shard()
        gradients = [bucket.gradients.shard for bucket in buckets if bucket.plan.sharded]
        return self._staging.fetch([*self._stepped(buckets), *gradients], self._bounded)

    def put_back(self, buckets: Sequence[Bucket], staged: StagedTensors) -> Job | None:
        returned = self._staging.put_back(staged, self._stepped(buckets))
        self._state.offload_new_state(
            view.index for bucket in buckets if bucket.plan.sharded for view in bucket.param_views
        )
        return returned

    @contextmanager
    def bind(self, buckets: Sequence[Bucket], staged: StagedTensors, with_others: bool) -> Iterator[None]:
        """Within this context, the parameters of `buckets` are this rank's shards of them.

        The optimizer sees no other parameters, except, if `with_others`, those that it steps as they are.
        """
        if not self._bound_ids:
            yield
            return
        staged.wait()
        with ExitStack() as undo:
            ids: set[int] = set()
            for bucket, gradients in zip(buckets, self._gradient_shards(buckets, staged), strict=True):
                weights = _weights(bucket)
                undo.enter_context(weights.unguarded())
                stepped = shard = staged[weights.shard]
                if weights.master is not None:
                    follow_writes(stepped := staged[weights.master], shard)
                    undo.callback(shard.copy_, stepped)  # Round the stepped master into the weights.
                views = self._views(bucket, stepped, gradients, keeps=not staged.copies)
                views.bind(undo)
                ids |= views.ids
            if staged.copies:
                undo.enter_context(self._staged_state(buckets, staged))
            if with_others:
                ids |= set(map(id, parameters_of(self._optimizer))) - self._bound_ids
            with _restrict_groups(self._optimizer, ids):
                yield

    def _views(self, bucket: Bucket, stepped: Tensor, gradients: Tensor, keeps: bool) -> "_LocalViews":
        """Reuse the last step's views. Those of temporary memory are not kept, since it would stay alive."""
        views = self._kept_views.pop(bucket, None)
        if views is None or not views.are_of(stepped, gradients):
            views = _LocalViews(bucket, stepped, gradients)
        is_gathered = isinstance(bucket.gradients, StagedShards) and bucket.gradients.whole is not None
        if keeps and self._bounded and not is_gathered:
            self._kept_views[bucket] = views
        return views

    def _stepped(self, buckets: Sequence[Bucket]) -> list[Tensor]:
        """Return the weights, masters and offloaded state that a step changes in the sharded buckets."""
        sharded = [_weights(bucket) for bucket in buckets if bucket.plan.sharded]
        tensors = [t for weights in sharded for t in (weights.shard, weights.master) if t is not None]
        return tensors + [tensor for _, _, tensor in self._offloaded_state(buckets)]

    def _offloaded_state(self, buckets: Sequence[Bucket]) -> list[tuple[dict[str, Any], str, Tensor]]:
        if not self._state.offload.needs_transfer:
            return []
        params = (view.param for bucket in buckets if bucket.plan.sharded for view in bucket.param_views)
        states = [self._optimizer.state[param] for param in params if param in self._optimizer.state]
        return [place for state in states for place in quantised_state.tensors_in(state)]

    @contextmanager
    def _staged_state(self, buckets: Sequence[Bucket], staged: StagedTensors) -> Iterator[None]:
        places = [place for place in self._offloaded_state(buckets) if staged[place[2]] is not place[2]]
        for state, key, original in places:
            state[key] = staged[original]
        try:
            yield
        finally:
            for state, key, original in places:
                if state[key] is not staged[original]:  # The optimizer has replaced the tensor.
                    staged[original].copy_(state[key])
                state[key] = original

    def _gradient_shards(self, buckets: Sequence[Bucket], staged: StagedTensors) -> list[Tensor]:
        """Return the buckets' gradient shards, with 16-bit ones cast to fp32 like their masters."""
        shards = [staged[bucket.gradients.shard] for bucket in buckets]
        needed = sum(len(shard) for shard in shards if shard.itemsize < 4)
        buffer, used = self._upcast_buffer, 0
        if needed and (buffer is None or len(buffer) < needed):
            buffer = torch.empty(needed, dtype=torch.float32, device=self._state.offload.device)
            self._upcast_buffer = buffer if self._bounded else None
        for position, shard in enumerate(shards):
            if shard.itemsize < 4:
                assert buffer is not None
                upcast = buffer[used : (used := used + len(shard))]
                shards[position] = upcast.copy_(shard) if shard.device == buffer.device else shard.float()
        return shards


class _LocalViews:
    """The parameters of a bucket that this rank steps, with their views of the shards."""

    def __init__(self, bucket: Bucket, stepped: Tensor, gradients: Tensor) -> None:
        self._bucket = bucket
        self._is_local = [bool(view.local_range) for view in bucket.param_views]
        views = list(compress(bucket.param_views, self._is_local))
        self.params = [view.param for view in views]
        self.ids = set(map(id, self.params))
        self._weights = [view.shard_in(stepped) for view in views]
        self._gradients = [view.shard_in(gradients) for view in views]
        self._pointers = list(map(Tensor.data_ptr, self._weights))
        self._places = self._locate(stepped, gradients)

    def are_of(self, stepped: Tensor, gradients: Tensor) -> bool:
        """Whether these are still the views of those shards, and no step hook has rebound a gradient."""
        return self._places == self._locate(stepped, gradients)

    def bind(self, undo: ExitStack) -> None:
        present = list(compress(self._bucket.gradients.which_have_results(), self._is_local))
        gradients: Sequence[Tensor | None] = self._gradients
        if not all(present):
            gradients = [gradient if has else None for gradient, has in zip(gradients, present, strict=True)]
        undo.callback(self._unbind, list(map(_data_of, self.params)), gradients_of(self.params))
        self._point_at(self._weights, gradients)

    def _unbind(self, data: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        assigned = map(ne, map(Tensor.data_ptr, self.params), self._pointers)
        for param, weights in compress(zip(self.params, self._weights, strict=True), assigned):
            weights.copy_(param.data)  # The optimizer has assigned `.data`.
        self._point_at(data, gradients)

    def _point_at(self, data: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        set_gradients(self.params, repeat(None))  # torch requires `.grad` to match `.data` at all times.
        with moving_data():
            set_all(self.params, "data", data)
        set_gradients(self.params, gradients)

    def _locate(self, stepped: Tensor, gradients: Tensor) -> list[int]:
        # A gradient shard may be freed and allocated again within its storage, and the views follow it.
        start = gradients.data_ptr()
        offsets = map(start.__rsub__, map(Tensor.data_ptr, self._gradients))
        return [stepped.data_ptr(), gradients.untyped_storage()._cdata, *offsets]


def _weights(bucket: Bucket) -> Weights:
    assert bucket.weights is not None
    return bucket.weights


@contextmanager
def _restrict_groups(optimizer: Optimizer, shown: set[int]) -> Iterator[None]:
    """Leave in the optimizer's groups only the parameters with the ids `shown`."""
    groups = optimizer.param_groups
    saved: list[dict[str, Any]] = [{k: g[k] for k in ("params", "param_names") if k in g} for g in groups]
    for group, lists in zip(groups, saved, strict=True):
        wanted = list(map(shown.__contains__, map(id, group["params"])))
        group.update((key, list(compress(values, wanted))) for key, values in lists.items())
    try:
        yield
    finally:
        for group, lists in zip(groups, saved, strict=True):
            group.update(lists)
